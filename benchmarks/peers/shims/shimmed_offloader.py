"""vLLM's OffloadingConnector with the copy engine that it lacks on a CPU. Unchanged on a GPU."""

import ctypes
import os
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import UnsupportedRuntime

from strata_vllm.storage.dram import anonymous_file

__all__ = ["OffloadingConnector"]

# The offloader needs this call, which some builds of Python lack.
os.memfd_create = getattr(os, "memfd_create", anonymous_file)


def _copy(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, **_: Any) -> None:
    for piece in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*piece)


def _create_copy_engine(self: Any, *, device_to_cpu: bool, **_: Any) -> TorchCopyEngine:
    # vLLM's CPU worker has put stand-ins in place of torch.cuda's streams.
    config = TorchEngineConfig(torch.cuda, _copy, enable_timing=False)
    return TorchCopyEngine(config, device_to_cpu=device_to_cpu)


UnsupportedRuntime.capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)
UnsupportedRuntime.create_copy_engine = _create_copy_engine
