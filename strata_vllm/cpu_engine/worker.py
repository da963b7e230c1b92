"""vLLM's CPU worker without NUMA binding or memory profiling."""

from typing import Any

# First, because importing it replaces torch's streams and events with stand-ins.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip
from vllm.v1.worker.gpu_worker import Worker

_DEFAULT_KV_BYTES = 256 << 20


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)

    def determine_available_memory(self) -> int:
        """The size asked for, or else room for one longest request, not most of the RAM."""
        if self.cache_config.kv_cache_memory_bytes is not None:
            return self.cache_config.kv_cache_memory_bytes
        layers = self.get_kv_cache_layer_configs().values()
        one_request = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        # A quarter more covers the null block and the padding of hybrid groups.
        return max(_DEFAULT_KV_BYTES, one_request * 5 // 4)
