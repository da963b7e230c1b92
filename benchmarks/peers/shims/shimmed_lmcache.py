"""LMCache 0.5.7's server-mode connector on vLLM 0.36.0, for models with full attention only."""

# ruff: noqa: E402
from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import CachedRequestData

# Three names that LMCache uses and vLLM has dropped. The first is needed to import it.
kv_cache_interface.get_kv_cache_spec_kind = lambda spec: (
    kv_cache_interface.KVCacheSpecKind.FULL_ATTENTION
)
kv_cache_interface.KVCacheGroup.kv_cache_spec = property(
    lambda group: next(iter(group.kv_cache_specs.values()))
)
CachedRequestData.resumed_req_ids = frozenset()

from lmcache.integration.vllm import lmcache_mp_connector


class LMCacheMPConnector(lmcache_mp_connector.LMCacheMPConnector):
    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        """vLLM assumes this for LMCache, but not for a connector named by its module."""
        return KVCacheAccess.LEGACY_IPC


def _keep_views_on_cpu() -> None:
    """Moving the KV cache to shared memory would leave vLLM's own tensors permuted."""
    from lmcache.v1.platform.devices.cpu import shm

    migrate = shm.migrate_to_shm_and_wrap

    def migrate_and_restore(tensor: Any) -> Any:
        shape, stride = tensor.shape, tensor.stride()
        wrapper = migrate(tensor)
        tensor.as_strided_(shape, stride)
        return wrapper

    shm.migrate_to_shm_and_wrap = migrate_and_restore


if current_platform.is_cpu():
    _keep_views_on_cpu()
