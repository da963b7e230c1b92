"""What torch does not offer of CUDA's driver. It needs no torch, so the GDS probe starts fast."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cuda.bindings import driver


class DriverError(RuntimeError):
    pass


def call(name: str, *arguments: Any) -> Any:
    """A driver function's result. Unlike the runtime's, a refusal is not left for a later call."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context(index: int) -> Any:
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))


@contextlib.contextmanager
def current(index: int) -> Iterator[None]:
    """A new thread has no context. kvikio then fails, and torch and Triton fall back to GPU 0."""
    call("cuCtxPushCurrent", _primary_context(index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def nearest_cpus(index: int, devices: Path = Path("/sys/bus/pci/devices")) -> set[int]:
    """The CPUs of the GPU's NUMA node, or none if the machine does not say.

    Found by PCI address, since NVML and vLLM each number the GPUs in another way than CUDA does.
    """
    try:
        address = call("cuDeviceGetPCIBusId", 16, call("cuDeviceGet", index))
        folder = devices / address.partition(b"\0")[0].decode().lower()
        mask = int((folder / "local_cpus").read_text().replace(",", ""), 16)
    except DriverError, OSError, ValueError:
        return set()
    return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}


class GpuMemory:
    """A whole allocation on the current GPU, outside torch's allocator."""

    def __init__(self, size: int) -> None:
        self.address = int(call("cuMemAlloc", size))
        self.__cuda_array_interface__ = {
            "data": (self.address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def free(self) -> None:
        call("cuMemFree", self.address)
