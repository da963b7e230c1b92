"""Maintains one folder, and turns the changes to this rank's files into file events."""

import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from strata_vllm.protocol import ErasureSeen, FileAdded, FileDeleted, FileEvent, Write
from strata_vllm.storage.erasure import MAX_RECORDS, Erasure
from strata_vllm.storage.extent import Damaged, FileId, Header, NewerFormat, read_header
from strata_vllm.storage.folder import Folder, open_extent
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.transfer import Transfer

_SCAN_S = 0.25
# A full scan finds files that were added or removed by hand, and those of crashed writers.
_FULL_SCAN_S = 60.0


class Catalog:
    """All its disk calls run on its own thread, so a hung drive does not block the engine.

    Every collection here has at most one entry for each file that the folder has or that the
    scheduler knows of, so none grows while the engine is idle or the drive is hung.
    """

    def __init__(
        self, root: Path, drive: int, namespace: str, shard: int | None, stats: WorkerStats
    ) -> None:
        """`shard` is None if an identical rank reports the files. This one then reports none."""
        self.folder = Folder(root, self._on_file_change, self._on_erasure)
        # Set once every listed file's header has been read, or has failed to be.
        self.scanned = threading.Event()
        self._drive, self._namespace, self._shard, self._stats = drive, namespace, shard, stats
        self._source = f"{shard} {root}"
        # Events for the next report, oldest first, by file name or by erasure number.
        self._events: dict[str | int, FileEvent] = {}
        # The files whose last reported event was a `FileAdded`.
        self._reported: set[str] = set()
        # Files whose header is still to be read, and those where that has failed.
        self._unread: set[str] = set()
        self._unreadable: set[str] = set()
        self._retry_at, self._retry_delay_s = 0.0, _SCAN_S
        self._deletes: dict[str, float] = {}
        self._touches: dict[str, float] = {}
        # The latest erasures by other processes.
        self._erasures: list[ErasureSeen] = []
        # This server's own erasure, and the jobs that wait for its record to be written.
        self._own_token = b""
        self._erase_jobs: list[Transfer] = []
        self._closed = self._rescan = False
        self._wake = threading.Event()
        # Never held during a disk call, unlike the folder's mutex.
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run, name="strata-catalog", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def take_events(self) -> list[FileEvent]:
        with self._lock:
            events, self._events = self._events, {}
            for name, event in events.items():
                if isinstance(name, str):
                    added = isinstance(event, FileAdded)
                    (self._reported.add if added else self._reported.discard)(name)
        return list(events.values())

    def delete(self, name: str, used_at: float) -> None:
        """Deletes the file soon, unless another process has used it after `used_at`."""
        with self._lock:
            if name in self.folder:
                self._deletes[name] = max(used_at, self._deletes.get(name, used_at))

    def touch(self, name: str, used_at: float) -> None:
        with self._lock:
            if name in self.folder:
                self._touches[name] = max(used_at, self._touches.get(name, used_at))

    def erase(self, token: bytes, transfer: Transfer) -> None:
        """Keeps trying to write the record, even after the transfer has timed out."""
        with self._lock:
            self._own_token = token
            self._erase_jobs = [*(job for job in self._erase_jobs if not job.failed), transfer]
        self._wake.set()

    def is_erased(self, job: Write) -> bool:
        """Whether an erasure that the job's scheduler had not yet obeyed covers its extent."""
        obeyed = job.erasures_obeyed.get(self._source, 0)
        with self._lock:
            return any(e.number > obeyed and job.used_at < e.before for e in self._erasures)

    def rescan(self) -> None:
        """Lists the folder again, and reports every file again."""
        with self._lock:
            self._rescan = True
            self.scanned.clear()
        self._wake.set()

    def report_added(self, header: Header, used_at: float) -> None:
        file_id = header.file_id
        name = str(file_id)
        with self._lock:
            erased = self._erase_jobs or self.folder.is_being_erased(name, used_at)
            if name in self.folder and not erased:
                self._events.pop(name, None)
                self._events[name] = FileAdded(
                    file_id.name,
                    header.shard,
                    self._drive,
                    header.group,
                    header.start,
                    header.key_bytes,
                    header.keys,
                    used_at,
                )

    def report_missing(self, name: str) -> None:
        """Reports at once that a read did not find the file, and checks on it in the next scan."""
        self._report_deleted(name)
        self._queue_header(name)

    def run_deletes(self) -> None:
        """A writer calls this too, so that it does not evict files for room that these free."""
        with self.folder.mutex:
            with self._lock:
                deletes, self._deletes = self._deletes, {}
            if not deletes:
                return
            self._attempt(lambda: self.folder.remove(deletes))
        # The scheduler has forgotten these, so report those that stay, unless they are corrupt.
        for name, used_at in deletes.items():
            if used_at < math.inf:
                self._queue_header(name)

    def _own_file(self, name: str) -> FileId | None:
        file_id = FileId.parse(name)
        is_own = file_id and (file_id.namespace, file_id.shard) == (self._namespace, self._shard)
        return file_id if is_own else None

    def _queue_header(self, name: str) -> None:
        with self._lock:
            if name in self.folder and self._own_file(name):
                self._unread.add(name)

    def _report_deleted(self, name: str) -> None:
        """An unreported `FileAdded` and this cancel out."""
        with self._lock:
            if isinstance(self._events.get(name), FileDeleted):
                return  # it must stay ahead of the erasure that caused it
            self._events.pop(name, None)
            if name in self._reported and (file_id := self._own_file(name)):
                self._events[name] = FileDeleted(file_id.name, file_id.shard, self._drive)

    def _on_file_change(self, name: str, exists: bool) -> None:
        if exists:
            self._queue_header(name)
            return
        self._report_deleted(name)
        with self._lock:
            self._unread.discard(name)
            self._unreadable.discard(name)
            self._deletes.pop(name, None)
            self._touches.pop(name, None)

    def _on_erasure(self, erasure: Erasure) -> None:
        if self._shard is None or not erasure.covers(self._namespace):
            return
        # Reported before they are removed, which can take minutes.
        for name in self.folder.covered(erasure):
            self._report_deleted(name)
        if erasure.token and erasure.token == self._own_token:
            return
        with self._lock:
            self._erasures.append(ErasureSeen(self._source, erasure.number, erasure.before))
            self._events[erasure.number] = self._erasures[-1]
            if len(self._erasures) > MAX_RECORDS:  # merge the two oldest
                oldest = self._erasures.pop(0)
                self._erasures[0].before = max(self._erasures[0].before, oldest.before)
                self._events.pop(oldest.number, None)

    def _run(self) -> None:
        full_scan_at = 0.0
        while not self._closed:
            self._wake.clear()
            with self._lock:
                rescan, self._rescan = self._rescan, False
            if full := rescan or time.monotonic() > full_scan_at:
                full_scan_at = time.monotonic() + _FULL_SCAN_S
                self.folder.invalidate()
            # One failure does not skip the rest, since a read-only folder can still be served.
            self._attempt(self.folder.refresh)
            self._attempt(self._run_erasures)
            self._run_touches()
            self.run_deletes()
            if full:
                self._attempt(self.folder.tidy)
            for name in self.folder.names() if rescan else ():
                self._queue_header(name)
            if self._read_headers():
                with self._lock:
                    if not self._rescan:
                        self.scanned.set()
                self._wake.wait(_SCAN_S)

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except OSError as error:
            root = self.folder.root
            self._stats.fault("folder", root, f"cannot maintain {root}: {error}")

    def _run_touches(self) -> None:
        with self._lock:
            touches, self._touches = self._touches, {}
        for name, used_at in touches.items():
            self.folder.touch(name, used_at)

    def _run_erasures(self) -> None:
        self._record_own_erasure()
        self.folder.finish_erasures(lambda files: self._record_own_erasure())

    def _record_own_erasure(self) -> None:
        with self._lock:
            token, jobs = self._own_token, self._erase_jobs
        if not jobs:
            return
        self.folder.start_erasure(token, self._namespace)
        with self._lock:
            self._erase_jobs = [job for job in self._erase_jobs if job not in jobs]
        for job in jobs:
            job.finish_part()

    def _read_headers(self) -> bool:
        """True if none is left. It stops after one scan interval, so that erasures do not wait."""
        now = time.monotonic()
        with self._lock:
            if not (self._unreadable or self._unread):
                self._retry_delay_s = _SCAN_S
            elif self._unreadable and now >= self._retry_at:
                self._unread |= self._unreadable
                self._unreadable.clear()
                self._retry_delay_s = min(2 * self._retry_delay_s, _FULL_SCAN_S)
                self._retry_at = now + self._retry_delay_s
        while time.monotonic() <= now + _SCAN_S and not self._closed:
            with self._lock:
                if not self._unread:
                    return True
                name = self._unread.pop()
            self._read_header(name)
        return False

    def _read_header(self, name: str) -> None:
        root, path, file_id = self.folder.root, self.folder.path(name), FileId.parse(name)
        assert file_id
        try:
            with open(open_extent(path), "rb", 0) as file:
                header, _ = read_header(file.fileno(), file_id)
                self.report_added(header, os.fstat(file.fileno()).st_mtime)
        except FileNotFoundError:
            self.folder.on_missing(name)
        except NewerFormat as error:
            self._stats.fault(error.cause, root, f"leaving {path} alone: {error}")
            self._report_deleted(name)
        except Damaged as error:
            self._stats.fault(error.cause, root, f"dropping {path}: {error}")
            self._report_deleted(name)
            self.delete(name, math.inf)
        except OSError as error:
            self._stats.fault("read_error", root, f"cannot read {path}: {error}")
            with self._lock:
                if name in self.folder:
                    self._unreadable.add(name)
