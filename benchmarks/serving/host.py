"""What the operating system knows about a server, asked in the same way of every system."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil


def family(pids: Iterable[int]) -> list[psutil.Process]:
    parents = [psutil.Process(pid) for pid in pids]
    return parents + [child for parent in parents for child in parent.children(recursive=True)]


def disk_traffic(processes: Iterable[psutil.Process]) -> tuple[int, int]:
    """Bytes read from and written to drives. Reads that the page cache served do not count."""
    read = written = 0
    for process in processes:
        # Some sandboxes have no such counters.
        with contextlib.suppress(psutil.Error, AttributeError, RuntimeError, ValueError):
            counters = process.io_counters()
            read, written = read + counters.read_bytes, written + counters.write_bytes
    return read, written


def shared_memory_files(processes: Iterable[psutil.Process]) -> set[Path]:
    files = set()
    for process in processes:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            names = (line.split()[-1] for line in lines)
            files |= {Path(name) for name in names if name.startswith("/dev/shm/")}
    return files


def folder_bytes(folder: Path) -> int:
    total = 0
    for file in _files(folder):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def drop_from_page_cache(folder: Path) -> None:
    os.sync()  # Dirty pages cannot be dropped.
    for file in _files(folder):
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
