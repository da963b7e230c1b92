"""The worker's counters, which any thread adds to and each report empties."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from strata_vllm import logger
from strata_vllm.protocol import Counts, Direction, TransferTime, new_counts


class WorkerStats:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = new_counts()
        self._logged: set[tuple[str, str]] = set()
        self._active: Counter[Direction] = Counter()
        self._since: dict[Direction, float] = {}
        self._moved: dict[Direction, tuple[int, float]] = {}

    def add(self, name: str, label: str, value: float) -> None:
        with self._lock:
            self._counts[name, label] += value

    def fault(self, cause: str, place: object, message: str) -> None:
        """Counts an error. Only the first of its cause in its place is logged."""
        with self._lock:
            self._counts["errors", cause] += 1
            first = (cause, str(place)) not in self._logged
            self._logged.add((cause, str(place)))
        if first:
            logger.warning("Strata: %s (%s; repeats are only counted)", message, cause)

    def start(self, direction: Direction) -> None:
        """A direction's clock runs while any `start` has not had its `stop`."""
        with self._lock:
            if not self._active[direction]:
                self._since[direction] = time.perf_counter()
            self._active[direction] += 1

    def moved(self, direction: Direction, size: int, stops: int = 0) -> None:
        with self._lock:
            now = time.perf_counter()
            total, seconds = self._moved.get(direction, (0, 0.0))
            self._moved[direction] = total + size, seconds + now - self._since[direction]
            self._since[direction] = now
            self._active[direction] -= stops

    def stop(self, direction: Direction, size: int = 0) -> None:
        self.moved(direction, size, stops=1)

    @contextlib.contextmanager
    def moving(self, direction: Direction, size: int) -> Iterator[None]:
        self.start(direction)
        try:
            yield
            self.moved(direction, size)
        finally:
            self.stop(direction)

    def take(self) -> tuple[Counts, list[TransferTime]]:
        with self._lock:
            counts, self._counts = self._counts, new_counts()
            moved, self._moved = self._moved, {}
        return counts, [TransferTime(direction, *total) for direction, total in moved.items()]
