"""Writes extents to one drive. Reads have priority."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from strata_vllm.device import Device, Stream, host
from strata_vllm.device.pages import SECTOR, Checksums, Pages, page_table
from strata_vllm.protocol import Direction, Write
from strata_vllm.storage.extent import Header, layer_offsets
from strata_vllm.storage.posix import PosixFile
from strata_vllm.worker.drive import DiskCall, Drive
from strata_vllm.worker.staging import Route, StagingBuffer
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.threads import start_thread
from strata_vllm.worker.transfer import Cancelled, Transfer

# Each chunk waits for reads for at most this long, since the write may be pinning GPU blocks.
_YIELD_S = 0.05


@dataclass(eq=False)
class WriteTask:
    transfer: Transfer
    job: Write
    header: Header
    route: Route

    @property
    def data_bytes(self) -> int:
        return layer_offsets(self.header.page_bytes, self.header.blocks)[-1]


class WriteQueue:
    """Each thread keeps one staging buffer, and writes one extent at a time."""

    def __init__(
        self,
        drive: Drive,
        device: Device,
        buffers: list[StagingBuffer],
        chunk_bytes: int,
        stats: WorkerStats,
        reads_idle: threading.Event,
    ) -> None:
        self._drive, self._stats, self._reads_idle = drive, stats, reads_idle
        self._queue: deque[WriteTask] = deque()
        self._changed = threading.Condition()
        self._closed = False
        # Bytes that are queued for writing, and not reserved in the folder yet.
        self.queued_bytes = 0
        for buffer in buffers:
            writer = ExtentWriter(device, buffer, chunk_bytes)
            start_thread("write", device, partial(self._run, writer, drive.new_call()))

    def submit(self, task: WriteTask) -> None:
        with self._changed:
            self._queue.append(task)
            self.queued_bytes += task.data_bytes
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self, writer: ExtentWriter, call: DiskCall) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                task = self._queue.popleft()
                self.queued_bytes -= task.data_bytes
            try:
                self._write(writer, call, task)
            except Exception as error:
                self._drive.on_write_error(task.transfer, error)
            call.began = None

    def _write(self, writer: ExtentWriter, call: DiskCall, task: WriteTask) -> None:
        transfer, job, header = task.transfer, task.job, task.header
        if transfer.failed or not self._drive.writable:
            raise Cancelled
        if transfer.computed:
            transfer.computed.synchronize()

        @contextlib.contextmanager
        def disk_call(size: int) -> Iterator[None]:
            self._reads_idle.wait(_YIELD_S)
            call.began = time.monotonic()
            with self._stats.moving(Direction.DISK_WRITE, size):
                yield

        catalog, size = self._drive.catalog, len(header.encode()) + task.data_bytes
        call.began = time.monotonic()
        catalog.run_deletes()
        call.began = time.monotonic()  # restarted, since `create` waits for the lock too

        def is_erased() -> bool:
            return transfer.failed or catalog.is_erased(job)

        with catalog.folder.create(str(header.file_id), size, job.used_at, is_erased) as target:
            writer.write(header, job.sources, target, task.route, transfer, disk_call)
        catalog.report_added(header, job.used_at)
        transfer.finish_part()


class ExtentWriter:
    def __init__(self, device: Device, buffer: StagingBuffer, chunk_bytes: int) -> None:
        self._buffer, self._chunk_bytes, self._is_gpu = buffer, chunk_bytes, device.is_gpu
        self._stream: Stream = device.stream()

    def write(
        self,
        header: Header,
        sources: list[int],
        target: tuple[int, Path],
        route: Route,
        transfer: Transfer,
        disk_call: Callable[[int], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Fills a reserved file, header last. `disk_call(size)` surrounds each write."""
        (fd, path), header_bytes = target, len(header.encode())
        sums, (address, data) = [], route.memory(self._buffer)
        with contextlib.ExitStack() as cleanup:
            file = route.open(fd, path, "r+", cleanup)
            # The scheduler keeps an extent so short that a chunk holds whole layers.
            for chunk, _, table in route.plan(header.blocks, 0, sources, self._chunk_bytes):
                pages = page_table(table[1], table[0] + address, table[2])
                ends = (pages[1] + pages[2])[header.blocks - 1 :: header.blocks]
                padding = page_table(self._buffer.zeros, ends, -ends % SECTOR)
                with transfer.copying():
                    sums.append(self._gather(route, pages, padding)[: pages.shape[1]])
                ((_, size, offset),) = chunk.transfers
                with disk_call(size):
                    file.write(data[:size], header_bytes + offset)
        # A pipeline stage may hold none of a group's layers, and then writes just a header.
        header.checksums = b"".join(part.tobytes() for part in sums)
        staged = self._buffer.host.data[:header_bytes]
        staged[:] = np.frombuffer(header.encode(), np.uint8)
        with disk_call(header_bytes):
            PosixFile(fd, route.on_direct_refusal).write(staged, 0)

    def _gather(self, route: Route, pages: Pages, padding: Pages) -> Checksums:
        if route.gpu_window:
            return self._stream.checksum(np.hstack([pages, padding]))
        if route.on_gpu and self._is_gpu:
            # By DMA, and summed on the CPU, so that the write takes no SM from the model.
            try:
                self._stream.copy(pages, to_gpu=False)
            finally:
                self._stream.record().synchronize()
            pages = page_table(pages[1], 0, pages[2])
        return host.copy_pages(np.hstack([pages, padding]))
