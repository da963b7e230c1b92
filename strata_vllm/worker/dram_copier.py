"""Copies pages over the link between DRAM and the GPU, in one direction."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from strata_vllm.config import MIB
from strata_vllm.device import Device, Event
from strata_vllm.device.pages import PageMap, page_table
from strata_vllm.protocol import Copy, Direction
from strata_vllm.worker.pieces import (
    DiskPiece,
    Piece,
    Priority,
    begin_copies,
    failing_on_error,
    joint_table,
)
from strata_vllm.worker.scatter import Scatter
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.threads import start_thread
from strata_vllm.worker.transfer import Transfer

# Stream priorities do not apply to copies, so whatever is queued on the GPU delays a layer-wise
# load and the model's own copies. Two slices keep the link busy, and take 1.3 ms on PCIe 5.
SLICE_BYTES = 32 * MIB
_BACKGROUND_SLICES = 2
# More, so that the link stays busy while this thread waits for the GIL.
_STEP_SLICES = 4


class _Queued(NamedTuple):
    """The next piece of a run. Pieces with the same first two fields may share a slice."""

    order: tuple[Priority, int]
    from_disk: bool
    number: int
    piece: Piece
    run: Iterator[Piece]


@dataclass(slots=True)
class _Slice:
    pieces: list[Piece]
    size: int
    done: Event | None = None


class DramCopier:
    """Queues copies on its own thread and stream, so that the model's thread does not have to."""

    def __init__(self, device: Device, stats: WorkerStats, to_gpu: bool) -> None:
        self._stats, self._to_gpu = stats, to_gpu
        self._direction = Direction.DRAM_READ if to_gpu else Direction.DRAM_WRITE
        self._stream = device.stream()
        # Gets the pieces from disk once they are in place. Set by the disk tier.
        self.scatter: Scatter | None = None
        self._submitted: list[Iterator[Piece]] = []
        self._changed = threading.Condition()
        self._closed = False
        # Only the copier's thread uses the fields below.
        self._queue: list[_Queued] = []
        self._numbers = itertools.count()
        self._in_flight: deque[_Slice] = deque()
        start_thread("copier", device, self._run, batch=False)

    def submit(self, pieces: list[DiskPiece]) -> None:
        self.submit_runs([iter([piece]) for piece in pieces])

    def submit_runs(self, runs: list[Iterator[Piece]]) -> None:
        """Each run gives its pieces in order. Runs that are submitted together are merged."""
        with self._changed:
            self._submitted += runs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while self._accept_submitted():
            if self._in_flight and not self._has_room():
                self._finish(self._in_flight.popleft())
            elif self._queue:
                self._start(self._take_slice())

    def _accept_submitted(self) -> bool:
        with self._changed:
            if not (self._queue or self._in_flight):
                self._changed.wait_for(lambda: self._submitted or self._closed)
            runs, self._submitted = self._submitted, []
        for run in runs:
            self._queue_next(run)
        return not self._closed

    def _queue_next(self, run: Iterator[Piece]) -> None:
        if piece := next(run, None):
            from_disk, number = isinstance(piece, DiskPiece), next(self._numbers)
            heapq.heappush(self._queue, _Queued(piece.order, from_disk, number, piece, run))

    def _has_room(self) -> bool:
        """Whether another slice should start before the oldest is waited for."""
        if not self._queue:
            return False
        piece = self._queue[0].piece
        slices = _STEP_SLICES if piece.order[0] is Priority.STEP else _BACKGROUND_SLICES
        if sum(queued.size for queued in self._in_flight) > (slices - 1) * SLICE_BYTES:
            return False
        # Starting a later step's save blocks this thread until that step ends. Finish the earlier
        # saves first, so that their GPU blocks are released.
        return piece.transfer.computed is self._in_flight[-1].pieces[0].transfer.computed

    def _take_slice(self) -> list[Piece]:
        """The most urgent pieces of one kind: for a step, one layer of all its loads."""
        first, size = self._queue[0], 0
        # The link is idle between a drive's batches, so one call may be as large as both slices.
        most = SLICE_BYTES * (_BACKGROUND_SLICES if first.from_disk and not self._in_flight else 1)
        pieces: list[Piece] = []
        while self._queue and self._queue[0][:2] == first[:2]:
            if (size := size + self._queue[0].piece.size) > most and pieces:
                break
            *_, piece, run = heapq.heappop(self._queue)
            pieces.append(piece)
            self._queue_next(run)
        return pieces

    def _start(self, pieces: list[Piece]) -> None:
        if computed := pieces[0].transfer.computed:
            with failing_on_error(pieces, self._stats):
                computed.synchronize()
        if not (pieces := begin_copies(pieces)):
            return
        queued = _Slice(pieces, sum(piece.size for piece in pieces))
        self._in_flight.append(queued)
        from_dram = not isinstance(pieces[0], DiskPiece)
        if from_dram:
            self._stats.start(self._direction)
        with failing_on_error(pieces, self._stats):
            try:
                layerwise = from_dram and pieces[0].order[0] is Priority.STEP
                self._stream.copy(joint_table(pieces), self._to_gpu, layerwise)
            finally:  # even a call that fails may have queued some of its copies
                queued.done = self._stream.record()
            for piece in pieces if from_dram else ():
                piece.transfer.arrived(piece.layers, piece.blocks, queued.done)

    def _finish(self, queued: _Slice) -> None:
        with failing_on_error(queued.pieces, self._stats):
            if queued.done:
                queued.done.synchronize()
        if unverified := [piece for piece in queued.pieces if isinstance(piece, DiskPiece)]:
            for copied in unverified:
                copied.copied()
        else:
            self._stats.stop(self._direction, queued.size)
        for piece in queued.pieces:
            piece.transfer.end_copy()
        if unverified and self.scatter:
            self.scatter.submit(unverified)


def dram_pieces(
    transfer: Transfer, copy: Copy, dram: PageMap, gpu: PageMap, to_gpu: bool
) -> Iterator[Piece]:
    """Cuts a copy into pieces, in layer order. Each is at most a slice, or a single page."""
    slots, blocks = dram.addresses(copy.slots), gpu.addresses(copy.blocks)
    sources, targets = (slots, blocks) if to_gpu else (blocks, slots)
    for layer, page in enumerate(gpu.page_bytes):
        order = (Priority.STEP, layer)
        if not transfer.layerwise:
            order = Priority.BACKGROUND, transfer.job.id
        step = max(1, SLICE_BYTES // page)
        for at in range(0, len(copy.slots), step):
            pages = page_table(sources[layer, at : at + step], targets[layer, at : at + step], page)
            yield Piece(transfer, slice(layer, layer + 1), pages, pages.shape[1] * page, order)
