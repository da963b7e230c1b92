"""The worker's counters, which any thread adds to and each report empties."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from strata_vllm import logger
from strata_vllm.protocol import Counts, new_counts


class WorkerStats:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = new_counts()
        self._logged: set[tuple[str, str]] = set()
        self._active: Counter[str] = Counter()
        self._since: dict[str, float] = {}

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

    def start(self, route: str) -> None:
        """A route's seconds are those in which anything is between a `start` and its `stop`."""
        with self._lock:
            if not self._active[route]:
                self._since[route] = time.perf_counter()
            self._active[route] += 1

    def moved(self, route: str, size: int, stops: int = 0) -> None:
        with self._lock:
            now = time.perf_counter()
            self._counts["bytes", route] += size
            self._counts["seconds", route] += now - self._since[route]
            self._since[route] = now
            self._active[route] -= stops

    def stop(self, route: str, size: int = 0) -> None:
        self.moved(route, size, stops=1)

    @contextlib.contextmanager
    def moving(self, route: str, size: int) -> Iterator[None]:
        self.start(route)
        try:
            yield
            self.moved(route, size)
        finally:
            self.stop(route)

    def take(self) -> Counts:
        with self._lock:
            counts, self._counts = self._counts, new_counts()
        return counts
