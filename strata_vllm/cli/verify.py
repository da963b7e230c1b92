"""`strata verify`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import typer

from strata_vllm.cli.extents import ExtentFile, Paths, list_files, open_folders
from strata_vllm.cli.output import (
    COULD_NOT_RUN,
    FOUND_FAULTS,
    AsJson,
    counted,
    print_json,
    progress,
    say,
)
from strata_vllm.config import MIB, format_size
from strata_vllm.device.pages import SECTOR, host_buffer, page_table, round_up
from strata_vllm.storage.extent import Damaged, Header, chunks
from strata_vllm.storage.posix import PosixFile

_CHUNK_BYTES = 8 * MIB
_THREADS = 8


def verify(paths: Paths, as_json: AsJson = False) -> None:
    """Check every byte of a cache, with no GPU.

    Exits with 1 if a file is damaged, and otherwise with 2 if one could not be checked.
    """
    files = list_files(open_folders(paths))
    with progress("Verifying", sum(file.size for file in files)) as advance:
        _check_all(files, advance)
    whole = [file for file in files if not file.gone and not file.error]
    damaged = [file for file in files if file.damaged]
    unchecked = [file for file in files if file.error and not file.damaged]
    size, gone = sum(file.size for file in whole), sum(file.gone for file in files)
    problems = {
        "damaged": list(map(_problem, damaged)),
        "unchecked": list(map(_problem, unchecked)),
    }
    if as_json:
        print_json({"whole_files": len(whole), "whole_bytes": size, "gone_files": gone} | problems)
    else:
        for kind, some in problems.items():
            for problem in some:
                say(f"{kind}: {problem['path']}: {problem['detail']}")
        others = {"unchecked": len(unchecked), "removed meanwhile": gone}
        say(
            f"{counted(len(whole), 'file')} whole ({format_size(size)}), {len(damaged):,} damaged"
            + "".join(f", {count:,} {what}" for what, count in others.items() if count)
            + "."
        )
        if damaged:
            say("A server recomputes what is damaged. These files are safe to delete.")
    raise typer.Exit(FOUND_FAULTS if damaged else COULD_NOT_RUN if unchecked else 0)


def _check_all(files: list[ExtentFile], advance: Callable[[int], None]) -> None:
    def check(file: ExtentFile) -> None:
        with file.noting_errors(), file.opened() as opened:
            _check_pages(*opened)
        advance(file.size)

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            list(pool.map(check, files))
        finally:
            pool.shutdown(cancel_futures=True)  # for Ctrl-C


def _check_pages(fd: int, header: Header, header_bytes: int) -> None:
    from strata_vllm.device.host import copy_pages

    # Direct, so that the drive is checked and not the page cache.
    file = PosixFile(fd, lambda refusal: None)
    limit = round_up(max([_CHUNK_BYTES, *header.page_bytes]))
    buffer = host_buffer(limit + 2 * SECTOR)
    for chunk in chunks(header.page_bytes, header.blocks, 0, header.blocks, limit):
        for at, size, offset in chunk.transfers:
            file.read(buffer.data[at : at + size], header_bytes + offset)
        blocks = np.arange(chunk.blocks.stop - chunk.blocks.start)
        for layer, start in enumerate(chunk.starts, chunk.layers.start):
            page = header.page_bytes[layer]
            sums = copy_pages(page_table(buffer.address + start + page * blocks, 0, page))
            if len(wrong := np.flatnonzero(sums != header.checksum_table[layer, chunk.blocks])):
                block = chunk.blocks.start + wrong[0]
                raise Damaged("bad_checksum", f"block {block} of layer {layer} fails its checksum")
            end = start + page * len(blocks)
            if chunk.blocks.stop == header.blocks and buffer.data[end : round_up(end)].any():
                raise Damaged("bad_padding", f"the padding after layer {layer} is not zero")


def _problem(file: ExtentFile) -> dict[str, str]:
    return {
        "path": str(file.path),
        "cause": getattr(file.error, "cause", "read_error"),
        "detail": getattr(file.error, "strerror", None) or str(file.error),
    }
