"""Reads and writes tokens in vLLM's [block, head, token, content] view of a layer's cache."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import CommonAttentionMetadata

_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def requests(batch: CommonAttentionMetadata) -> Iterator[tuple[slice, int, Tensor]]:
    """For each request: its rows in the batch, its length with them, and its block table."""
    starts = batch.query_start_loc.tolist()
    for i, length in enumerate(batch.seq_lens.tolist()[: batch.num_reqs]):
        if starts[i] < starts[i + 1]:
            yield slice(starts[i], starts[i + 1]), length, batch.block_table_tensor[i]


class Pager:
    """Knows how tokens are stored: in which number format, and over how many ranks."""

    def __init__(self, kv_cache_dtype: str, ranks: int = 1) -> None:
        if kv_cache_dtype not in ("auto", "float16", "bfloat16", *_FP8_TYPES):
            raise NotImplementedError(f"Strata's CPU engine has no {kv_cache_dtype} KV cache")
        self._fp8 = _FP8_TYPES.get(kv_cache_dtype)
        self._ranks = ranks
        if ranks > 1:
            self._parallel_config = get_current_vllm_config().parallel_config

    def write(self, cache: Tensor, slot_mapping: Tensor, rows: Tensor) -> None:
        """Stores [token, head, content] rows. A negative slot is padding or another rank's."""
        block_size = cache.shape[2]
        written = slot_mapping >= 0
        slots = slot_mapping[written]
        rows = rows[: len(slot_mapping)][written]
        if self._fp8:
            limit = torch.finfo(self._fp8).max
            rows, cache = rows.clamp(-limit, limit).to(self._fp8), cache.view(self._fp8)
        cache[slots // block_size, :, slots % block_size] = rows.to(cache.dtype)

    def read(self, cache: Tensor, block_table: Tensor, start: int, stop: int) -> Tensor:
        """One request's [head, token, content] between two positions."""
        span = cache.shape[2] * self._ranks
        first, skipped = divmod(start, span)
        tokens = torch.cat([cache[b] for b in block_table[first : -(-stop // span)].tolist()], 1)
        if self._ranks > 1:
            # Under decode context parallelism, ranks hold a block's tokens in alternating runs.
            runs = tokens.unflatten(1, (-1, 1, self._parallel_config.cp_kv_cache_interleave_size))
            tokens = get_dcp_group().all_gather(runs.contiguous(), dim=2).flatten(1, 3)
        tokens = tokens[:, skipped : skipped + stop - start]
        return tokens.view(self._fp8) if self._fp8 else tokens
