"""The one seam between CUDA and the CPU: streams, events, pinning and page copies."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from strata_vllm.device.pages import Checksums, Pages


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Any) -> float:
        """Milliseconds to a later event. Both must have been made for timing."""


class Stream(Protocol):
    """Runs its work in order, beside the model. One thread uses it, with the device current."""

    def copy(self, pages: Pages, to_gpu: bool, layerwise: bool = False) -> None:
        """Queues copies between pinned DRAM and the GPU. `layerwise` if the model waits for them.

        Only for a thread of the stream's own, since it may become that thread's current stream.
        """

    def record(self) -> Event: ...

    def checksum(self, pages: Pages) -> Checksums:
        """Copies the pages whose targets are not 0, and waits for every page's checksum."""


class Device(Protocol):
    is_gpu: bool
    # The ordinal that torch uses, among the GPUs that this process can see.
    index: int

    def current(self) -> AbstractContextManager[None]:
        """Makes this the calling thread's device."""

    def stream(self) -> Stream: ...

    def mark(self, timing: bool = False) -> Event:
        """Records an event on the model's stream."""

    def wait(self, event: Event) -> None:
        """Makes the model's stream wait for the event."""

    def pin(self, address: int, size: int) -> bool:
        """Makes host memory reachable from the GPU. False if the driver refuses."""

    def unpin(self, address: int) -> None: ...


def open_device(kind: str, index: int) -> Device:
    """The device for KV tensors of a torch device's type and index."""
    if kind == "cpu":
        from strata_vllm.device.cpu import CpuDevice

        return CpuDevice()
    from strata_vllm.device.cuda import CudaDevice

    return CudaDevice(index)
