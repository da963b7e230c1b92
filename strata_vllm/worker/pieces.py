"""What moves through the pipeline: some of a transfer's pages, and their place in the queue."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from strata_vllm import logger
from strata_vllm.device.pages import Pages
from strata_vllm.worker.staging import StagingBuffer
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.transfer import Transfer


class Priority(IntEnum):
    """Lowest first."""

    # The model waits for it.
    STEP = 0
    # It holds a staging buffer, which the drive needs for its next read.
    STAGED = 1
    BACKGROUND = 2


@dataclass(slots=True, eq=False)
class Piece:
    """The same blocks in one or more layers."""

    transfer: Transfer
    layers: slice
    pages: Pages
    size: int
    # A priority, and then the layer for a layer-wise load or the job for any other.
    order: tuple[Priority, int]

    @property
    def blocks(self) -> int:
        return int(self.pages.shape[1] // (self.layers.stop - self.layers.start))

    def end(self) -> None:
        """The piece leaves the pipeline, whether it has arrived or not."""


@dataclass(slots=True, eq=False)
class DiskPiece(Piece):
    """Pages from a file. They count as arrived only once their checksums match."""

    checksums: bytes
    extent: str
    folder: Path
    # Where the pages lie, until they have been copied to their targets.
    buffer: StagingBuffer | None
    release_buffer: Callable[[StagingBuffer], None]
    stop_timing: Callable[[], None] | None
    # The load has a later piece of the same priority, so this one may wait to be batched with it.
    may_wait: bool = False

    def copied(self) -> None:
        """The pages are in place, so all that is left is to checksum them there."""
        # The targets become the sources, and a target of 0 makes the kernel only checksum.
        self.pages[0], self.pages[1] = self.pages[1], 0
        self._release()
        # Stop timing now: if the load fails, no later piece comes to trigger this one's launch.
        if self.may_wait:
            self.end()

    def end(self) -> None:
        self._release()
        if self.stop_timing:
            self.stop_timing()
            self.stop_timing = None

    def _release(self) -> None:
        if self.buffer:
            self.release_buffer(self.buffer)
            self.buffer = None


def begin_copies[P: Piece](pieces: list[P]) -> list[P]:
    """Ends the pieces of failed transfers. Returns the others, which each need an `end_copy`."""
    live = []
    for piece in pieces:
        if piece.transfer.begin_copy():
            live.append(piece)
        else:
            piece.end()
    return live


def joint_table(pieces: Sequence[Piece]) -> Pages:
    return pieces[0].pages if len(pieces) == 1 else np.concatenate([p.pages for p in pieces], 1)


@contextlib.contextmanager
def failing_on_error(pieces: Sequence[Piece], stats: WorkerStats) -> Iterator[None]:
    """Turns an error of the device into failed transfers and a count."""
    try:
        yield
    except Exception as error:
        logger.exception("Strata: a copy of pages failed")
        stats.fault("device", "", f"a copy of pages failed: {error}")
        for piece in pieces:
            piece.transfer.fail()
