"""Wakes an idle engine after an erasure, since the workers can report it only in a step."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from strata_vllm.storage.erasure import Erasure
from strata_vllm.storage.folder import recorded_erasures
from strata_vllm.vllm_compat.engine import EngineState

POLL_S = 0.25
# How long the engine keeps stepping: long enough for every rank to find the record too.
_STEP_FOR_S = 2.0


class ErasureWatcher:
    """Polls the erasure records. Periodic steps would cost more: vLLM spins for 1 s after each."""

    def __init__(self, paths: Iterable[str], engine: EngineState, sees_all: bool) -> None:
        """`sees_all` is False if ranks on other machines may have folders of their own."""
        self._engine, self._sees_all = engine, sees_all
        self._until = self._polled_at = -math.inf
        self._records: dict[str, list[Erasure]] = {path: [] for path in paths}
        if self._records and engine.has_loop:
            threading.Thread(target=self._watch, name="strata-erasures", daemon=True).start()

    @property
    def should_step(self) -> bool:
        """Whether the engine should step now, because of a recent erasure."""
        return time.monotonic() < self._until and not self._engine.paused

    @property
    def is_up_to_date(self) -> bool:
        """Whether it is certain that an idle engine has missed no erasure."""
        now = time.monotonic()
        return self._sees_all and self._until < now < self._polled_at + 4 * POLL_S

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_S)
            if self._engine.paused:
                self._polled_at = -math.inf
                continue
            if self._records_changed():
                self._until = time.monotonic() + _STEP_FOR_S
            self._polled_at = time.monotonic()
            if self.should_step:
                self._engine.wake()

    def _records_changed(self) -> bool:
        before = dict(self._records)
        for path in before:
            with contextlib.suppress(OSError):  # the workers report a folder that fails
                self._records[path] = recorded_erasures(Path(path))
        return self._records != before
