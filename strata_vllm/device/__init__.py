"""The one seam between CUDA and the CPU: streams, events, pinning and page copies."""

from typing import Any, Protocol

from strata_vllm.device.pages import Buffer, Checksums, Pages


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Any) -> float:
        """Milliseconds to a later event. Both must have been made for timing."""


class Stream(Protocol):
    """Runs its work in order, beside the model. One thread uses it at a time."""

    def wait(self, event: Event) -> None:
        """Blocks the calling thread until the event."""

    def copy(self, pages: Pages) -> None:
        """Queues copies between pinned DRAM and the GPU."""

    def record(self) -> Event: ...

    def checksum(self, pages: Pages, over_link: bool = True) -> Checksums:
        """Copies the pages, unless their targets are 0, and waits for their checksums."""


class Device(Protocol):
    is_gpu: bool
    index: int

    def stream(self) -> Stream: ...

    def mark(self, timing: bool = False) -> Event:
        """An event behind the model's work so far."""

    def wait(self, event: Event) -> None:
        """Puts the model's further work behind the event."""

    def pin(self, address: int, size: int) -> bool:
        """Makes host memory reachable from the GPU. False if the driver refuses."""

    def unpin(self, address: int) -> None: ...

    def buffer(self, size: int) -> Buffer:
        """GPU memory, aligned for direct I/O."""


def open_device(kind: str, index: int | None = None) -> Device:
    """The device for KV tensors of a torch device type."""
    if kind == "cpu":
        from strata_vllm.device.cpu import CpuDevice

        return CpuDevice()
    from strata_vllm.device.cuda import CudaDevice

    return CudaDevice(index or 0)
