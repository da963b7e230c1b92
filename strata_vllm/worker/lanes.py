"""Moves an extent's chunks between its file and its pages, through one lane of the window."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata_vllm.device import Stream, host
from strata_vllm.device.pages import SECTOR, Buffer, Checksums, PageMap, Pages, page_table
from strata_vllm.protocol import Read
from strata_vllm.storage.extent import Chunk, Damaged, FileId, Header, chunks, read_header
from strata_vllm.storage.folder import open_extent
from strata_vllm.storage.gds import GdsFile
from strata_vllm.storage.posix import PosixFile
from strata_vllm.worker.transfer import Transfer


@dataclass(eq=False)
class Lane:
    """One thread's share of the staging window."""

    host: Buffer
    # The same room on the GPU, where GPUDirect Storage works.
    gpu: Buffer | None
    stream: Stream
    # A sector of pinned zeros, which pad a file where another request's KV would show through.
    zeros: int
    # When the disk call in progress began.
    busy_since: float | None = None


@dataclass(frozen=True)
class Route:
    """The memory at the far end of a file, and the way there."""

    pages: PageMap
    on_gpu: bool
    gds: bool
    on_direct_refusal: Callable[[OSError], None]

    def buffer(self, lane: Lane) -> Buffer:
        return lane.gpu if self.gds and lane.gpu else lane.host

    def copy(self, lane: Lane, pages: Pages) -> Checksums:
        if self.on_gpu:
            return lane.stream.checksum(pages, over_link=not self.gds)
        return host.copy_pages(pages)

    def staged(self, lane: Lane, chunk: Chunk) -> np.ndarray:
        """Where the chunk's pages lie in the lane, by [layer, block]."""
        starts = np.array(chunk.starts)[:, None] + self.buffer(lane).address
        blocks = np.arange(chunk.blocks.stop - chunk.blocks.start)
        return starts + self.pages.sizes[chunk.layers] * blocks

    def open(
        self, fd: int, path: Path, mode: str, cleanup: contextlib.ExitStack
    ) -> PosixFile | GdsFile:
        if self.gds:
            return cleanup.enter_context(contextlib.closing(GdsFile(path, mode)))
        return PosixFile(fd, self.on_direct_refusal)


class Reader:
    """Reads part of one file. Several lanes work on it at once; the first opens it."""

    def __init__(self, read: Read, file_id: FileId, paths: list[Path], route: Route) -> None:
        self.read, self.file_id, self._paths, self._route = read, file_id, paths, route
        self._page_bytes = route.pages.page_bytes
        self.size = len(read.targets) * sum(self._page_bytes)
        self._targets = np.array(read.targets)
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._opened: tuple[PosixFile | GdsFile, Checksums, int] | None = None

    def chunks(self, limit: int) -> Iterator[tuple["Reader", Chunk]]:
        read = self.read
        stop = read.first + len(read.targets)
        for chunk in chunks(self._page_bytes, read.extent_blocks, read.first, stop, limit):
            yield self, chunk

    def bytes_of(self, chunk: Chunk) -> int:
        return (chunk.blocks.stop - chunk.blocks.start) * sum(self._page_bytes[chunk.layers])

    def fetch(self, lane: Lane, chunk: Chunk) -> None:
        """File to lane."""
        file, _, header_bytes = self._open()
        data = self._route.buffer(lane).data
        for at, size, offset in chunk.transfers:
            file.read(data[at : at + size], header_bytes + offset)

    def scatter(self, lane: Lane, chunk: Chunk, transfer: Transfer) -> None:
        """Lane to pages. They count as arrived only once their checksums have proved right."""
        route, first = self._route, self.read.first
        blocks = self._targets[chunk.blocks.start - first : chunk.blocks.stop - first]
        targets = route.pages.addresses(blocks, chunk.layers)
        pages = page_table(route.staged(lane, chunk), targets, route.pages.sizes[chunk.layers])
        with transfer.copying():
            sums = route.copy(lane, pages)
        if sums.tobytes() != self._open()[1][chunk.layers, chunk.blocks].tobytes():
            raise Damaged("bad_checksum", "a page fails its checksum")

    def close(self) -> None:
        self._cleanup.close()

    def _open(self) -> tuple[PosixFile | GdsFile, Checksums, int]:
        with self._lock:
            if not self._opened:
                path = next((path for path in self._paths[:-1] if path.exists()), self._paths[-1])
                try:
                    fd = open_extent(path)
                except FileNotFoundError:
                    raise Damaged("missing_file", "it is gone") from None
                self._cleanup.callback(os.close, fd)
                header, size = read_header(fd, self.file_id)
                if header.page_bytes != self._page_bytes:
                    raise Damaged("wrong_file", "its pages have another shape")
                file = self._route.open(fd, path, "r", self._cleanup)
                self._opened = file, header.checksum_table, size
            return self._opened


def write_extent(
    header: Header,
    sources: list[int],
    target: tuple[int, Path],
    route: Route,
    lane: Lane,
    transfer: Transfer,
    chunk_bytes: int,
    disk_call: Callable[[int], contextlib.AbstractContextManager[None]],
) -> None:
    """Fills a reserved file, header last. `disk_call(size)` surrounds each write."""
    (fd, path), blocks, header_bytes = target, header.blocks, len(header.encode())
    sums, buffer = [], route.buffer(lane)
    with contextlib.ExitStack() as cleanup:
        file = route.open(fd, path, "r+", cleanup)
        # The scheduler keeps an extent so short that a chunk holds whole layers.
        for chunk in chunks(header.page_bytes, blocks, 0, blocks, chunk_bytes):
            sizes, staged = route.pages.sizes[chunk.layers], route.staged(lane, chunk)
            pages = page_table(route.pages.addresses(sources, chunk.layers), staged, sizes)
            ends = staged[:, -1:] + sizes
            padding = page_table(lane.zeros, ends, -ends % SECTOR)
            with transfer.copying():
                sums.append(route.copy(lane, np.hstack([pages, padding]))[: pages.shape[1]])
            ((_, size, offset),) = chunk.transfers
            with disk_call(size):
                file.write(buffer.data[:size], header_bytes + offset)
    # A pipeline stage may hold none of a group's layers, and then writes just a header.
    header.checksums = b"".join(part.tobytes() for part in sums)
    lane.host.data[:header_bytes] = np.frombuffer(header.encode(), np.uint8)
    with disk_call(header_bytes):
        PosixFile(fd, route.on_direct_refusal).write(lane.host.data[:header_bytes], 0)
