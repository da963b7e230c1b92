"""Reads part of one extent's file into staging buffers, a chunk at a time."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from strata_vllm.device.pages import Pages
from strata_vllm.protocol import Read
from strata_vllm.storage.extent import Chunk, Damaged, FileId, read_header
from strata_vllm.storage.folder import open_extent
from strata_vllm.storage.gds import GdsRefused
from strata_vllm.worker.pieces import DiskPiece
from strata_vllm.worker.staging import Route, StagingBuffer

# A chunk, the checksums that its pages should have, and their table from offsets to targets.
PlannedChunk = tuple[Chunk, bytes, Pages]


class ExtentReader:
    """One thread opens it, and then any number read from it."""

    def __init__(
        self,
        read: Read,
        file_id: FileId,
        paths: list[Path],
        route: Route,
        deliver: Callable[[list[DiskPiece]], None],
    ) -> None:
        """`deliver` is the stage of the pipeline that takes the pages from the staging buffer."""
        self.read, self.route, self.deliver = read, route, deliver
        self.file_id, self._paths = file_id, paths
        self.size = len(read.targets) * sum(route.pages.page_bytes)
        # Set once the load no longer needs these blocks.
        self.dropped = False
        self._cleanup = contextlib.ExitStack()

    def open(self, chunk_bytes: int) -> list[PlannedChunk]:
        """Opens the file, checks its header, and plans its chunks."""
        path = next((path for path in self._paths[:-1] if path.exists()), self._paths[-1])
        fd = open_extent(path)
        self._cleanup.callback(os.close, fd)
        header, self._header_bytes = read_header(fd, self.file_id)
        if header.page_bytes != self.route.pages.page_bytes:
            raise Damaged("wrong_file", "its pages have another shape")
        try:
            self._file = self.route.open(fd, path, "r", self._cleanup)
        except GdsRefused:
            path.lstat()  # kvikio opens the file again by name, so it may have been evicted since
            raise
        first, targets = self.read.first, self.read.targets
        checksums = header.checksum_table[:, first : first + len(targets)].tobytes()
        return [
            (chunk, checksums[8 * numbers.start : 8 * numbers.stop], pages)
            for chunk, numbers, pages in self.route.plan(header.blocks, first, targets, chunk_bytes)
        ]

    def fetch(self, chunk: Chunk, pages: Pages, buffer: StagingBuffer) -> int:
        """Fills the buffer, points the table's sources at it, and returns the bytes read."""
        address, data = self.route.memory(buffer)
        for at, size, offset in chunk.transfers:
            self._file.read(data[at : at + size], self._header_bytes + offset)
        pages[0] += address
        return at + size

    def pages_of(self, planned: PlannedChunk | None) -> tuple[slice, int]:
        """The layers and the number of blocks of a chunk, or for None of the whole read."""
        if planned is None:
            return slice(0, len(self.route.pages.sizes)), len(self.read.targets)
        chunk = planned[0]
        return chunk.layers, chunk.blocks.stop - chunk.blocks.start

    def close(self) -> None:
        with contextlib.suppress(OSError, GdsRefused):
            self._cleanup.close()
