"""The modelled drive, link and GPU, which all of a server's processes share through one file.

Bytes are moved at once, by the CPU. What is modelled is the moment at which they count as moved.
"""

import ctypes
import functools
import os
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

BIN_S = 0.5
_BINS = 1 << 15
_LEDGER_VARIABLE = "SCALE_MODEL_LEDGER"


class Work(IntEnum):
    """Amounts of the first four are bytes. Those of the last two are an H100's seconds."""

    DISK_READ = 0
    DISK_WRITE = 1
    TO_GPU = 2
    FROM_GPU = 3
    PREFILL = 4
    DECODE = 5


_LAYOUT = np.dtype(
    [
        ("rate", np.float64, len(Work)),
        ("free_at_ns", np.int64, len(Work)),
        ("busy_ns", np.int64, (len(Work), _BINS)),
    ]
)


class Ledger:
    """Each kind of work's rate, when its queue will be empty, and how busy it has been."""

    def __init__(self, path: Path) -> None:
        self._path, self._library = path, path.with_suffix(".so")
        self._shared = np.memmap(path, _LAYOUT, "r+")
        self._address = self._shared.ctypes.data
        self._native = native = ctypes.CDLL(str(self._library))
        native.reserve.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_double, ctypes.c_int64
        native.reserve.restype = ctypes.c_int64
        native.copy_batch.argtypes = *[ctypes.c_void_p] * 3, ctypes.c_int64

    @classmethod
    def create(cls, folder: Path, rates: Mapping[Work, float]) -> Self:
        path, source = folder / "ledger", Path(__file__).with_suffix(".c")
        command = ["cc", "-O2", "-Wall", "-shared", "-fPIC", source, "-ldl"]
        subprocess.run([*command, "-o", path.with_suffix(".so")], check=True)
        path.write_bytes(bytes(_LAYOUT.itemsize))
        ledger = cls(path)
        ledger.set_rates(rates)
        return ledger

    def environment(self) -> dict[str, str]:
        """Under which a process's direct I/O is paced, and `own_ledger` returns this one."""
        return {"LD_PRELOAD": str(self._library), _LEDGER_VARIABLE: str(self._path)}

    def set_rates(self, rates: Mapping[Work, float]) -> None:
        self._shared["rate"][0] = [rates[work] for work in Work]

    def reserve(self, work: Work, amount: float, earliest: float) -> float:
        """Queues the work, and returns when it will end on the monotonic clock."""
        return self._native.reserve(self._address, work, float(amount), int(earliest * 1e9)) / 1e9

    def copy(self, sources: NDArray, targets: NDArray, sizes: NDArray) -> None:
        """Moves the bytes now, without the GIL."""
        columns = [np.ascontiguousarray(column, np.int64) for column in (sources, targets, sizes)]
        self._native.copy_batch(*(column.ctypes.data for column in columns), len(sizes))

    def clear_timeline(self) -> None:
        self._shared["busy_ns"] = 0

    def timeline(self, start: float, stop: float) -> dict[Work, NDArray[np.float64]]:
        """The share of each `BIN_S` between two moments that went to each kind of work."""
        bins = np.arange(int(start / BIN_S), int(stop / BIN_S) + 1) % _BINS
        return {work: self._shared["busy_ns"][0, work, bins] / 1e9 / BIN_S for work in Work}


@functools.cache
def own_ledger() -> Ledger:
    return Ledger(Path(os.environ[_LEDGER_VARIABLE]))


@dataclass
class Event:
    """As CUDA's, except that its moment is known as soon as it is recorded."""

    at: float

    def query(self) -> bool:
        return time.monotonic() >= self.at

    def synchronize(self) -> None:
        while (left_s := self.at - time.monotonic()) > 0:
            time.sleep(left_s)

    def elapsed_time(self, end: Event) -> float:
        return (end.at - self.at) * 1e3


class Stream:
    """Takes work without blocking, and ends it in order."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self._free_at = ledger, 0.0

    def enqueue(self, work: Work, amount: float) -> None:
        self._free_at = self.ledger.reserve(work, amount, self.record().at)

    def record(self) -> Event:
        return Event(max(self._free_at, time.monotonic()))

    def wait(self, event: Event) -> None:
        self._free_at = max(self._free_at, event.at)
