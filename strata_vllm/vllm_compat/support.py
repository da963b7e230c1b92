"""Refuses at start the vLLM versions and set-ups that Strata cannot serve correctly."""

from importlib.metadata import version
from typing import Any

from strata_vllm.config import ConfigError

SUPPORTED_VLLM = ("0.35", "0.36")

# With these managers, a request that resumes at some token needs consecutive blocks up to it.
_MANAGERS = {
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "MambaManager",
}


def vllm_release() -> str:
    """Such as 0.36, for any patch release or local build of it."""
    return ".".join(version("vllm").split(".")[:2])


def check_vllm_version() -> None:
    if vllm_release() not in SUPPORTED_VLLM:
        tested, installed = " and ".join(f"{r}.x" for r in SUPPORTED_VLLM), version("vllm")
        raise ConfigError(
            f"This release of Strata is tested with vLLM {tested}, and vLLM {installed} is "
            f"installed. The connector interface changes between releases: install "
            f"'vllm=={SUPPORTED_VLLM[-1]}.*', or a Strata release made for vLLM {installed}."
        )


def check_engine(vllm_config: Any, kv_cache_config: Any) -> None:
    if reason := _unsupported(vllm_config, kv_cache_config):
        raise ConfigError(f"Strata does not support {reason}.")


def _unsupported(vllm_config: Any, kv_cache_config: Any) -> str | None:
    from vllm.v1.core.kv_cache_utils import is_mamba_group, is_mamba_prefix_caching_group
    from vllm.v1.kv_cache_layout import KVCacheLayout

    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if (role := vllm_config.kv_transfer_config.kv_role) != "kv_both":
        return f"kv_role {role}, since it both stores and loads: use kv_both"
    if vllm_config.device_config.device_type not in ("cuda", "cpu"):
        return f"the device type {vllm_config.device_config.device_type}"
    if parallel.prefill_context_parallel_size > 1:
        return "prefill context parallelism: use --decode-context-parallel-size"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        return "the external_launcher executor, whose ranks each run a scheduler: use mp or ray"
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        return "this pooling model, which cannot reuse a prefix"
    if not kv_cache_config.prefix_cacheable_groups:
        return "a model with no reusable KV cache"
    if kv_cache_config.host_group_ids:
        return "HiSparse's host-resident KV cache"
    if (layout := kv_cache_config.kv_cache_layout) and not KVCacheLayout[layout].is_block_compact:
        compact = ", ".join(other.name for other in KVCacheLayout if other.is_block_compact)
        return f"the KV layout {layout}, which splits pages: set VLLM_KV_CACHE_LAYOUT to {compact}"
    for group in kv_cache_config.kv_cache_groups:
        if is_mamba_group(group) and not is_mamba_prefix_caching_group(group):
            return "Mamba states without vLLM's checkpoints: add --enable-prefix-caching"
    for group in kv_cache_config.prefix_cacheable_groups:
        if group.manager_cls.__name__ not in _MANAGERS:
            return f"cache groups under vLLM's {group.manager_cls.__name__}"
        for spec in group.kv_cache_specs.values():
            if not spec.has_layer_views:
                return f"the cache spec {type(spec).__name__}, which lays out its own pages"
    return None
