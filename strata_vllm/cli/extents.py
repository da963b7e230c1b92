"""The extents in cache folders that a server may be changing."""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from strata_vllm.cli.output import Failure, progress
from strata_vllm.storage.extent import Damaged, FileId, Header, NewerFormat, read_header
from strata_vllm.storage.folder import Folder, open_extent

Paths = Annotated[list[Path], typer.Argument(help="Folders that are a server's disk_path.")]

# How an evicted file shows: ESTALE is NFS's way.
_GONE = (errno.ENOENT, errno.ESTALE)


@dataclass(slots=True)
class ExtentFile:
    folder: Folder
    id: FileId
    size: int
    used_at: float
    # What `noting_errors` has met.
    gone: bool = False
    error: Damaged | OSError | None = None

    @property
    def path(self) -> Path:
        return self.folder.path(str(self.id))

    @property
    def damaged(self) -> bool:
        if isinstance(self.error, OSError):
            return self.error.errno == errno.EIO
        return self.error is not None and not isinstance(self.error, NewerFormat)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, OSError) as error:
            self.gone = isinstance(error, OSError) and error.errno in _GONE
            # Its traceback would keep buffers alive.
            self.error = None if self.gone else error.with_traceback(None)

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[int, Header, int]]:
        """The descriptor, the header and its length."""
        fd = open_extent(self.path)
        try:
            yield fd, *read_header(fd, self.id)
        finally:
            os.close(fd)

    def header(self) -> Header | None:
        with self.noting_errors(), self.opened() as (_, header, _):
            return header
        return None


def open_folders(paths: list[Path]) -> list[Folder]:
    for path in paths:
        if not path.expanduser().is_dir():
            raise Failure(f"{path} is not a folder: give the disk_path that the server uses")
    return [Folder(root) for root in dict.fromkeys(path.expanduser().resolve() for path in paths)]


def list_files(folders: list[Folder]) -> list[ExtentFile]:
    """Takes no lock and changes nothing, so a read-only folder will do."""
    files = []
    with progress("Listing", None):
        for folder in folders:
            folder.refresh()
            for file_id in filter(None, map(FileId.parse, sorted(folder.names()))):
                file = ExtentFile(folder, file_id, 0, 0.0)
                with file.noting_errors():
                    status = file.path.lstat()
                    file.size, file.used_at = status.st_size, status.st_mtime
                    files.append(file)
    return files
