"""One drive's health: what its errors mean, and when it is out of use."""

import errno
import math
import threading
import time
from dataclasses import dataclass

from strata_vllm import logger
from strata_vllm.storage.erasure import Erased
from strata_vllm.storage.extent import Damaged
from strata_vllm.storage.gds import GdsRefused
from strata_vllm.worker.catalog import Catalog
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.transfer import Cancelled, Transfer

# One call that takes this long means that the drive has hung.
STALL_S = 10.0
# A drive that has hung or failed is tried again after this long.
RETRY_S = 30.0
_READ_ERRORS_IN_A_ROW = 3
# These say nothing against the file or the drive.
_PROCESS_LIMITS = errno.EMFILE, errno.ENFILE, errno.ENOMEM


@dataclass(slots=True)
class DiskCall:
    """When one thread's disk call began, while it lasts."""

    began: float | None = None


class Drive:
    def __init__(self, catalog: Catalog, gds: bool, stats: WorkerStats) -> None:
        self.catalog, self.root = catalog, catalog.folder.root
        self._no_gds_until, self._gds_pause_s = (0.0 if gds else math.inf), RETRY_S
        self._stats = stats
        self._lock = threading.Lock()
        self._calls: list[DiskCall] = []
        self._open: set[Transfer] = set()
        self.read_errors = 0
        self._out_until: float | None = None
        self._no_writes_until = 0.0

    @property
    def gds(self) -> bool:
        return time.monotonic() >= self._no_gds_until

    @property
    def writable(self) -> bool:
        return self._out_until is None and time.monotonic() >= self._no_writes_until

    @property
    def busy(self) -> bool:
        return any(call.began for call in self._calls)

    def new_call(self) -> DiskCall:
        """For a thread to note its calls in, which `check_health` then watches."""
        self._calls.append(DiskCall())
        return self._calls[-1]

    def accept(self, transfer: Transfer) -> bool:
        """Until `forget`, the transfer fails if the drive is out of use."""
        with self._lock:
            if self._out_until is not None:
                transfer.fail()
                return False
            self._open.add(transfer)
            return True

    def forget(self, transfer: Transfer) -> None:
        with self._lock:
            self._open.discard(transfer)

    def check_health(self, now: float) -> None:
        """Called from outside, since the threads of a hung drive can do nothing."""
        if not self._open and self._out_until is None:
            return
        hung = any(now - (call.began or now) > STALL_S for call in self._calls)
        if self._out_until is None and hung:
            self._take_out("hung_disk", f"a call has taken over {STALL_S:g} s")
        elif self._out_until is not None and now > self._out_until and not hung:
            logger.info("Strata: trying %s again", self.root)
            self._out_until, self.read_errors = None, 0
            self.catalog.retell()

    def fail_read(self, transfer: Transfer, extent: str, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in _PROCESS_LIMITS:
            self._stats.fault("read_error", error.errno, f"cannot read from {self.root}: {error}")
            transfer.fail()
            return
        if isinstance(error, Damaged):
            message = f"dropping extent {extent} in {self.root}: {error}"
            self._stats.fault(error.cause, self.root, message)
        elif isinstance(error, OSError):
            self._stats.fault("read_error", self.root, f"cannot read from {self.root}: {error}")
            self.read_errors += 1
            if self.read_errors == _READ_ERRORS_IN_A_ROW:
                self._take_out("failing_disk", f"reads keep failing: {error}")
        else:
            self._count_other(error)
        transfer.fail(extent if isinstance(error, Damaged | OSError) else None)

    def fail_write(self, transfer: Transfer, error: Exception) -> None:
        if isinstance(error, OSError | Damaged):
            self._no_writes_until = time.monotonic() + RETRY_S
            message = f"no writes to {self.root} for {RETRY_S:g} s: {error}"
            self._stats.fault("write_error", (self.root, getattr(error, "errno", 0)), message)
        elif not isinstance(error, Cancelled | Erased):
            self._count_other(error)
        transfer.fail()

    def on_direct_refusal(self, error: OSError) -> None:
        message = f"{self.root} refuses O_DIRECT, so the page cache is used: {error}"
        self._stats.fault("direct_io_refused", self.root, message)

    def _count_other(self, error: Exception) -> None:
        """An error that says nothing against the file or the drive."""
        if isinstance(error, GdsRefused):
            message = f"{self.root} goes without GDS for {self._gds_pause_s:g} s: {error}"
            self._stats.fault("gds_refused", self.root, message)
            # One bad file or a full drive passes. If GDS stays broken, each try costs a recompute.
            if self.gds:
                self._no_gds_until = time.monotonic() + self._gds_pause_s
                self._gds_pause_s *= 2
        else:
            logger.error("Strata: a disk transfer failed", exc_info=error)
            self._stats.fault("device", self.root, f"a disk transfer failed: {error}")

    def _take_out(self, cause: str, detail: str) -> None:
        self._stats.fault(
            cause, self.root, f"{self.root} is out of use for {RETRY_S:g} s: {detail}"
        )
        with self._lock:
            self._out_until = time.monotonic() + RETRY_S
            self.catalog.hide()
            for transfer in self._open:
                transfer.fail()
