"""The pinned pool: equal slots, each with one block's layers side by side."""

import ctypes
import os
from itertools import accumulate

from strata_vllm.config import GIB, ConfigError, format_size
from strata_vllm.device import Device
from strata_vllm.device.pages import PageMap, host_buffer

_MFD_CLOEXEC = 1


def anonymous_file(name: str) -> int:
    """A descriptor for memory with no path. Some builds of Python lack `os.memfd_create`."""
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class PinnedMemory:
    """`count` units of host memory, pinned in pieces that no unit straddles."""

    def __init__(self, device: Device, count: int, unit_bytes: int, shared_fd: int = -1) -> None:
        self._device, self.unit_bytes = device, unit_bytes
        self.buffer = host_buffer(max(count * unit_bytes, 1), shared_fd)
        self._pieces: list[int] = []
        # Drivers refuse very large registrations, each at a size of its own.
        pinned, piece = 0, max(1, GIB // unit_bytes)
        while pinned < count:
            piece = min(piece, count - pinned)
            address = self.buffer.address + pinned * unit_bytes
            if device.pin(address, piece * unit_bytes):
                self._pieces.append(address)
                pinned += piece
            elif not (piece := piece // 2):
                self.close()
                raise ConfigError(
                    f"Strata could pin only {format_size(pinned * unit_bytes)} of "
                    f"{format_size(count * unit_bytes)}: lower dram_size, or raise the limit on "
                    "locked memory (ulimit -l; --ulimit memlock=-1 in Docker)."
                )

    def page_map(self, page_bytes: list[int]) -> PageMap:
        """The units as slots for a group's blocks."""
        starts = accumulate(page_bytes[:-1], initial=self.buffer.address)
        return PageMap.of(
            [(at, self.unit_bytes, size) for at, size in zip(starts, page_bytes, strict=False)]
        )

    def close(self) -> None:
        while self._pieces:
            self._device.unpin(self._pieces.pop())
