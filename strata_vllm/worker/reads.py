"""The pipeline's first stage: threads that keep a drive busy while a staging buffer is free."""

import heapq
import itertools
import threading
import time
from dataclasses import dataclass, field
from functools import partial

from strata_vllm.config import MIB
from strata_vllm.device import Device
from strata_vllm.protocol import Direction, Load, response_ratio
from strata_vllm.worker.drive import DiskCall, Drive
from strata_vllm.worker.extent_reader import ExtentReader, PlannedChunk
from strata_vllm.worker.pieces import DiskPiece, Priority
from strata_vllm.worker.scatter import STREAMS
from strata_vllm.worker.staging import StagingBuffer
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.threads import start_thread
from strata_vllm.worker.transfer import Transfer

# Reads in flight, unless the window is larger than the default. With chunks of 8 MiB, a
# layer-wise load finds at most 64 MiB ahead of it.
_DEPTH = 8
_MOST_DEPTH = 256
# A short load is cut finer than `chunk_size`, so that its first chunks are scattered while the
# rest are read.
_LEAST_CHUNKS = 16
_SMALLEST_CHUNK_BYTES = MIB

# A task's place in the queue is its layer for a layer-wise load, and its file's number for any
# other. A layer-wise load opens its next file after reading layer 0 of those that are open, which
# keeps the drive busy meanwhile, and before any layer 1.
_STEP_OPEN = 0.5
# The place, a number that breaks ties, and a chunk to read or None to open the file.
_Task = tuple[float, int, ExtentReader, PlannedChunk | None]


@dataclass(eq=False, slots=True)
class _TransferReads:
    """What one transfer needs of this drive."""

    transfer: Transfer
    chunk_bytes: int
    queued_bytes: int
    tasks: list[_Task] = field(default_factory=list)
    # The places in the queue of the tasks that threads are working on.
    in_flight: list[float] = field(default_factory=list)
    # By reader, its tasks that have not ended. A file is closed when it has none.
    unfinished: dict[ExtentReader, int] = field(default_factory=dict)

    def urgency(self, now: float) -> tuple[int, float]:
        """Layer-wise loads first, by layer. Then other loads, then prefetch, by response ratio."""
        transfer = self.transfer
        if transfer.layerwise:
            return 2, -self.tasks[0][0]
        ratio = response_ratio(now - transfer.started_at, max(self.queued_bytes, 1))
        return isinstance(transfer.job, Load), ratio


class ReadQueue:
    def __init__(
        self,
        drive: Drive,
        device: Device,
        buffers: list[StagingBuffer],
        chunk_bytes: int,
        stats: WorkerStats,
    ) -> None:
        self._drive, self._chunk_bytes, self._stats = drive, chunk_bytes, stats
        self._free, self._gpu_batches = buffers, device.is_gpu
        # Chunks go on in batches, sized so that one launch on each stream empties the window.
        self._batch_chunks = len(buffers) // STREAMS
        self._batch: list[tuple[ExtentReader, DiskPiece]] = []
        # The transfers that have tasks which no thread has taken yet.
        self._readings: dict[_TransferReads, None] = {}
        self._numbers = itertools.count()
        self._stop_timing = partial(stats.stop, Direction.DISK_READ)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting_threads = self._step_opens = 0
        self._closed = False
        self.idle = threading.Event()
        self.idle.set()
        for _ in range(min(len(buffers), _MOST_DEPTH, max(_DEPTH, len(buffers) // 4))):
            start_thread("read", device, partial(self._run, drive.new_call()))

    def submit(self, work: dict[Transfer, list[ExtentReader]]) -> None:
        with self._lock:
            for transfer, readers in work.items():
                size = sum(reader.size for reader in readers)
                fine = max(size // _LEAST_CHUNKS, _SMALLEST_CHUNK_BYTES)
                reading = _TransferReads(transfer, min(self._chunk_bytes, fine), size)
                for number, reader in enumerate(readers):
                    self._add(reading, reader, _STEP_OPEN if transfer.layerwise else number, [None])
            self._changed.notify()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _add(
        self,
        reading: _TransferReads,
        reader: ExtentReader,
        place: float,
        chunks: list[PlannedChunk] | list[None],
    ) -> None:
        by_layer = reading.transfer.layerwise
        for planned in chunks:
            place = planned[0].layers.start if planned and by_layer else place
            heapq.heappush(reading.tasks, (place, next(self._numbers), reader, planned))
        reading.unfinished[reader] = reading.unfinished.get(reader, 0) + len(chunks)
        self._readings[reading] = None
        self.idle.clear()

    def _run(self, call: DiskCall) -> None:
        while taken := self._take():
            reading, (place, _, reader, planned), buffer = taken
            chunks, piece = [], None
            if not reading.transfer.failed:
                self._stats.start(Direction.DISK_READ)
                call.began = time.monotonic()
                try:
                    if planned and buffer:
                        piece = self._read(reading.transfer, reader, planned, buffer)
                    else:
                        chunks = reader.open(reading.chunk_bytes)
                except Exception as error:
                    self._drive.on_read_error(reading.transfer, reader.file_id, error)
                call.began = None
                if not piece:
                    self._stop_timing()
            with self._lock:
                reading.in_flight.remove(place)
                self._step_opens -= place == _STEP_OPEN
                if chunks:
                    self._add(reading, reader, place, chunks)
                elif piece:
                    self._stage(reading, reader, piece)
                elif buffer:
                    self._free.append(buffer)
                left = reading.unfinished[reader] = reading.unfinished[reader] - 1
            if not left:
                reader.close()

    def _take(self) -> tuple[_TransferReads, _Task, StagingBuffer | None] | None:
        with self._lock:
            while not (self._closed or (reading := self._next_reading())):
                self._deliver()
                self._waiting_threads += 1
                self._changed.wait()
                self._waiting_threads -= 1
            if self._closed or not reading:
                return None
            task = heapq.heappop(reading.tasks)
            self._step_opens += task[0] == _STEP_OPEN
            if not reading.tasks:
                del self._readings[reading]
                if not self._readings:
                    self.idle.set()
            reading.in_flight.append(task[0])
            buffer = self._free.pop() if task[-1] else None
            # Threads wake one at a time, since waking them all would delay the first read.
            self._wake_another()
            return reading, task, buffer

    def _next_reading(self) -> _TransferReads | None:
        if not (self._readings and self._free):
            return None
        if len(self._readings) == 1:
            (reading,) = self._readings
        else:
            now = time.monotonic()
            reading = max(self._readings, key=lambda reading: reading.urgency(now))
        # While a step opens files, any other read would delay their layer 0 in the drive's queue.
        goes_first = reading.transfer.layerwise and reading.tasks[0][0] <= _STEP_OPEN
        return reading if goes_first or not self._step_opens else None

    def _read(
        self, transfer: Transfer, reader: ExtentReader, planned: PlannedChunk, buffer: StagingBuffer
    ) -> DiskPiece:
        chunk, checksums, pages = planned
        size = reader.fetch(chunk, pages, buffer)
        # Timing stops only when the piece has arrived, so it includes any wait for the GPU.
        self._stats.moved(Direction.DISK_READ, size)
        order = (Priority.STEP, chunk.layers.start) if transfer.layerwise else (Priority.STAGED, 0)
        return DiskPiece(
            transfer,
            chunk.layers,
            pages,
            size,
            order,
            checksums,
            reader.read.name,
            self._drive.root,
            buffer,
            self._release,
            self._stop_timing,
        )

    def _stage(self, reading: _TransferReads, reader: ExtentReader, piece: DiskPiece) -> None:
        reading.queued_bytes -= piece.size
        self._batch.append((reader, piece))
        # A step needs whole layers, and any other load needs all its chunks.
        layerwise = piece.transfer.layerwise
        has_more = piece.layers.start in reading.in_flight if layerwise else reading.tasks
        piece.may_wait = bool(has_more) and self._gpu_batches and reader.route.on_gpu
        if not piece.may_wait or len(self._batch) >= self._batch_chunks:
            self._deliver()

    def _deliver(self) -> None:
        batch, self._batch = self._batch, []
        for deliver, entries in itertools.groupby(batch, lambda entry: entry[0].deliver):
            deliver([piece for _, piece in entries])

    def _release(self, buffer: StagingBuffer) -> None:
        with self._lock:
            self._free.append(buffer)
            self._wake_another()

    def _wake_another(self) -> None:
        if self._waiting_threads and self._readings and self._free:
            self._changed.notify()
