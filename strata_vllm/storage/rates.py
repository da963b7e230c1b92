"""What the drive and the GPU link can do by themselves, with no cache in the way."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strata_vllm.config import GIB, MIB
from strata_vllm.device.pages import host_buffer, round_up
from strata_vllm.storage.posix import PosixFile


class DriveRates(NamedTuple):
    """In bytes a second."""

    read: float
    write: float
    # If set, O_DIRECT was refused for this reason and the rates are those of buffered I/O.
    direct_refusal: str | None


class LinkRates(NamedTuple):
    """In bytes a second, between pinned DRAM and the GPU."""

    to_gpu: float
    from_gpu: float


def drive_rates(
    folder: str | Path,
    size: int = GIB,
    chunk_bytes: int = 8 * MIB,
    threads: int = 12,
    on_progress: Callable[[int], None] = lambda moved: None,
) -> DriveRates:
    """Writes and reads back `size` bytes, rounded up to whole chunks, in a file with no name."""
    size = round_up(size, chunk_bytes)
    offsets = range(0, size, chunk_bytes)
    buffers = [host_buffer(chunk_bytes).data for _ in offsets[:threads]]
    for buffer in buffers:
        # Some drives and file systems compress, which would flatter zeros.
        buffer[:] = np.frombuffer(os.urandom(chunk_bytes), np.uint8)
    refusals: list[OSError] = []
    with tempfile.TemporaryFile(dir=folder) as scratch, ThreadPoolExecutor(threads) as pool:
        scratch.truncate(size)
        file = PosixFile(scratch.fileno(), refusals.append)

        def rate(move: Callable[[Any, int], None]) -> float:
            def work(thread: int) -> None:
                for offset in offsets[thread :: len(buffers)]:
                    move(buffers[thread], offset)
                    on_progress(chunk_bytes)

            began = time.perf_counter()
            list(pool.map(work, range(len(buffers))))
            os.fdatasync(scratch.fileno())
            seconds = time.perf_counter() - began
            os.posix_fadvise(scratch.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return size / seconds

        write = rate(file.write)
        return DriveRates(rate(file.read), write, refusals[0].strerror if refusals else None)


def link_rates(gpu: int = 0, size: int = 256 * MIB, repeats: int = 8) -> LinkRates:
    """The best of several plain copies each way. Needs CUDA."""
    import torch

    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu}")

    def rate(target: Any, source: Any) -> float:
        began = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(gpu)
        return size / (time.perf_counter() - began)

    return LinkRates(
        max(rate(on_gpu, pinned) for _ in range(repeats)),
        max(rate(pinned, on_gpu) for _ in range(repeats)),
    )
