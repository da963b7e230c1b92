"""vLLM's CPU worker without NUMA binding or memory profiling."""

from typing import Any

# First, because importing it replaces torch's streams and events with stand-ins.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.worker.gpu_worker import Worker

from strata_vllm.cpu_engine import operators, rendezvous
from strata_vllm.cpu_engine.unreadable import Unreadable
from strata_vllm.vllm_compat.tensors import loaded_models

_DEFAULT_KV_BYTES = 256 << 20


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)
        operators.install()
        rendezvous.install()
        self._asleep: dict[str, Unreadable] = {}

    def determine_available_memory(self) -> int:
        """The size asked for, or else room for one longest request, not most of the RAM."""
        if self.cache_config.kv_cache_memory_bytes is not None:
            return self.cache_config.kv_cache_memory_bytes
        layers = self.get_kv_cache_layer_configs().values()
        one_request = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        # A quarter more covers the null block and the padding of hybrid groups.
        return max(_DEFAULT_KV_BYTES, one_request * 5 // 4)

    def sleep(self, level: int = 1) -> None:
        """As on a GPU, the KV cache is lost and neither it nor the weights can be read."""
        self.discard(("kv_cache",))
        weights = [p for model in loaded_models(self.model_runner) for p in model.parameters()]
        self._asleep["weights"] = Unreadable(weights)

    def discard(self, tags: tuple[str, ...]) -> None:
        if "kv_cache" in tags and "kv_cache" not in self._asleep:
            if has_kv_transfer_group():
                get_kv_transfer_group().unregister_kv_caches()
            for cache in self.model_runner.kv_caches:
                cache.zero_()
            self._asleep["kv_cache"] = Unreadable(self.model_runner.kv_caches)

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in tags or list(self._asleep):
            self._asleep.pop(tag).restore()
            if tag == "kv_cache" and has_kv_transfer_group():
                get_kv_transfer_group().restore_kv_caches()
