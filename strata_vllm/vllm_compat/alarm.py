"""Wakes an idle engine after an erasure, since the workers' news of it travels only with steps."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from strata_vllm.storage.erasure import Erasure
from strata_vllm.storage.folder import recorded_erasures
from strata_vllm.vllm_compat.reach import EngineState

POLL_S = 0.25
# Long enough for every rank to have found the record too.
_RINGS_S = 2.0


class ErasureAlarm:
    """Steps at a steady beat would not do: vLLM's processes spin for a second after each."""

    def __init__(self, paths: Iterable[str], engine: EngineState, sees_all: bool) -> None:
        """`sees_all` unless some ranks may have folders of their own on other machines."""
        self._engine, self._sees_all = engine, sees_all
        self._until = self._polled_at = -math.inf
        self._records: dict[str, list[Erasure]] = {path: [] for path in paths}
        if self._records and engine.has_loop:
            threading.Thread(target=self._watch, name="strata-alarm", daemon=True).start()

    @property
    def ringing(self) -> bool:
        return time.monotonic() < self._until and not self._engine.paused

    @property
    def quiet(self) -> bool:
        """Whether there has surely been no erasure for an idle engine to miss."""
        now = time.monotonic()
        return self._sees_all and self._until < now < self._polled_at + 4 * POLL_S

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_S)
            if self._engine.paused:
                self._polled_at = -math.inf
                continue
            if self._has_news():
                self._until = time.monotonic() + _RINGS_S
            self._polled_at = time.monotonic()
            if self.ringing:
                self._engine.wake()

    def _has_news(self) -> bool:
        before = dict(self._records)
        for path in before:
            with contextlib.suppress(OSError):  # the workers report a folder that fails
                self._records[path] = recorded_erasures(Path(path))
        return self._records != before
