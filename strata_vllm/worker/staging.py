"""The staging buffers that disk transfers pass through, and their routes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata_vllm.device import Device
from strata_vllm.device.pages import SECTOR, Buffer, PageMap, Pages, page_table
from strata_vllm.storage import gds
from strata_vllm.storage.dram import PinnedMemory
from strata_vllm.storage.extent import Chunk, chunks
from strata_vllm.storage.posix import PosixFile


@dataclass(eq=False, slots=True)
class StagingBuffer:
    """Holds one chunk."""

    host: Buffer
    # Its counterpart in GPU memory, if GPUDirect Storage is in use.
    gpu: Buffer | None
    # The address of a sector of zeros. Files are padded from it, so that no stale KV is written.
    zeros: int


class StagingWindow:
    def __init__(self, device: Device, count: int, chunk_bytes: int) -> None:
        self._device, self._count = device, count
        # A chunk may start and end within a sector.
        self._buffer_bytes = chunk_bytes + 2 * SECTOR
        self.host = PinnedMemory(device, count, self._buffer_bytes + SECTOR)
        self.gpu: gds.GpuWindow | None = None

    def mirror_on_gpu(self) -> None:
        """Raises GdsRefused if the GPU has no room."""
        with self._device.current():
            self.gpu = self.gpu or gds.GpuWindow(self._count * self.host.unit_bytes)

    def buffers(self) -> list[StagingBuffer]:
        def part(whole: Buffer, at: int) -> Buffer:
            return Buffer(whole.address + at, whole.data[at : at + self._buffer_bytes])

        host, unit = self.host.buffer, self.host.unit_bytes
        return [
            StagingBuffer(
                part(host, at),
                part(self.gpu.buffer, at) if self.gpu else None,
                zeros=host.address + at + self._buffer_bytes,
            )
            for at in range(0, self._count * unit, unit)
        ]

    def close(self, in_use: bool) -> None:
        """A hung read may still fill its buffer, so GPU memory `in_use` is never freed."""
        self.host.close()
        if self.gpu and not in_use:
            with self._device.current():
                self.gpu.close()


@dataclass(frozen=True)
class Route:
    """The memory that a file's pages go to or come from, and the kind of I/O that moves them."""

    pages: PageMap
    on_gpu: bool
    # Set for GPUDirect Storage.
    gpu_window: gds.GpuWindow | None
    on_direct_refusal: Callable[[OSError], None]

    def memory(self, buffer: StagingBuffer) -> Buffer:
        return buffer.gpu if self.gpu_window and buffer.gpu else buffer.host

    def open(
        self, fd: int, path: Path, mode: str, cleanup: contextlib.ExitStack
    ) -> PosixFile | gds.GdsFile:
        if self.gpu_window:
            file = gds.GdsFile(path, mode, self.gpu_window)
            return cleanup.enter_context(contextlib.closing(file))
        return PosixFile(fd, self.on_direct_refusal)

    def plan(
        self, extent_blocks: int, first: int, blocks: list[int], limit: int
    ) -> list[tuple[Chunk, slice, Pages]]:
        """Cuts an extent's blocks from `first` on into chunks, for a transfer with `blocks`.

        Each comes with its pages' numbers, counted by layer and then block, and a table from
        their offsets in a staging buffer to their addresses.
        """
        cut = chunks(self.pages.page_bytes, extent_blocks, first, first + len(blocks), limit)
        table = page_table(0, self.pages.addresses(blocks), self.pages.sizes)
        starts: list[int] = []
        firsts: list[int] = []
        plan, at = [], 0
        for chunk in cut:
            count, began = chunk.blocks.stop - chunk.blocks.start, at
            at += count * len(chunk.starts)
            starts += chunk.starts
            firsts += range(began, at, count)
            plan.append((chunk, slice(began, at), table[:, began:at]))
        # In each layer of a chunk, pages lie end to end from that layer's start.
        offsets, bounds = table[2].cumsum() - table[2], np.array([*firsts, at])
        table[0] = offsets + (starts - offsets[bounds[:-1]]).repeat(bounds[1:] - bounds[:-1])
        return plan
