"""Pages as address tables: the one form in which every copy is described."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Direct I/O needs offsets, sizes and addresses on this grid.
SECTOR = 4096
# Kernels move 16 bytes at a time, so every page's address and size is a multiple of it.
PAGE_GRAIN = 16
# An odd constant. Its multiples make a word's share of the checksum depend on its position.
POSITION_STEP = 0x9E3779B97F4A7C15

_HAS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage").exists()

# Three rows of int64, with a column a page: source address, target address, bytes.
Pages = NDArray[np.int64]
Checksums = NDArray[np.uint64]


def round_up(size: int, grid: int = SECTOR) -> int:
    return -(-size // grid) * grid


def page_table(sources: ArrayLike, targets: ArrayLike, sizes: ArrayLike) -> Pages:
    """Broadcasts the three against each other and flattens them."""
    table = np.empty((3, *np.broadcast(sources, targets, sizes).shape), np.int64)
    table[0], table[1], table[2] = sources, targets, sizes
    return table.reshape(3, -1)


@dataclass(frozen=True)
class PageMap:
    """Where a cache group's pages lie: each is a column of int64 with a row a layer."""

    bases: NDArray[np.int64]
    strides: NDArray[np.int64]
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, layers: list[tuple[int, int, int]]) -> PageMap:
        """From each layer's first page, the stride between its blocks and its page bytes."""
        return cls(*np.array(layers, np.int64).reshape(-1, 3).T[:, :, None])

    @property
    def page_bytes(self) -> list[int]:
        return self.sizes.ravel().tolist()

    def addresses(self, blocks: ArrayLike, layers: slice = slice(None)) -> NDArray[np.int64]:
        """By [layer, block]."""
        return self.bases[layers] + self.strides[layers] * np.asarray(blocks, np.int64)


class Buffer(NamedTuple):
    """Bytes that can be sliced: a NumPy array in DRAM, or a range of offsets on the GPU."""

    address: int
    data: Any


def host_buffer(size: int, shared_fd: int = -1) -> Buffer:
    """Zeroed memory that the kernel takes back when its last process dies."""
    flags = mmap.MAP_PRIVATE if shared_fd < 0 else mmap.MAP_SHARED
    memory = mmap.mmap(shared_fd, size, flags)
    memory.madvise(mmap.MADV_DONTDUMP)
    if _HAS_HUGE_PAGES:
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(memory, np.uint8)
    return Buffer(data.ctypes.data, data)
