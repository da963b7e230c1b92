"""Transfers between a file and DRAM: direct where the file system allows it."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Callable
from typing import Any

from strata_vllm.device.pages import SECTOR, host_buffer
from strata_vllm.storage.extent import Damaged


class PosixFile:
    """Offsets, sizes and addresses are whole sectors. The caller closes the descriptor."""

    def __init__(self, fd: int, on_refusal: Callable[[OSError], None]) -> None:
        self._fd, self._on_refusal = fd, on_refusal
        self.direct = True
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        except OSError as error:
            self._fall_back(error)

    def read(self, data: Any, offset: int) -> None:
        self._move(os.preadv, data, offset)

    def write(self, data: Any, offset: int) -> None:
        self._move(os.pwritev, data, offset)

    def _move(self, call: Callable[[int, list[Any], int], int], data: Any, offset: int) -> None:
        done = 0
        while done < len(data):
            was_direct = self.direct
            try:
                moved = call(self._fd, [data[done:] if done else data], offset + done)
            except OSError as error:
                if not was_direct:
                    raise
                self._fall_back(error)
                continue
            if not moved:
                raise Damaged("wrong_size", "it was cut short")
            done += moved
        if not self.direct:
            # Starts the write-back too. The page cache would only repeat the DRAM tier.
            os.posix_fadvise(self._fd, offset, done, os.POSIX_FADV_DONTNEED)

    def _fall_back(self, error: OSError) -> None:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise error
        fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
        self.direct = False
        self._on_refusal(error)


def probe_direct(folder: str) -> str | None:
    """Why the folder refuses O_DIRECT, or None if a sector made the round trip."""
    refusals: list[OSError] = []
    try:
        with tempfile.TemporaryFile(dir=folder) as scratch:
            file, sector = PosixFile(scratch.fileno(), refusals.append), host_buffer(SECTOR).data
            file.write(sector, 0)
            file.read(sector, 0)
    except OSError as error:
        refusals.append(error)
    return refusals[0].strerror if refusals else None
