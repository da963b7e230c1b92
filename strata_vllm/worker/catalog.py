"""Keeps the scheduler told of this rank's files in one folder, whoever adds or removes them."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from strata_vllm.protocol import ErasureSeen, FileAdded, FileEvent, FileRemoved, Write
from strata_vllm.storage.erasure import MAX_RECORDS, Erasure
from strata_vllm.storage.extent import Damaged, FileId, Header, NewerFormat, read_header
from strata_vllm.storage.folder import Folder, open_extent
from strata_vllm.worker.stats import WorkerStats

_SCAN_S = 0.25
# Files that were added or removed by hand, and the leavings of dead writers, are found this often.
_FULL_SCAN_S = 60.0


class Catalog:
    """Its thread does all the folder's chores, so a hung disk holds up nobody else."""

    def __init__(self, root: Path, namespace: str, shard: int | None, stats: WorkerStats) -> None:
        """With no `shard`, an identical rank reports the files, and this one reports none."""
        self.folder = Folder(root, self._on_change, self._on_erasure)
        self.news: deque[FileEvent] = deque()
        self.caught_up = threading.Event()
        self._namespace, self._shard, self._stats = namespace, shard, stats
        self._suffix = str(FileId("", namespace, shard)) if shard is not None else None
        self._unread: dict[str, None] = {}
        self._announced: set[str] = set()
        self._deletes: deque[str] = deque()
        self._touches: dict[str, float] = {}
        self._source = f"{shard} {root}"
        # Others' latest erasures, and this server's own: its token, and who waits for its record.
        self._erasures: deque[ErasureSeen] = deque(maxlen=MAX_RECORDS)
        self._own_token = b""
        self._unrecorded: list[Callable[[], None]] = []
        self._hidden = self._closed = self._retell = False
        self._wake = threading.Event()
        # Not the folder's mutex, which a thread can hold while it waits for the disk.
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._keep, name="strata-catalog", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def delete(self, names: list[str]) -> None:
        self._deletes.extend(names)

    def touch(self, name: str, used_at: float) -> None:
        if name in self.folder:
            with self._lock:
                self._touches[name] = used_at

    def erase(self, token: bytes, on_record: Callable[[], None]) -> None:
        with self._lock:
            self._own_token = token
            self._unrecorded.append(on_record)
        self._wake.set()

    def is_erased(self, job: Write) -> bool:
        """Whether the job is from before an erasure that takes its extent."""
        obeyed = job.erasures_obeyed.get(self._source, 0)
        return any(e.number > obeyed and job.used_at < e.before for e in self._erasures)

    def hide(self) -> None:
        """Tells the scheduler that every file is gone, until `retell`."""
        with self._lock:
            self._hidden = True
            self.news.extend(FileRemoved(name[:32], self._shard or 0) for name in self._announced)
            self._announced.clear()

    def retell(self) -> None:
        """Announces every file anew."""
        with self._lock:
            self._hidden, self._retell = False, True
            self.caught_up.clear()
        self._wake.set()

    def announce(self, header: Header, used_at: float) -> None:
        file_id = header.file_id
        name = str(file_id)
        with self._lock:
            erased = self._unrecorded or self.folder.is_being_erased(name, used_at)
            if name in self.folder and not (self._hidden or erased):
                self._announced.add(name)
                self.news.append(
                    FileAdded(
                        file_id.name,
                        header.shard,
                        header.group,
                        header.start,
                        header.key_bytes,
                        header.keys,
                        used_at,
                    )
                )

    def run_deletes(self) -> None:
        """Also for a writer, before it reserves the room that they make."""
        with self.folder.mutex:
            if names := [self._deletes.popleft() for _ in range(len(self._deletes))]:
                self.folder.remove(names)

    def _on_change(self, name: str, found: bool) -> None:
        if not (self._suffix and name.endswith(self._suffix)):
            return
        with self._lock:
            if found:
                self._unread[name] = None
            elif name in self._announced:
                self._announced.remove(name)
                self.news.append(FileRemoved(name[:32], self._shard or 0))

    def _on_erasure(self, erasure: Erasure) -> None:
        if self._shard is None or not erasure.covers(self._namespace):
            return
        # At once, since removing them all can take minutes.
        for name in self.folder.covered(erasure):
            self._on_change(name, False)
        if erasure.token != self._own_token or not erasure.token:
            self._erasures.append(ErasureSeen(self._source, erasure.number, erasure.before))
            self.news.append(self._erasures[-1])

    def _keep(self) -> None:
        full_scan_at = 0.0
        while not self._closed:
            self._wake.clear()
            with self._lock:
                retell, self._retell = self._retell, False
            full = retell or time.monotonic() > full_scan_at
            if full:
                full_scan_at = time.monotonic() + _FULL_SCAN_S
            # A read-only folder fails the first, and can still be served.
            for chore in (self._change_files, self._read_headers):
                try:
                    chore(full, retell)
                except OSError as error:
                    root = self.folder.root
                    self._stats.fault("folder", root, f"cannot maintain {root}: {error}")
            with self._lock:
                if not self._retell:
                    self.caught_up.set()
            self._wake.wait(_SCAN_S)

    def _change_files(self, full: bool, retell: bool) -> None:
        with self._lock:
            touches, self._touches = self._touches, {}
        self.folder.refresh(everything=full)
        self._record_own_erasure()
        self.folder.finish_erasures(lambda files: self._record_own_erasure())
        self.run_deletes()
        for name, used_at in touches.items():
            self.folder.touch(name, used_at)
        if full:
            self.folder.tidy()

    def _record_own_erasure(self) -> None:
        with self._lock:
            token, waiting = self._own_token, len(self._unrecorded)
        if waiting:
            self.folder.start_erasure(token, self._namespace)
        for _ in range(waiting):
            self._unrecorded.pop(0)()

    def _read_headers(self, full: bool, retell: bool) -> None:
        for name in self.folder.names() if retell else ():
            self._on_change(name, True)
        with self._lock:
            unread, self._unread = self._unread, {}
        refreshed_at = time.monotonic()
        for name in unread:
            if time.monotonic() > refreshed_at + _SCAN_S:  # or an erasure would wait for them all
                self.folder.refresh()
                refreshed_at = time.monotonic()
            path, file_id = self.folder.path(name), FileId.parse(name)
            assert file_id
            try:
                with open(open_extent(path), "rb", 0) as file:
                    header, _ = read_header(file.fileno(), file_id)
                    self.announce(header, os.fstat(file.fileno()).st_mtime)
            except FileNotFoundError:
                pass
            except NewerFormat as error:
                self._stats.fault(error.cause, self.folder.root, f"leaving {path} alone: {error}")
            except Damaged as error:
                self._stats.fault(error.cause, self.folder.root, f"dropping {path}: {error}")
                self._deletes.append(name)
            except OSError as error:
                self._stats.fault("read_error", self.folder.root, f"cannot read {path}: {error}")
