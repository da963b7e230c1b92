"""Real files that are slow, freeze, fail, fill up and rot.

Faults enter at the system calls of Strata's threads. The test's own calls are left alone.
"""

import contextlib
import errno
import fcntl
import os
from pathlib import Path
from typing import NamedTuple

from greenlet import getcurrent

from strata_vllm.storage.extent import FileId
from tests.simulation.runtime import Thread

TRANSFERS = "read", "write"
METADATA = "open", "list", "header"


class Fault(NamedTuple):
    calls: tuple[str, ...]
    delay_s: float = 0
    error: int = 0
    chance: float = 1
    # Spares all other files.
    path: Path | None = None


SLOW = Fault(TRANSFERS, delay_s=0.3)
# Long enough for a helper to overtake some.
SLOW_READS = Fault(("read",), delay_s=0.02)
HUNG = Fault(TRANSFERS, delay_s=25)
FAILING = Fault(TRANSFERS, error=errno.EIO)
FULL = Fault(("write",), error=errno.ENOSPC)
_RANDOM_FAULTS = [
    *(fault._replace(chance=0.5) for fault in (SLOW, SLOW, HUNG, FAILING, FULL)),
    Fault(TRANSFERS, delay_s=4, chance=0.5),
    Fault(METADATA, delay_s=3, chance=0.02),
    Fault(("open", "list"), error=errno.EMFILE, chance=0.3),
    Fault(("open", "header", "read"), error=errno.ESTALE, chance=0.2),
    Fault(METADATA, error=errno.EIO, chance=0.2),
    Fault(("header",), error=errno.EIO),
]


class FaultyDisk:
    def __init__(self, runtime, root, shards, patch):
        self._runtime, self._rng, self._root, self._shards = runtime, runtime.rng, root, shards
        self.fault, self._frozen_until = None, 0.0
        # Whether a file has been created since this was last cleared.
        self.has_grown = False
        # The files whose removal by Strata has left an extent incomplete.
        self.lost = []
        for owner, name, call in [
            (os, "open", "open"),
            (Path, "read_bytes", "open"),
            (os, "scandir", "list"),
            (os, "pread", "header"),
            (os, "preadv", "read"),
            (os, "pwritev", "write"),
        ]:
            patch.setattr(owner, name, self._with_faults(getattr(owner, name), call))
        self._unlink, self._flock = os.unlink, fcntl.flock
        patch.setattr(os, "unlink", self._watched_unlink)
        patch.setattr(fcntl, "flock", self._patient_flock)

    def files(self):
        return sorted(self._root.glob("*/*/*.strata"))

    def complete_extents(self):
        return {FileId.parse(path.name).name for path in self.files() if self._is_complete(path)}

    def used_bytes(self, folder=None):
        with os.scandir(folder or self._root) as entries:
            return sum(self.used_bytes(e) if e.is_dir() else e.stat().st_size for e in entries)

    def freeze(self, seconds):
        """No call returns until then."""
        self._frozen_until = self._runtime.now + seconds

    def recover(self):
        self.fault, self._frozen_until = None, 0.0

    def pick_fault(self):
        """Sets at most one, of the kinds that pass and leave the files as they were."""
        chance = self._rng.random()
        self.fault = self._rng.choice(_RANDOM_FAULTS) if chance < 0.2 else None
        if chance > 0.98:
            self.freeze(self._rng.choice((3, 12, 45)))

    def damage(self):
        rng = self._rng
        files = self.files()
        for path in rng.sample(files, min(len(files), rng.randint(1, 4))):
            data = bytearray(path.read_bytes())
            match rng.choice(["page", "page", "page", "anywhere", "cut", "swap", "remove"]):
                case "page" if len(data) > 4200:
                    data[4096 + rng.randrange(100)] ^= 1 << rng.randrange(8)
                case "anywhere" if data:
                    data[rng.randrange(12, len(data)) % len(data)] ^= 1 << rng.randrange(8)
                case "cut":
                    del data[max(13, rng.randrange(len(data))) :]
                case "swap" if (other := rng.choice(files)).exists():
                    data = other.read_bytes()[: len(data)]
                case _:
                    path.unlink()
                    continue
            path.write_bytes(data)

    def close(self):
        """Closes the files that killed threads have left open."""
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if link.readlink().is_relative_to(self._root):
                    os.close(int(link.name))

    def _with_faults(self, original, call):
        def faulty(target, *args, **kwargs):
            if isinstance(getcurrent(), Thread):
                self._misbehave(call, target)
                self.has_grown |= call == "open" and bool(args and args[0] & os.O_EXCL)
            return original(target, *args, **kwargs)

        return faulty

    def _misbehave(self, call, target):
        runtime, rng, fault = self._runtime, self._rng, self.fault
        if call in TRANSFERS:
            runtime.sleep(rng.choice((0, 0.0005, 0.01)))
        elif rng.random() < 0.03:  # so that other threads and servers get between these calls too
            runtime.sleep(0.0005)
        if runtime.now < self._frozen_until:
            runtime.sleep(self._frozen_until - runtime.now)
        if not (fault and call in fault.calls and rng.random() < fault.chance):
            return
        if fault.path and fault.path != _path_of(target):
            return
        runtime.sleep(fault.delay_s)
        if fault.error:
            raise OSError(fault.error, os.strerror(fault.error))

    def _watched_unlink(self, path, **kwargs):
        thread = getcurrent()
        if not isinstance(thread, Thread):
            self._unlink(path, **kwargs)
        elif not thread.killed:  # a killed process cleans nothing up
            was_complete = self._is_complete(Path(path))
            self._unlink(path, **kwargs)
            if was_complete and not self._is_complete(Path(path)):
                self.lost.append(path)

    def _is_complete(self, path):
        """Whether every shard of the file's extent is on some drive."""
        if not (file_id := FileId.parse(path.name)):
            return False
        folders = [drive / path.parent.name for drive in self._root.iterdir()]
        names = (str(FileId(file_id.name, file_id.namespace, s)) for s in range(self._shards))
        return all(any((folder / name).exists() for folder in folders) for name in names)

    def _patient_flock(self, fd, operation):
        """Polls for a lock are spaced out behind a slow holder, to keep those waits cheap."""
        try:
            self._flock(fd, operation)
        except BlockingIOError:
            is_slow = self._runtime.now < self._frozen_until or (
                self.fault and self.fault.delay_s and "open" in self.fault.calls
            )
            if is_slow:
                self._runtime.sleep(0.2)
            raise


def _path_of(target):
    return Path(f"/proc/self/fd/{target}").readlink() if isinstance(target, int) else Path(target)
