"""Real files that are slow, hang, fail, fill up and rot."""

import errno
import os
from pathlib import Path

from strata_vllm.storage.posix import PosixFile


class FaultyDisk:
    def __init__(self, runtime, root, patch):
        self._runtime, self._rng, self._root = runtime, runtime.rng, root
        self.trouble, self.chance = None, 1.0
        move = PosixFile._move

        def faulty_move(file, call, data, offset):
            self._misbehave(writing=call is os.pwritev)
            move(file, call, data, offset)

        patch.setattr(PosixFile, "_move", faulty_move)

    def files(self):
        return sorted(self._root.glob("*/*/*.strata"))

    def used_bytes(self):
        walk = os.walk(self._root)
        return sum(Path(at, name).stat().st_size for at, _, names in walk for name in names)

    def pick_trouble(self):
        self.chance = 0.5
        self.trouble = self._rng.choice([None] * 40 + ["slow", "slow", "hung", "failing", "full"])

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

    def _misbehave(self, writing):
        rng, trouble = self._rng, self.trouble if self._rng.random() < self.chance else None
        delay = {"slow": 0.3, "hung": 25}.get(trouble) or rng.choice((0, 0.0005, 0.01))
        self._runtime.sleep(delay)
        if trouble == "failing" or (trouble == "full" and writing):
            code = errno.EIO if trouble == "failing" else errno.ENOSPC
            raise OSError(code, os.strerror(code))
