"""The pipeline's last stage: runs the page kernel on pieces from disk, and checks their sums."""

import functools
import heapq
import itertools
import threading

from strata_vllm.device import Device, Stream
from strata_vllm.worker.pieces import (
    DiskPiece,
    Priority,
    begin_copies,
    failing_on_error,
    joint_table,
)
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.threads import start_thread

# During a prefill, a kernel can start only in the gap after one of the model's, and each stream
# starts at most one there. With several streams, all ready pieces start in the same gap.
STREAMS = 4
# Pieces that are already at their targets hold no buffer, so this many may wait for one launch.
_MOST_WAITING = 32


class Scatter:
    """Copies the pieces that are still in a staging buffer, and only sums those in place."""

    def __init__(self, device: Device, stats: WorkerStats) -> None:
        self._stats, self._on_gpu = stats, device.is_gpu
        self._ready: list[tuple[tuple[Priority, int], int, DiskPiece]] = []
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._due = self._closed = False
        for _ in range(STREAMS):
            start_thread("scatter", device, functools.partial(self._run, device.stream()))

    def submit(self, pieces: list[DiskPiece]) -> None:
        with self._changed:
            for piece in pieces:
                heapq.heappush(self._ready, (piece.order, next(self._numbers), piece))
                self._due |= bool(piece.buffer) or not piece.may_wait or piece.transfer.trimmed
            self._due |= len(self._ready) >= _MOST_WAITING
            if self._due:
                self._changed.notify()

    def flush(self) -> None:
        """For when the piece that the others are waiting for may never come."""
        with self._changed:
            if self._ready:
                self._due = True
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self, stream: Stream) -> None:
        while pieces := self._take():
            if pieces := begin_copies(pieces):
                self._launch(stream, pieces)

    def _take(self) -> list[DiskPiece]:
        """On a GPU all ready pieces share a launch. On a CPU each gets a thread of its own."""
        with self._changed:
            self._changed.wait_for(lambda: self._due or self._closed)
            count = len(self._ready) if self._on_gpu else min(1, len(self._ready))
            pieces = [heapq.heappop(self._ready)[-1] for _ in range(count)]
            self._due = bool(self._ready)
            if self._due:
                self._changed.notify()
            return pieces

    def _launch(self, stream: Stream, pieces: list[DiskPiece]) -> None:
        with failing_on_error(pieces, self._stats):
            checksums, at = stream.checksum(joint_table(pieces)).tobytes(), 0
            for piece in pieces:
                self._verify(piece, checksums[at : at + len(piece.checksums)])
                at += len(piece.checksums)
        for piece in pieces:
            piece.end()
            piece.transfer.end_copy()

    def _verify(self, piece: DiskPiece, checksums: bytes) -> None:
        if checksums == piece.checksums:
            piece.transfer.arrived(piece.layers, piece.blocks)
            return
        message = f"dropping extent {piece.extent} in {piece.folder}: a page fails its checksum"
        self._stats.fault("bad_checksum", piece.folder, message)
        piece.transfer.fail(piece.extent)
