"""A cache folder under one budget, shared by any number of ranks, models and servers.

The files are the only catalogue. Changes are made under `flock` on one small file, which also
holds a random token for each subfolder: whoever changes a subfolder changes its token, so that
the others list only what has changed. The records of erasures follow the tokens.
"""

import contextlib
import errno
import fcntl
import heapq
import itertools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from strata_vllm.device.pages import SECTOR
from strata_vllm.protocol import MTIME_ROUNDING_S
from strata_vllm.storage import erasure
from strata_vllm.storage.erasure import Erased, Erasure
from strata_vllm.storage.extent import Damaged, FileId, NewerFormat, read_header

_BUCKETS = 64
_TOKEN_BYTES = 8
_RECORDS_AT = _BUCKETS * _TOKEN_BYTES
_LOCK_NAME = "strata.lock"
# A server's writes wait for the folder's lock, so an erasure takes it for a few files at a time.
_ERASE_BATCH = 16
_LOCK_TIMEOUT_S = 5.0
_LOCK_POLL_S = 0.002
_TEMPORARY = re.compile(r"(.+)\.[0-9a-f]{16}\.tmp")
MANIFEST_NAME = "{}.manifest"
_MANIFEST = re.compile(r"[0-9a-f]{32}\.manifest(\.[0-9a-f]{16}\.tmp)?")
# What the subfolders and the lock take, and a file's entry in its subfolder.
FOLDER_OVERHEAD_BYTES = (_BUCKETS + 2) * SECTOR
_ENTRY_BYTES = 256
# An eviction goes on to the next oldest file when one cannot be removed, this many times.
_MOST_SKIPPED = 3


def open_extent(path: Path, flags: int = os.O_RDONLY) -> int:
    """Never follows a link, and never waits on a pipe that has taken a file's name."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if flags & os.O_CREAT:
        _undo_umask(fd, 0o600)
    return fd


def manifest_files(root: Path) -> list[tuple[float, int, Path]]:
    """The time, size and path of each manifest, including those being written."""
    files = []
    for entry in _regular_files(root).values():
        if _MANIFEST.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                files.append((status.st_mtime, status.st_size, Path(entry.path)))
    return files


def recorded_erasures(root: Path) -> list[Erasure]:
    """The erasures on record. It reads one file, and does not list the folder."""
    return erasure.decode((root / _LOCK_NAME).read_bytes()[_RECORDS_AT:])


def stored_namespaces(roots: Iterable[Path], until: Iterable[str] = ()) -> set[str]:
    """The namespaces that have files. It stops early once one of `until` is found."""
    found: set[str] = set()
    for root, bucket in itertools.product(roots, range(_BUCKETS)):
        with contextlib.suppress(OSError):  # the catalog reports a folder that fails
            names = _regular_files(root / f"{bucket:02x}")
            found |= {file_id.namespace for file_id in map(FileId.parse, names) if file_id}
        if not found.isdisjoint(until):
            break
    return found


class Folder:
    """Safe to use from several threads. Only files with Strata's own names are ever touched."""

    def __init__(
        self,
        root: Path,
        on_change: Callable[[str, bool], None] = lambda name, found: None,
        on_erasure: Callable[[Erasure], None] = lambda erasure: None,
    ) -> None:
        """`on_change` is called for each file that is found (True) or gone (False), in order.

        `on_erasure` is called for each erasure that is recorded after the first refresh.
        """
        self.root = root
        self.limit = 1 << 62
        self.used = FOLDER_OVERHEAD_BYTES
        self.mutex = threading.RLock()
        self._on_change, self._on_erasure = on_change, on_erasure
        self._erasures: list[Erasure] = []
        self._last_erasure: int | None = None
        self._sizes: list[dict[str, int]] = [{} for _ in range(_BUCKETS)]
        self._tokens: list[bytes | None] = [None] * _BUCKETS
        self._temporaries: set[str] = set()
        # A heap by last known use. It may hold stale entries, which eviction skips or updates.
        self._oldest: list[tuple[float, str]] = []
        self._manifest_bytes = 0

    def path(self, name: str) -> Path:
        return self.root / f"{_bucket(name):02x}/{name}"

    def __contains__(self, name: str) -> bool:
        return name in self._sizes[_bucket(name)]

    def names(self) -> list[str]:
        """The published files, as of the last refresh."""
        with self.mutex:
            return [name for sizes in self._sizes for name in sizes.keys() - self._temporaries]

    def refresh(self) -> None:
        """Catches up with other processes.

        A subfolder that cannot be listed keeps its known files and is tried again next time. Its
        error is raised after the rest is done.
        """
        errors = []
        with self.mutex:
            try:
                tokens = (self.root / _LOCK_NAME).read_bytes()
            except FileNotFoundError:
                tokens = b""
            tokens = tokens.ljust(_RECORDS_AT, b"\0")
            for bucket in range(_BUCKETS):
                token = tokens[bucket * _TOKEN_BYTES :][:_TOKEN_BYTES]
                if token != self._tokens[bucket]:
                    try:
                        self._list(bucket)
                        self._tokens[bucket] = token
                    except OSError as error:
                        errors.append(error)
            self._note_erasures(erasure.decode(tokens[_RECORDS_AT:]))
        if errors:
            raise errors[0]

    def invalidate(self) -> None:
        """Makes the next refresh list every subfolder, which finds changes made by hand."""
        with self.mutex:
            self._tokens = [None] * _BUCKETS

    def on_missing(self, name: str) -> None:
        """Forgets a file that could not be opened. The next refresh finds it if it is back."""
        with self.mutex:
            self._forget(name)
            self._tokens[_bucket(name)] = None

    @property
    def is_cache(self) -> bool:
        """Whether a server has ever used the folder, as of the last refresh."""
        return self.used > FOLDER_OVERHEAD_BYTES or (self.root / _LOCK_NAME).exists()

    def start_erasure(self, token: bytes, namespace: str = "", before: float = math.inf) -> None:
        """Writes the record. No covered file is published until `finish_erasures` has run."""
        with self._locked() as lock:
            if any((e.token, e.namespace) == (token, namespace) for e in self._erasures):
                return
            # From the clock, so that numbers still rise if the lock file has been deleted.
            number = max(time.time_ns(), (self._last_erasure or 0) + 1)
            erasures = [*self._erasures, Erasure(number, token, namespace, before)]
            if len(erasures) > erasure.MAX_RECORDS:
                erasures.remove(next((old for old in erasures if old.done), erasures[0]))
            self._record(lock, erasures)
        _sync(self.root / _LOCK_NAME)

    def finish_erasures(self, on_progress: Callable[[int], None] = lambda files: None) -> None:
        """Any number of processes may do this at once, and one that dies leaves it to the next."""
        while unfinished := next((e for e in self._erasures if not e.done), None):
            names = self.covered(unfinished)
            for at in range(0, len(names), _ERASE_BATCH):
                batch = names[at : at + _ERASE_BATCH]
                with self._locked() as lock:
                    # Another process may have removed these files, and new ones have their names.
                    if unfinished not in self._erasures:
                        break
                    for name in batch:
                        if name in self and self._used_at(name) < unfinished.before:
                            self._unlink(lock, name)
                on_progress(len(batch))
                time.sleep(2 * _LOCK_POLL_S)
            for subfolder in {self.path(name).parent for name in names}:
                _sync(subfolder)
            with self._locked() as lock:
                done = unfinished._replace(done=True)
                self._record(lock, [done if e == unfinished else e for e in self._erasures])

    def covered(self, erasure: Erasure) -> list[str]:
        """The published files that an erasure covers."""
        names = [name for name in self.names() if erasure.covers(_namespace(name))]
        if erasure.before == math.inf:
            return names
        return [name for name in names if self._used_at(name) < erasure.before]

    def is_being_erased(self, name: str, used_at: float) -> bool:
        return any(not e.done and e.covers(_namespace(name), used_at) for e in self._erasures)

    def tidy(self) -> None:
        """Removes crashed writers' temporary files, and evicts down to the limit."""
        with self._locked() as lock:
            manifest_bytes = sum(size + _ENTRY_BYTES for _, size, _ in manifest_files(self.root))
            self.used += manifest_bytes - self._manifest_bytes
            self._manifest_bytes = manifest_bytes
            self._make_room(lock, 0)

    @contextlib.contextmanager
    def create(
        self, name: str, size: int, used_at: float, is_erased: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[int, Path]]:
        """Reserves `size` bytes as a temporary file, and publishes it if the block ends well.

        `is_erased` is checked just before that, after `on_erasure` has had every erasure.
        """
        temporary = f"{name}.{os.urandom(8).hex()}.tmp"
        path = self.path(temporary)
        with contextlib.ExitStack() as cleanup:
            with self._locked() as lock:
                self._make_room(lock, size + _ENTRY_BYTES)
                with self._changing(lock, name):
                    make_folder(path.parent)
                    fd = open_extent(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
                    cleanup.callback(self._discard, temporary)
                    cleanup.callback(os.close, fd)
                    # Held until the end. If another process can lock the file, this one has died.
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.ftruncate(fd, size)
                self._note(temporary, size, used_at)
            yield fd, path
            os.utime(fd, (used_at, used_at))
            with self._locked() as lock, self._changing(lock, name):
                if is_erased() or self.is_being_erased(name, used_at):
                    raise Erased
                path.rename(self.path(name))
                self._forget(temporary)
                self._note(name, size, used_at)

    def remove(self, last_uses: Mapping[str, float]) -> None:
        """Removes each file, unless it has been used after the given time.

        If one cannot be removed, its error is raised after the rest are gone.
        """
        errors = []
        with self._locked() as lock:
            for name, used_at in last_uses.items():
                if name in self and not self._was_used_after(name, used_at + MTIME_ROUNDING_S):
                    try:
                        self._unlink(lock, name)
                    except OSError as error:
                        errors.append(error)
        if errors:
            raise errors[0]

    def touch(self, name: str, used_at: float) -> None:
        """Records a use, unless a later one is on record."""
        if not self._was_used_after(name, used_at):
            with contextlib.suppress(OSError):  # this changes only the order of eviction
                os.utime(self.path(name), (used_at, used_at), follow_symlinks=False)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        with self.mutex, contextlib.ExitStack() as cleanup:
            make_folder(self.root, parents=True)
            lock = open_extent(self.root / _LOCK_NAME, os.O_RDWR | os.O_CREAT)
            cleanup.callback(os.close, lock)
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, f"another process keeps {_LOCK_NAME} locked")
                time.sleep(_LOCK_POLL_S)
            # A forked child may share the descriptor, so closing it is not enough.
            cleanup.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            self.refresh()
            yield lock

    @contextlib.contextmanager
    def _changing(self, lock: int, name: str) -> Iterator[None]:
        """Changes the token before, in case of a crash, and after, for concurrent listings."""
        bucket = _bucket(name)
        _new_token(lock, bucket)
        yield
        self._tokens[bucket] = _new_token(lock, bucket)

    def _record(self, lock: int, erasures: list[Erasure]) -> None:
        os.pwrite(lock, erasure.encode(erasures), _RECORDS_AT)
        self._note_erasures(erasures)

    def _note_erasures(self, erasures: list[Erasure]) -> None:
        known, self._erasures = self._last_erasure, erasures
        self._last_erasure = max([known or 0, *(e.number for e in erasures)])
        new = [e for e in erasures if known is not None and e.number > known]
        if len(new) == erasure.MAX_RECORDS:  # older ones were overwritten before this read
            new = [Erasure(self._last_erasure, b"")]
        for recorded in new:
            self._on_erasure(recorded)

    def _used_at(self, name: str) -> float:
        """0 if unknown, so that an erasure or an eviction goes ahead."""
        with contextlib.suppress(OSError):
            return self.path(name).lstat().st_mtime
        return 0.0

    def _was_used_after(self, name: str, moment: float) -> bool:
        """A time in the future comes from a wrong clock, and does not count as a use."""
        return moment < self._used_at(name) <= time.time() + MTIME_ROUNDING_S

    def _make_room(self, lock: int, size: int) -> None:
        for name in list(self._temporaries):
            with contextlib.suppress(OSError):  # it stays counted, and is tried again next time
                if _is_abandoned(self.path(name)):
                    self._unlink(lock, name)
        self._remove_oversized(lock)
        # Other programs may have left less free space than the limit allows.
        volume = os.statvfs(self.root)
        limit = min(self.limit, self.used + volume.f_bavail * volume.f_frsize)
        if not size or size + FOLDER_OVERHEAD_BYTES <= limit:
            self._evict_down_to(lock, limit - size)
        if size and self.used + size > limit:
            raise OSError(errno.ENOSPC, f"no room for {size} bytes")

    def _remove_oversized(self, lock: int) -> None:
        """Over the limit, the largest file goes first if it is damaged or could never fit.

        Otherwise one file that has grown would evict all the older ones.
        """
        while self.used > self.limit and (names := self.names()):
            size, name = max((self._sizes[_bucket(name)][name], name) for name in names)
            if size + FOLDER_OVERHEAD_BYTES <= self.limit and not _is_damaged(self.path(name)):
                return
            try:
                self._unlink(lock, name)
            except OSError:
                return

    def _evict_down_to(self, lock: int, target: int) -> None:
        """Least recently used first. A file that cannot be removed keeps its place in line."""
        skipped: list[tuple[float, str]] = []
        failure = None
        while self.used > target and self._oldest and len(skipped) < _MOST_SKIPPED:
            listed_at, name = heapq.heappop(self._oldest)
            if name not in self:
                continue
            if (used_at := self._used_at(name)) > listed_at + 1e-6:
                heapq.heappush(self._oldest, (used_at, name))
                continue
            try:
                self._unlink(lock, name)
            except OSError as error:
                failure = error
                skipped.append((listed_at, name))
        for entry in skipped:
            heapq.heappush(self._oldest, entry)
        if failure and self.used > target:
            raise failure

    def _unlink(self, lock: int, name: str) -> None:
        with self._changing(lock, name):
            self.path(name).unlink(missing_ok=True)
        self._forget(name)

    def _discard(self, temporary: str) -> None:
        with self.mutex:
            if temporary in self or self.path(temporary).exists():
                self.path(temporary).unlink(missing_ok=True)
                self._forget(temporary)

    def _list(self, bucket: int) -> None:
        entries = _regular_files(self.root / f"{bucket:02x}")
        known = self._sizes[bucket]
        for name in known.keys() - entries.keys():
            self._forget(name)
        for name, entry in entries.items():
            # A file with no size yet is a new temporary one, or could not be measured last time.
            if known.get(name, 0) > _ENTRY_BYTES:
                continue
            temporary = _TEMPORARY.fullmatch(name)
            if not (FileId.parse(temporary[1] if temporary else name) and _bucket(name) == bucket):
                continue
            is_new = name not in known
            try:
                status = entry.stat(follow_symlinks=False)
                self._note(name, status.st_size, status.st_mtime)
            except FileNotFoundError:
                continue
            except OSError:
                self._note(name, 0, 0.0)
            if is_new and not temporary:
                self._on_change(name, True)

    def _note(self, name: str, size: int, used_at: float) -> None:
        sizes = self._sizes[_bucket(name)]
        self.used += size + _ENTRY_BYTES - sizes.get(name, 0)
        sizes[name] = size + _ENTRY_BYTES
        if name.endswith(".tmp"):
            self._temporaries.add(name)
            return
        heapq.heappush(self._oldest, (used_at, name))
        if len(self._oldest) % 1024 == 0 and len(self._oldest) > 2 * sum(map(len, self._sizes)):
            latest = {name: at for at, name in sorted(self._oldest) if name in self}
            self._oldest = sorted((at, name) for name, at in latest.items())

    def _forget(self, name: str) -> None:
        size = self._sizes[_bucket(name)].pop(name, 0)
        self.used -= size
        if name in self._temporaries:
            self._temporaries.remove(name)
        elif size:
            self._on_change(name, False)


def _regular_files(path: Path) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(path) as listing:
            return {entry.name: entry for entry in listing if entry.is_file(follow_symlinks=False)}
    except FileNotFoundError, NotADirectoryError:
        return {}


def _sync(path: Path) -> None:
    """Flushes a file or folder, so that a power cut does not undo an erasure."""
    fd = open_extent(path)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _namespace(name: str) -> str:
    return name.split("-")[1]


def _bucket(name: str) -> int:
    return int(name[:2], 16) % _BUCKETS


def make_folder(path: Path, parents: bool = False) -> None:
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700, parents)
        _undo_umask(path, 0o700)


def _undo_umask(target: Path | int, mode: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no modes
        if os.stat(target).st_mode & mode != mode:  # noqa: PTH116
            os.chmod(target, mode)  # noqa: PTH101


def _new_token(lock: int, bucket: int) -> bytes | None:
    token = os.urandom(_TOKEN_BYTES)
    try:
        os.pwrite(lock, token, bucket * _TOKEN_BYTES)
    except OSError as error:
        # A full copy-on-write drive refuses even this, and must still let files be removed.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return None
    return token


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_abandoned(temporary: Path) -> bool:
    try:
        with open(open_extent(temporary, os.O_RDWR), "rb", 0) as file:
            return _try_lock(file.fileno())
    except FileNotFoundError:
        return True


def _is_damaged(path: Path) -> bool:
    """Only if its header or its size proves it."""
    file_id = FileId.parse(path.name)
    assert file_id
    try:
        with open(open_extent(path), "rb", 0) as file:
            read_header(file.fileno(), file_id)
    except NewerFormat, OSError:
        return False
    except Damaged:
        return True
    return False
