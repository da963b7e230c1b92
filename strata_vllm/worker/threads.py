"""Starts the threads that move pages."""

import contextlib
import os
import threading
from collections.abc import Callable

from strata_vllm.device import Device


def start_thread(name: str, device: Device, work: Callable[[], None], batch: bool = True) -> None:
    """`work` runs with the device current. A `batch` thread preempts no other when it wakes."""

    def run() -> None:
        if batch:
            _run_as_batch()
        with device.current():
            work()

    threading.Thread(target=run, name=f"strata-{name}", daemon=True).start()


def _run_as_batch() -> None:
    """Many reads end at once, and their threads would otherwise preempt the model's thread."""
    with contextlib.suppress(OSError):  # some sandboxes refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
