"""One drive's health: what its errors mean, and when it goes offline."""

import errno
import math
import threading
import time
from dataclasses import dataclass

from strata_vllm import logger
from strata_vllm.storage.erasure import Erased
from strata_vllm.storage.extent import Damaged, FileId, NewerFormat
from strata_vllm.storage.gds import GdsRefused
from strata_vllm.worker.catalog import Catalog
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.transfer import Cancelled, Transfer

# One call that takes this long means that the drive has hung.
STALL_S = 10.0
# A drive that has hung or failed is tried again after this long.
RETRY_S = 30.0
# A drive goes offline when this many different files fail with no success in between.
_FAILING_FILES = 3
# A file counts as corrupt once this many jobs in a row have failed to read it, over at least this
# long, although the drive has served other jobs meanwhile.
_UNREADABLE_AFTER_JOBS = 3
UNREADABLE_AFTER_S = 60.0
_MOST_TRACKED_FILES = 1024
# The process has run out of something. These say nothing about the file or the drive.
_PROCESS_LIMITS = errno.EMFILE, errno.ENFILE, errno.ENOMEM


@dataclass(slots=True)
class DiskCall:
    """When one thread's current disk call began, or None between calls."""

    began: float | None = None


@dataclass(slots=True)
class _ReadFailures:
    """One file's failures since it was last read successfully."""

    first_at: float
    # The drive's count of successful jobs at that time.
    successes_before: int
    jobs: int = 0
    last_job: int | None = None


class Drive:
    def __init__(self, catalog: Catalog, gds: bool, stats: WorkerStats) -> None:
        self.catalog, self.root = catalog, catalog.folder.root
        self._no_gds_until, self._gds_pause_s = (0.0 if gds else math.inf), RETRY_S
        self._stats = stats
        self._lock = threading.Lock()
        self._calls: list[DiskCall] = []
        # The transfers that use this drive, each with its extents here.
        self._transfers: dict[Transfer, list[str]] = {}
        self._successes = 0
        self._failed_since_success: set[str] = set()
        self._read_failures: dict[str, _ReadFailures] = {}
        self._offline_until: float | None = None
        self._no_writes_until = 0.0

    @property
    def online(self) -> bool:
        return self._offline_until is None

    @property
    def gds(self) -> bool:
        return time.monotonic() >= self._no_gds_until

    @property
    def writable(self) -> bool:
        return self.online and time.monotonic() >= self._no_writes_until

    @property
    def busy(self) -> bool:
        return any(call.began for call in self._calls)

    def new_call(self) -> DiskCall:
        """A thread records its disk calls in this, and `check_health` watches it."""
        self._calls.append(DiskCall())
        return self._calls[-1]

    def accept(self, transfer: Transfer, extent: str) -> bool:
        """From now until `on_transfer_end`, the transfer fails if the drive is offline."""
        with self._lock:
            if not self.online:
                transfer.fail()
                return False
            self._transfers.setdefault(transfer, []).append(extent)
            return True

    def on_transfer_end(self, transfer: Transfer) -> None:
        with self._lock:
            extents = self._transfers.pop(transfer, None)
            if extents and not transfer.failed:
                self._successes += 1
                self._failed_since_success.clear()
                for extent in extents:
                    self._read_failures.pop(extent, None)

    def check_health(self, now: float) -> None:
        """Runs on the engine's thread in every step, since a hung drive blocks its own threads."""
        hung = any(now - (call.began or now) > STALL_S for call in self._calls)
        if self._offline_until is None:
            if hung:
                self._go_offline("hung_disk", f"a call has taken over {STALL_S:g} s")
        elif now > self._offline_until and not hung:
            logger.info("Strata: trying %s again", self.root)
            with self._lock:
                self._offline_until = None
                self._failed_since_success.clear()

    def on_read_error(self, transfer: Transfer, file_id: FileId, error: Exception) -> None:
        """Fails the transfer, after queueing any event, so that both are in the same report."""
        extent, corrupt = file_id.name, False
        if isinstance(error, FileNotFoundError | NewerFormat):
            cause = getattr(error, "cause", "missing_file")
            self._stats.fault(cause, self.root, f"cannot use {extent} in {self.root}: {error}")
            self.catalog.report_missing(str(file_id))
        elif isinstance(error, Damaged):
            message = f"dropping extent {extent} in {self.root}: {error}"
            self._stats.fault(error.cause, self.root, message)
            corrupt = True
        elif isinstance(error, OSError):
            place = self.root, error.errno
            self._stats.fault("read_error", place, f"cannot read from {self.root}: {error}")
            if error.errno not in _PROCESS_LIMITS:
                corrupt = self._count_read_failure(transfer, extent, error)
        else:
            self._on_other_error(error)
        transfer.fail(extent if corrupt else None)
        if len(self._failed_since_success) >= _FAILING_FILES and self.online:
            self._go_offline("failing_disk", f"reads keep failing: {error}")

    def on_write_error(self, transfer: Transfer, error: Exception) -> None:
        code = getattr(error, "errno", 0)
        if code in _PROCESS_LIMITS:
            self._stats.fault("write_error", code, f"cannot write to {self.root}: {error}")
        elif isinstance(error, OSError | Damaged):
            self._no_writes_until = time.monotonic() + RETRY_S
            message = f"no writes to {self.root} for {RETRY_S:g} s: {error}"
            self._stats.fault("write_error", (self.root, code), message)
        elif not isinstance(error, Cancelled | Erased):
            self._on_other_error(error)
        transfer.fail()

    def on_direct_refusal(self, error: OSError) -> None:
        message = f"{self.root} refuses O_DIRECT, so the page cache is used: {error}"
        self._stats.fault("direct_io_refused", self.root, message)

    def _count_read_failure(self, transfer: Transfer, extent: str, error: OSError) -> bool:
        """True if the file now counts as corrupt."""
        now = time.monotonic()
        with self._lock:
            self._failed_since_success.add(extent)
            failures = self._read_failures.setdefault(extent, _ReadFailures(now, self._successes))
            failures.jobs += failures.last_job != transfer.job.id
            failures.last_job = transfer.job.id
            unreadable = (
                failures.jobs >= _UNREADABLE_AFTER_JOBS
                and now - failures.first_at >= UNREADABLE_AFTER_S
                and self._successes > failures.successes_before
            )
            if unreadable:
                del self._read_failures[extent]
            elif len(self._read_failures) > _MOST_TRACKED_FILES:
                del self._read_failures[next(iter(self._read_failures))]
        if unreadable:
            message = f"dropping extent {extent} in {self.root}, which keeps failing: {error}"
            self._stats.fault("unreadable_file", self.root, message)
        return unreadable

    def _on_other_error(self, error: Exception) -> None:
        """An error of GPUDirect Storage or of the GPU, not of the file or the drive."""
        if isinstance(error, GdsRefused):
            message = f"{self.root} goes without GDS for {self._gds_pause_s:g} s: {error}"
            self._stats.fault("gds_refused", self.root, message)
            # The cause may be brief. If it is not, each retry costs a recompute, so back off.
            if self.gds:
                self._no_gds_until = time.monotonic() + self._gds_pause_s
                self._gds_pause_s *= 2
        else:
            logger.error("Strata: a disk transfer failed", exc_info=error)
            self._stats.fault("device", self.root, f"a disk transfer failed: {error}")

    def _go_offline(self, cause: str, detail: str) -> None:
        with self._lock:
            if not self.online:
                return
            self._offline_until = time.monotonic() + RETRY_S
            message = f"{self.root} is out of use for {RETRY_S:g} s: {detail}"
            self._stats.fault(cause, self.root, message)
            for transfer in self._transfers:
                transfer.fail()
