"""The CUDA device: side streams, pinned DRAM, batched DMA and the Triton page kernel."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from strata_vllm.device import Event, driver
from strata_vllm.device.pages import Checksums, Pages
from strata_vllm.kernels.pages import TILE_BYTES, compile_copy_pages
from strata_vllm.vllm_compat.ops import swap_blocks_batch

# Batched DMA leaves the SMs to the model, but costs a fixed time a page. vLLM's offloader and
# LMCache put the break-even at 28 and 34 KB on Hopper. `benchmarks.transfers` measures it.
DMA_MIN_PAGE_BYTES = 32 << 10
# vLLM's offloader takes DMA for fewer pages than this too, since a launch costs more.
_KERNEL_MIN_PAGES = 16
# vLLM's offloader fills PCIe 5 with 12 programs. Ours need more, to hide reading the table.
LINK_PROGRAMS = 96
# Within GPU memory a copy lasts microseconds, and is best spread over every SM.
LOCAL_PROGRAMS = 1024
# A stream's pinned table: 1 MiB, with three words for each page and one for each tile.
_TABLE_WORDS = 1 << 17

_NON_BLOCKING = 1
_HIGH_PRIORITY = -1
_PORTABLE_AND_MAPPED = 3


class CudaStream:
    def __init__(self, index: int, kernel: Any) -> None:
        self._kernel = kernel
        # torch would hand out one of a pool of 32, which may also be vLLM's or another of ours.
        self.handle = int(driver.call("cuStreamCreateWithPriority", _NON_BLOCKING, _HIGH_PRIORITY))
        weakref.finalize(self, driver.call, "cuStreamDestroy", self.handle).atexit = False
        self._stream = torch.cuda.ExternalStream(self.handle, index)
        self._thread = 0
        self._idle = torch.cuda.Event(blocking=True)
        # The kernel reads its table and writes its sums in place. A copy of either would queue
        # behind the loads and saves on the link.
        self._table = torch.zeros(_TABLE_WORDS, dtype=torch.int64, pin_memory=True).numpy()
        self._table_address, self._used_words = self._table.ctypes.data, 0

    def copy(self, pages: Pages, to_gpu: bool, layerwise: bool = False) -> None:
        count = pages.shape[1]
        # SMs are free only while the model waits. During a prefill, a kernel could wait long.
        if layerwise and count >= _KERNEL_MIN_PAGES and pages[2].sum() < count * DMA_MIN_PAGE_BYTES:
            for part, tiles in _launches(pages):
                self._launch(part, tiles, LINK_PROGRAMS)
            return
        # vLLM's operator takes the thread's stream. Switching back would cost as much as the call.
        if self._thread != threading.get_ident():
            self._thread = threading.get_ident()
            torch.cuda.set_stream(self._stream)
        # No stream writes a load's source, so the driver may read it ahead of its turn.
        swap_blocks_batch(*map(torch.from_numpy, pages), is_src_access_order_any=to_gpu)

    def record(self) -> Event:
        # A blocking event lets the waiting thread sleep, where it would spin on a core.
        return self._stream.record_event(torch.cuda.Event(blocking=True))

    def checksum(self, pages: Pages) -> Checksums:
        checksums = []
        for part, tiles in _launches(pages):
            sums = self._launch(part, tiles, LOCAL_PROGRAMS)
            self._wait_until_idle()
            checksums.append(sums.view(np.uint64).reshape(-1, tiles).sum(axis=1))
        return checksums[0] if len(checksums) == 1 else np.concatenate(checksums)

    def _launch(self, pages: Pages, tiles: int, programs: int) -> np.ndarray:
        """Returns where the kernel will put its sums."""
        count = pages.shape[1]
        if self._used_words + (3 + tiles) * count > _TABLE_WORDS:
            self._wait_until_idle()
        table_at, sums_at = self._used_words, self._used_words + 3 * count
        self._used_words = sums_at + tiles * count
        self._table[table_at:sums_at].reshape(3, count)[:] = pages
        table, sums = self._table_address + 8 * table_at, self._table_address + 8 * sums_at
        launch = self._kernel[min(programs, tiles * count), 1, 1]
        launch(table, sums, count, tiles, stream=self.handle)
        return self._table[sums_at : self._used_words]

    def _wait_until_idle(self) -> None:
        """After this no kernel is using the table."""
        self._idle.record(self._stream)
        self._idle.synchronize()
        self._used_words = 0


def _launches(pages: Pages) -> list[tuple[Pages, int]]:
    """Parts that each fit a stream's table, with the tiles that the largest page has."""
    tiles = max(1, -(-int(pages[2].max()) // TILE_BYTES))
    most = _TABLE_WORDS // (3 + tiles)
    return [(pages[:, at : at + most], tiles) for at in range(0, pages.shape[1], most)]


class CudaDevice:
    is_gpu = True

    def __init__(self, index: int) -> None:
        self.index = index
        # Compile now, since vLLM's warm-up does not run a connector's kernels.
        with self.current():
            self._kernel = compile_copy_pages()
            self._kernel[1, 1, 1]  # asking for a launcher loads it into the current context

    def current(self) -> contextlib.AbstractContextManager[None]:
        return driver.current(self.index)

    def stream(self) -> CudaStream:
        with self.current():
            return CudaStream(self.index, self._kernel)

    def mark(self, timing: bool = False) -> Event:
        event = torch.cuda.Event(enable_timing=timing, blocking=True)
        return torch.cuda.current_stream(self.index).record_event(event)

    def wait(self, event: Event) -> None:
        torch.cuda.current_stream(self.index).wait_event(event)

    def pin(self, address: int, size: int) -> bool:
        with self.current(), self._on_nearest_cpus():
            try:
                driver.call("cuMemHostRegister", address, size, _PORTABLE_AND_MAPPED)
            except driver.DriverError:
                return False
        return True

    def unpin(self, address: int) -> None:
        # After a fatal error on the GPU every call fails, and the process is about to end.
        with contextlib.suppress(driver.DriverError), self.current():
            driver.call("cuMemHostUnregister", address)

    @contextlib.contextmanager
    def _on_nearest_cpus(self) -> Iterator[None]:
        """Pinning is the first touch, and Linux puts a page on the node that first touches it."""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, allowed & driver.nearest_cpus(self.index) or allowed)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)
