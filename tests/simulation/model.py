"""A model whose every KV word says which prefix, position, layer and shard it belongs to."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec, MLAAttentionSpec

BLOCK = 16
WINDOW = 32
POISON = 0x5A5A5A5A

_ATTENTION = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
_LATENT = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=126, dtype=torch.float32)
_INDEXER = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=2, dtype=torch.float32)
_STATE = MambaSpec(block_size=BLOCK, shapes=((32,),), dtypes=(torch.float32,))


def _group(name, manager, specs, **params):
    layers = {f"{name}.{i}": manager.layer_config(spec, **params) for i, spec in enumerate(specs)}
    return KVCacheGroup.from_layers(layers)


_FULL = _group("full", managers.FullAttentionManager, [_ATTENTION] * 2)
_WINDOW = _group("window", managers.SlidingWindowManager, [_ATTENTION] * 2, sliding_window=WINDOW)
_MAMBA = _group("mamba", managers.MambaManager, [_STATE], enable_prefix_caching=True)
SHAPES = {
    "full": [_FULL],
    "mla_with_indexer": [_group("mla", managers.FullAttentionManager, [_INDEXER, _LATENT] * 2)],
    "window": [_FULL, _WINDOW],
    "mamba": [_FULL, _MAMBA],
}


class Truth:
    """What a request's KV and answer must be, whatever the cache does."""

    def __init__(self, prompt, new_tokens, weights):
        self.tokens, codes, code = list(prompt), [], weights
        for position in range(len(prompt) + new_tokens + 2):
            if position >= len(prompt):
                self.tokens.append(10 + code % 400)
            code = hash((code, self.tokens[position])) & (1 << 60) - 1
            codes.append(code)
        self.codes = np.array(codes)
        self.answer = self.tokens[len(prompt) :][:new_tokens]


class Layer(NamedTuple):
    name: str
    group: int
    kv: np.ndarray
    # Mixed into its KV, to tell it from that of other layers and shards.
    mark: int


class Pages:
    """One rank's GPU. A token's KV is its code, repeated to fill its share of the page."""

    def __init__(self, groups, blocks, shard):
        self.layers = []
        for number, group in enumerate(groups):
            for name, spec in group.kv_cache_specs.items():
                kv = np.zeros((blocks, BLOCK, spec.page_size_bytes // BLOCK // 8), np.int64)
                mark = int.from_bytes(hashlib.sha256(f"{name} {shard}".encode()).digest()[:7])
                self.layers.append(Layer(name, number, kv, mark))

    def attend(self, layer, work):
        """Wrong KV spoils the request's new KV in this and later layers, and its next token."""
        name, group, kv, mark = self.layers[layer]
        kind = name.partition(".")[0]
        table, codes, start, stop = work.tables[group], work.truth.codes, work.start, work.stop
        if kind == "mamba":
            if start and (kv[table[(start - 1) // BLOCK]] != codes[start - 1] ^ mark).any():
                work.spoilt = True
            kv[table[(stop - 1) // BLOCK]] = POISON if work.spoilt else codes[stop - 1] ^ mark
            return
        first = max(0, start - WINDOW + 1) if kind == "window" else 0
        seen = kv[table].reshape(-1, kv.shape[2])[first:start]
        work.spoilt |= bool((seen != (codes[first:start] ^ mark)[:, None]).any())
        new = np.arange(start, stop)
        kv[table[new // BLOCK], new % BLOCK] = (
            POISON if work.spoilt else (codes[new] ^ mark)[:, None]
        )
