"""vLLM's KV cache groups and scheduler settings, as plain values."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.kv_cache_utils import is_mamba_group, resolve_kv_cache_block_sizes
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from strata_vllm.cache.engine import CacheGroup, EngineConfig


def describe_engine(vllm_config: Any, kv_cache_config: Any, managers: list[Any]) -> EngineConfig:
    alignment, hash_tokens = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
    groups = []
    for group_id in kv_cache_config.prefix_cacheable_group_ids:
        manager = managers[group_id]
        full = isinstance(manager, FullAttentionManager)
        groups.append(
            CacheGroup(
                group_id,
                manager.block_size,
                manager.block_size // hash_tokens,
                skipped_tokens=None if full else _never_negative(manager.get_num_skipped_tokens),
                recurrent=is_mamba_group(kv_cache_config.kv_cache_groups[group_id]),
            )
        )
    scheduling = vllm_config.scheduler_config
    return EngineConfig(
        groups,
        alignment_tokens=alignment,
        gpu_blocks=kv_cache_config.num_blocks,
        step_tokens=scheduling.max_num_batched_tokens,
        max_num_seqs=scheduling.max_num_active_seqs or scheduling.max_num_seqs,
        prefix_caching=vllm_config.cache_config.enable_prefix_caching,
        # vLLM can recompute a failed layer-wise load only for one group, and zeroing would race it.
        can_layerwise=len(managers) == 1
        and not groups[0].recurrent
        and not kv_cache_config.needs_kv_cache_zeroing
        and vllm_config.parallel_config.pipeline_parallel_size == 1,
        reserved_tokens=max(1, vllm_config.num_hash_lookahead_tokens),
    )


def _never_negative(skipped: Callable[[int], int]) -> Callable[[int], int]:
    return lambda tokens: max(0, skipped(tokens))
