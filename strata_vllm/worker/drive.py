"""One drive: its threads, the order of its work and its health."""

import contextlib
import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from strata_vllm import logger
from strata_vllm.device import Event
from strata_vllm.protocol import Load, Write
from strata_vllm.storage.extent import Chunk, Damaged, Header, layer_offsets
from strata_vllm.storage.gds import GdsRefused
from strata_vllm.worker.catalog import Catalog
from strata_vllm.worker.lanes import Lane, Reader, Route, write_extent
from strata_vllm.worker.tally import Tally
from strata_vllm.worker.transfer import Cancelled, Transfer

# One call that takes this long means that the drive has hung.
STALL_S = 10.0
# A drive that has hung or failed is tried again after this long.
RETRY_S = 30.0
_READ_ERRORS_IN_A_ROW = 3
# A write gives way to reads for at most this long a chunk: it may be holding GPU blocks.
_YIELD_S = 0.05


@dataclass(eq=False)
class _Reading:
    transfer: Transfer
    chunks: Iterator[tuple[Reader, Chunk]]
    # By reader, the bytes that are not in place yet. A file is closed when it has none left.
    unread: dict[Reader, int]
    queued_bytes: int
    lanes: int = 0

    def urgency(self, now: float) -> tuple[int, float]:
        """A step that waits, then admitted requests, then prefetch; each by response ratio."""
        job = self.transfer.job
        kind = 1 + job.layerwise if isinstance(job, Load) else 0
        return kind, (now - self.transfer.started_at + 1e-3) / max(self.queued_bytes, 1)


@dataclass(eq=False)
class Writing:
    transfer: Transfer
    job: Write
    header: Header
    route: Route
    # The step that computes the blocks, if they come from the GPU.
    after: Event | None


class Drive:
    def __init__(
        self, catalog: Catalog, lanes: list[Lane], chunk_bytes: int, gds: bool, tally: Tally
    ) -> None:
        self.catalog, self.root, self.gds = catalog, catalog.folder.root, gds
        self._lanes, self._chunk_bytes, self._tally = lanes, chunk_bytes, tally
        lock = threading.RLock()
        self._reads_ready, self._writes_ready = threading.Condition(lock), threading.Condition(lock)
        self._reads: list[_Reading] = []
        self._writes: deque[Writing] = deque()
        self._open: set[Transfer] = set()
        self._read_errors = 0
        self._out_until: float | None = None
        self._no_writes_until = 0.0
        self._closed = False
        # Bytes that are queued for writing, and not reserved in the folder yet.
        self.queued_write_bytes = 0
        writers = max(1, len(lanes) // 4)
        for number, lane in enumerate(lanes):
            work = self._write_loop if number < writers else self._read_loop
            threading.Thread(target=work, args=(lane,), name="strata-disk", daemon=True).start()

    @property
    def writable(self) -> bool:
        return self._out_until is None and time.monotonic() >= self._no_writes_until

    def read(self, transfer: Transfer, readers: list[Reader]) -> None:
        by_layer = heapq.merge(
            *(reader.chunks(self._chunk_bytes) for reader in readers),
            key=lambda item: item[1].layers.start,
        )
        unread = {reader: reader.size for reader in readers}
        with self._reads_ready:
            if self._out_until is not None:
                transfer.fail()
                return
            self._open.add(transfer)
            self._reads.append(_Reading(transfer, by_layer, unread, sum(unread.values())))
            self._reads_ready.notify()

    def write(self, writing: Writing) -> None:
        with self._writes_ready:
            self._open.add(writing.transfer)
            self._writes.append(writing)
            self.queued_write_bytes += _data_bytes(writing.header)
            self._writes_ready.notify()

    def forget(self, transfer: Transfer) -> None:
        with self._reads_ready:
            self._open.discard(transfer)

    def check_health(self, now: float) -> None:
        """Called from outside, since the threads of a hung drive can do nothing."""
        if not self._open and self._out_until is None:
            return
        hung = any(now - (lane.busy_since or now) > STALL_S for lane in self._lanes)
        if self._out_until is None and hung:
            self._take_out("hung_disk", f"a call has taken over {STALL_S:g} s")
        elif self._out_until is not None and now > self._out_until and not hung:
            logger.info("Strata: trying %s again", self.root)
            self._out_until, self._read_errors = None, 0
            self.catalog.retell()

    def close(self) -> None:
        self.catalog.close()
        with self._reads_ready:
            self._closed = True
            self._reads_ready.notify_all()
            self._writes_ready.notify_all()

    def on_direct_refusal(self, error: OSError) -> None:
        message = f"{self.root} refuses O_DIRECT, so the page cache is used: {error}"
        self._tally.fault("direct_io_refused", self.root, message)

    def _take_out(self, cause: str, detail: str) -> None:
        self._tally.fault(
            cause, self.root, f"{self.root} is out of use for {RETRY_S:g} s: {detail}"
        )
        with self._reads_ready:
            self._out_until = time.monotonic() + RETRY_S
            self.catalog.hide()
            for transfer in self._open:
                transfer.fail()

    def _read_loop(self, lane: Lane) -> None:
        _spare_the_model()
        while task := self._next_chunk():
            reading, reader, chunk = task
            transfer, blocks = reading.transfer, chunk.blocks.stop - chunk.blocks.start
            moved = sum(size for _, size, _ in chunk.transfers)
            with self._reporting(transfer, reader.file_id.name, self._on_read_error):
                with self._tally.moving("disk_read", moved), _watched(lane):
                    reader.fetch(lane, chunk)
                self._read_errors = 0
                reader.scatter(lane, chunk, transfer)
                transfer.arrived(chunk.layers, blocks)
            with self._reads_ready:
                reading.lanes -= 1
                reading.unread[reader] -= reader.bytes_of(chunk)
                done = [reader] if not reading.unread[reader] else []
                if transfer.failed and not reading.lanes:
                    done = list(reading.unread)
            _close(done)

    def _next_chunk(self) -> tuple[_Reading, Reader, Chunk] | None:
        while True:
            with self._reads_ready:
                self._reads_ready.wait_for(lambda: self._reads or self._closed)
                if self._closed:
                    return None
                now = time.monotonic()
                reading = max(self._reads, key=lambda reading: reading.urgency(now))
                if not reading.transfer.failed and (item := next(reading.chunks, None)):
                    reading.lanes += 1
                    reading.queued_bytes -= item[0].bytes_of(item[1])
                    # Lanes wake one another, so that the first read starts without a crowd.
                    self._reads_ready.notify()
                    return reading, *item
                self._reads.remove(reading)
                abandoned = [] if reading.lanes else list(reading.unread)
                if not self._reads:
                    self._writes_ready.notify_all()
            _close(abandoned)

    def _write_loop(self, lane: Lane) -> None:
        _spare_the_model()
        while True:
            with self._writes_ready:
                self._writes_ready.wait_for(lambda: self._writes or self._closed)
                if self._closed:
                    return
                writing = self._writes.popleft()
                self.queued_write_bytes -= _data_bytes(writing.header)
            with self._reporting(writing.transfer, None, self._on_write_error):
                self._write(lane, writing)

    def _write(self, lane: Lane, writing: Writing) -> None:
        transfer, job, header = writing.transfer, writing.job, writing.header
        if transfer.failed or not self.writable:
            raise Cancelled
        if writing.after:
            lane.stream.wait(writing.after)

        @contextlib.contextmanager
        def disk_call(size: int) -> Iterator[None]:
            with self._writes_ready:
                self._writes_ready.wait_for(lambda: not self._reads, _YIELD_S)
            lane.busy_since = time.monotonic()
            with self._tally.moving("disk_write", size):
                yield

        size = len(header.encode()) + _data_bytes(header)
        with _watched(lane):
            self.catalog.run_deletes()
            with self.catalog.folder.create(str(header.file_id), size, job.used_at) as target:
                route, limit = writing.route, self._chunk_bytes
                write_extent(header, job.sources, target, route, lane, transfer, limit, disk_call)
        self.catalog.announce(header, job.used_at)
        transfer.arrived(slice(1), 1)

    @contextlib.contextmanager
    def _reporting(
        self, transfer: Transfer, extent: str | None, on_os_error: Callable[[OSError], None]
    ) -> Iterator[None]:
        """Turns whatever goes wrong into a failed transfer and a count."""
        try:
            yield
            return
        except Cancelled:
            extent = None
        except Damaged as error:
            message = f"dropping extent {extent} in {self.root}: {error}"
            self._tally.fault(error.cause, self.root, message)
        except GdsRefused as error:
            self._tally.fault("gds_refused", self.root, f"{self.root} goes on without GDS: {error}")
            self.gds, extent = False, None
        except OSError as error:
            on_os_error(error)
        except Exception as error:
            logger.exception("Strata: a disk transfer failed")
            self._tally.fault("device", self.root, f"a disk transfer failed: {error}")
            extent = None
        transfer.fail(extent)

    def _on_read_error(self, error: OSError) -> None:
        self._tally.fault("read_error", self.root, f"cannot read from {self.root}: {error}")
        self._read_errors += 1
        if self._read_errors == _READ_ERRORS_IN_A_ROW:
            self._take_out("failing_disk", f"reads keep failing: {error}")

    def _on_write_error(self, error: OSError) -> None:
        self._no_writes_until = time.monotonic() + RETRY_S
        message = f"no writes to {self.root} for {RETRY_S:g} s: {error}"
        self._tally.fault("write_error", (self.root, error.errno), message)


def _spare_the_model() -> None:
    """Reads end in bunches. A thread that wakes no longer takes the core of one that is running."""
    with contextlib.suppress(OSError):  # some sandboxes refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def _watched(lane: Lane) -> Iterator[None]:
    lane.busy_since = time.monotonic()
    try:
        yield
    finally:
        lane.busy_since = None


def _data_bytes(header: Header) -> int:
    return layer_offsets(header.page_bytes, header.blocks)[-1]


def _close(readers: list[Reader]) -> None:
    for reader in readers:
        with contextlib.suppress(OSError, GdsRefused):
            reader.close()
