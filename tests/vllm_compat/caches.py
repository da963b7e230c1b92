"""KV cache configurations and tensors, planned and allocated by vLLM itself."""

from dataclasses import replace

import torch
from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, ManagerConfig
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

BLOCKS = 5


def attention(block_size=16, head_size=64, heads=2, dtype=torch.bfloat16, **more):
    return AttentionSpec(
        block_size=block_size, num_kv_heads=heads, head_size=head_size, dtype=dtype, **more
    )


def group(specs, manager=managers.FullAttentionManager, prefix="layer", **params):
    named = {f"{prefix}{number}": spec for number, spec in enumerate(specs)}
    return KVCacheGroup(
        named, ManagerConfig(manager, manager.Params(**params)), specs[0].block_size
    )


def plan(groups, layout="LBNHC"):
    vllm_config = VllmConfig()
    vllm_config.cache_config.kv_cache_layout = layout
    config = get_kv_cache_config_from_groups(vllm_config, groups, BLOCKS)
    return replace(config, kv_cache_layout=layout)


def allocate(config, kernel_block_size=None):
    """Each layer's view of zeroed memory."""
    sizes = kernel_block_size and [kernel_block_size] * len(config.kv_cache_groups)
    layout = KVCacheLayout[config.kv_cache_layout]
    return allocate_kv_cache(config, torch.device("cpu"), layout, sizes)
