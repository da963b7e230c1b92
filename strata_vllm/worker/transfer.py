"""One job's progress on this rank, shared by the threads that work on it."""

import contextlib
import threading
import time
from collections.abc import Iterator

from strata_vllm.device import Event
from strata_vllm.protocol import Job, Load


class Cancelled(Exception):
    """The transfer has already failed, and its memory may belong to someone else by now."""


class Transfer:
    """Counts down the pages that each layer still lacks."""

    def __init__(self, job: Job, pages_by_layer: list[int], computed: Event | None = None) -> None:
        """`computed` ends the step that fills the blocks, if the job takes them from the GPU."""
        self.job, self.computed = job, computed
        self.layerwise = isinstance(job, Load) and job.layerwise
        self.started_at = time.monotonic()
        self.failed = False
        # Extents whose files proved damaged.
        self.corrupt: set[str] = set()
        self._missing = pages_by_layer
        self._events: dict[int, Event] = {}
        self._copying = 0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    @property
    def ended(self) -> bool:
        """Once true, no thread touches the job's blocks or slots again."""
        with self._lock:
            return not self._copying and (self.failed or not any(self._missing))

    def begin_copy(self) -> bool:
        """Precedes every access to the job's memory, and refuses once the job has failed.

        Make no disk call before `end_copy`: a hung drive would pin the memory for ever.
        """
        with self._lock:
            self._copying += not self.failed
            return not self.failed

    def end_copy(self) -> None:
        with self._lock:
            self._copying -= 1
            if self.failed:
                self._changed.notify_all()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        if not self.begin_copy():
            raise Cancelled
        try:
            yield
        finally:
            self.end_copy()

    def arrived(self, layers: slice, pages: int, event: Event | None = None) -> None:
        """That many pages of each layer are in place, or will be at `event`."""
        with self._lock:
            for layer in range(layers.start, layers.stop):
                self._missing[layer] -= pages
                if event:
                    self._events[layer] = event
                if self.layerwise and not self._missing[layer]:
                    self._changed.notify_all()

    def finish_part(self) -> None:
        """A write has published its file, or an erasure has written one drive's record."""
        self.arrived(slice(0, 1), 1)

    def fail(self, corrupt: str | None = None) -> None:
        """`corrupt` names an extent whose file proved damaged."""
        with self._lock:
            if corrupt:
                self.corrupt.add(corrupt)
            self.failed = True
            self._changed.notify_all()

    def wait_for_layer(self, layer: int, timeout_s: float) -> bool:
        """True once the layer is in place behind `event(layer)`, or the transfer has stopped."""
        with self._lock:
            return self._changed.wait_for(
                lambda: not (self._copying if self.failed else self._missing[layer]), timeout_s
            )

    def event(self, layer: int) -> Event | None:
        return self._events.get(layer)
