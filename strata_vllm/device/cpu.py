"""The CPU engine's device. Work runs at once, in the thread that queues it."""

import contextlib
import ctypes
import time

from strata_vllm.device import Event, host
from strata_vllm.device.pages import Checksums, Pages


class CpuEvent:
    def __init__(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: CpuEvent) -> float:
        return (end._at - self._at) * 1e3


class CpuStream:
    def copy(self, pages: Pages, to_gpu: bool, layerwise: bool = False) -> None:
        host.copy_pages(pages)

    def record(self) -> Event:
        return CpuEvent()

    def checksum(self, pages: Pages) -> Checksums:
        return host.copy_pages(pages)


class CpuDevice:
    is_gpu = False
    index = 0

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def stream(self) -> CpuStream:
        return CpuStream()

    def mark(self, timing: bool = False) -> Event:
        return CpuEvent()

    def wait(self, event: Event) -> None:
        pass

    def pin(self, address: int, size: int) -> bool:
        ctypes.memset(address, 0, size)  # as pinning does, so that no transfer faults pages in
        return True

    def unpin(self, address: int) -> None:
        pass
