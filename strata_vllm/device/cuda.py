"""The CUDA device: side streams, pinned DRAM, batched DMA and the Triton page kernel."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from cuda.bindings import driver
from vllm import _custom_ops
from vllm.platforms import current_platform

from strata_vllm.device import Event
from strata_vllm.device.pages import SECTOR, Buffer, Checksums, Pages
from strata_vllm.kernels.pages import copy_pages

# Batched DMA leaves the SMs to the model, but costs a fixed time a page. vLLM's offloader and
# LMCache put the break-even at 28 and 34 KB on Hopper. `benchmarks.transfers` measures it.
DMA_MIN_PAGE_BYTES = 32 << 10
# vLLM's offloader fills PCIe 5 with 12 programs. More would only take SMs from the model.
LINK_PROGRAMS = 12
# Within GPU memory a copy lasts microseconds, and is best spread over every SM.
LOCAL_PROGRAMS = 1024

_PORTABLE_AND_MAPPED = 3


class CudaStream:
    def __init__(self, index: int) -> None:
        self._index = index
        # High priority, so that a short scatter does not queue behind a long prefill kernel.
        self._stream = torch.cuda.Stream(index, priority=-1)

    def wait(self, event: Event) -> None:
        with self._current():
            event.synchronize()

    def copy(self, pages: Pages) -> None:
        with self._current():
            if pages[2].min() >= DMA_MIN_PAGE_BYTES:
                _custom_ops.swap_blocks_batch(*torch.from_numpy(pages))
            else:
                self._launch(pages, LINK_PROGRAMS, checksum=False)

    def record(self) -> Event:
        # A blocking event lets the waiting thread sleep, where it would spin on a core.
        return self._stream.record_event(torch.cuda.Event(blocking=True))

    def checksum(self, pages: Pages, over_link: bool = True) -> Checksums:
        with self._current():
            sums = self._launch(pages, LINK_PROGRAMS if over_link else LOCAL_PROGRAMS, True)
            on_host = sums.to("cpu", non_blocking=True)
        self.record().synchronize()
        return on_host.numpy().view(np.uint64).sum(axis=1)

    def _launch(self, pages: Pages, programs: int, checksum: bool) -> torch.Tensor:
        table = torch.from_numpy(pages).pin_memory().to(self._stream.device, non_blocking=True)
        return copy_pages(table, int(pages[2].max()), programs, bool(pages[1, 0]), checksum)

    def _current(self) -> contextlib.AbstractContextManager[object]:
        # A new thread starts on GPU 0, and would leave a context there.
        torch.cuda.set_device(self._index)
        return torch.cuda.stream(self._stream)


class CudaDevice:
    is_gpu = True

    def __init__(self, index: int) -> None:
        self.index = index

    def stream(self) -> CudaStream:
        return CudaStream(self.index)

    def mark(self, timing: bool = False) -> Event:
        event = torch.cuda.Event(enable_timing=timing, blocking=True)
        return torch.cuda.current_stream(self.index).record_event(event)

    def wait(self, event: Event) -> None:
        torch.cuda.current_stream(self.index).wait_event(event)

    def pin(self, address: int, size: int) -> bool:
        # Unlike the runtime's, the driver's refusal is not left behind for the next launch.
        with self._on_nearest_cpus():
            (status,) = driver.cuMemHostRegister(address, size, _PORTABLE_AND_MAPPED)
        return bool(status == driver.CUresult.CUDA_SUCCESS)

    def unpin(self, address: int) -> None:
        driver.cuMemHostUnregister(address)

    def buffer(self, size: int) -> Buffer:
        memory = torch.empty(size + SECTOR, dtype=torch.uint8, device=f"cuda:{self.index}")
        data = memory[-memory.data_ptr() % SECTOR :][:size]
        return Buffer(data.data_ptr(), data)

    @contextlib.contextmanager
    def _on_nearest_cpus(self) -> Iterator[None]:
        """Pinning is the first touch, and Linux puts a page on the node that first touches it."""
        find_node = getattr(current_platform, "get_device_numa_node", lambda index: None)
        node = Path(f"/sys/devices/system/node/node{find_node(self.index)}")
        allowed = os.sched_getaffinity(0)
        near = allowed & {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")}
        os.sched_setaffinity(0, near or allowed)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)
