"""The extent file: its name, its header and where its pages lie. See docs/format.md."""

import os
import re
import struct
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import xxhash

from strata_vllm.device.pages import PAGE_GRAIN, SECTOR, Checksums, round_up
from strata_vllm.protocol import extent_name

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 16 << 20
MAX_BLOCKS = 4096
MAX_KEY_BYTES = 64
MAX_MODEL_NAME = 200

_MAGIC = b"STRATAKV"
_PREAMBLE = struct.Struct("<8sII")  # magic, version, bytes of metadata
_DIGEST_BYTES = 16
_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})-(0|[1-9][0-9]{0,3})\.strata")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_PageBytes = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31, multiple_of=PAGE_GRAIN)]


class Damaged(Exception):
    """A file has failed a check. `cause` is its label in the `errors` metric."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class NewerFormat(Damaged):
    """Written by a later release. Only eviction or an erasure removes such a file."""


class FileId(NamedTuple):
    name: str
    namespace: str
    shard: int

    def __str__(self) -> str:
        return f"{self.name}-{self.namespace}-{self.shard}.strata"

    @classmethod
    def parse(cls, file_name: str) -> FileId | None:
        match = _FILE_NAME.fullmatch(file_name)
        return cls(match[1], match[2], int(match[3])) if match else None


class Header(msgspec.Struct):
    namespace: str
    model: Annotated[str, msgspec.Meta(max_length=MAX_MODEL_NAME)]
    shard: _Count
    group: _Count
    block_tokens: _Count
    start: _Count
    blocks: Annotated[int, msgspec.Meta(gt=0, le=MAX_BLOCKS)]
    page_bytes: Annotated[list[_PageBytes], msgspec.Meta(max_length=4096)]
    keys: bytes
    checksums: bytes

    @property
    def key_bytes(self) -> int:
        return len(self.keys) // self.blocks

    @property
    def file_id(self) -> FileId:
        name = extent_name(self.group, self.start, self.blocks, self.keys[-self.key_bytes :])
        return FileId(name, self.namespace, self.shard)

    @property
    def checksum_table(self) -> Checksums:
        """By [layer, block]."""
        return np.frombuffer(self.checksums, "<u8").reshape(-1, self.blocks)

    def encode(self) -> bytes:
        metadata = msgspec.msgpack.encode(self)
        body = _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, len(metadata)) + metadata
        body = body.ljust(_header_bytes(len(metadata)) - _DIGEST_BYTES, b"\0")
        return body + xxhash.xxh3_128_digest(body)


_DECODER = msgspec.msgpack.Decoder(Header)


def layer_offsets(page_bytes: list[int], blocks: int) -> list[int]:
    """Where each layer starts, counted from the header's end, and where the last one ends."""
    return list(accumulate((round_up(page * blocks) for page in page_bytes), initial=0))


def size_bound(page_bytes: list[int]) -> tuple[int, int]:
    """Returns (per_block, fixed). A file of n blocks has at most n * per_block + fixed bytes."""
    per_block = sum(page_bytes) + 8 * len(page_bytes) + MAX_KEY_BYTES
    padding = sum(SECTOR for page in page_bytes if page % SECTOR)
    return per_block, 2 * SECTOR + 5 * len(page_bytes) + padding


def read_header(fd: int, expected: FileId) -> tuple[Header, int]:
    """The header and its length. Checks its digest, and the file's name and size against it."""
    # Read-ahead would fetch pages into the page cache, where direct reads do not look.
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    raw = os.pread(fd, SECTOR, 0)
    if len(raw) < _PREAMBLE.size or not raw.startswith(_MAGIC):
        raise Damaged("bad_header", "it does not start as an extent does")
    _, version, metadata_bytes = _PREAMBLE.unpack_from(raw)
    size = _header_bytes(metadata_bytes)
    if SECTOR < size <= MAX_HEADER_BYTES:
        raw += os.pread(fd, size - SECTOR, SECTOR)
    # The digest covers the version. If it fits this release's, any other version is damage.
    body = _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, metadata_bytes)
    body += raw[_PREAMBLE.size : -_DIGEST_BYTES]
    digest_fits = len(raw) == size and xxhash.xxh3_128_digest(body) == raw[-_DIGEST_BYTES:]
    if version > FORMAT_VERSION and not digest_fits:
        raise NewerFormat(
            "newer_format", f"it has format {version}, and this release reads {FORMAT_VERSION}"
        )
    if size > MAX_HEADER_BYTES:
        raise Damaged("bad_header", f"its header claims {size} bytes")
    if version != FORMAT_VERSION:
        raise Damaged("bad_header", "its version field is damaged")
    if not digest_fits:
        raise Damaged("bad_header", "its header fails its checksum")
    try:
        header = _DECODER.decode(raw[_PREAMBLE.size : _PREAMBLE.size + metadata_bytes])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged("bad_header", f"its header is malformed: {error}") from None
    if (
        not 0 < header.key_bytes <= MAX_KEY_BYTES
        or len(header.keys) % header.blocks
        or len(header.checksums) != 8 * header.blocks * len(header.page_bytes)
    ):
        raise Damaged("bad_header", "its header's tables do not fit its shape")
    if header.file_id != expected:
        raise Damaged("wrong_file", "it holds another extent than its name says")
    promised, actual = (
        size + layer_offsets(header.page_bytes, header.blocks)[-1],
        os.fstat(fd).st_size,
    )
    if actual != promised:
        raise Damaged("wrong_size", f"it has {actual} bytes where it should have {promised}")
    return header, size


def _header_bytes(metadata_bytes: int) -> int:
    return round_up(_PREAMBLE.size + metadata_bytes + _DIGEST_BYTES)


class Chunk(NamedTuple):
    """A rectangle of an extent's pages that fits one staging buffer."""

    layers: slice
    blocks: slice
    # Aligned transfers, as (offset in the buffer, bytes, offset after the header).
    transfers: list[tuple[int, int, int]]
    # For each layer, where its first page lies in the buffer.
    starts: list[int]


def chunks(
    page_bytes: list[int], blocks: int, first: int, stop: int, limit: int
) -> Iterator[Chunk]:
    """Cuts the blocks [first, stop) of an extent of `blocks` into chunks, in layer order.

    A chunk takes at most `limit` bytes, or one page if that is more, plus two sectors.
    """
    offsets = layer_offsets(page_bytes, blocks)
    transfers: list[tuple[int, int, int]] = []
    starts: list[int] = []
    used = first_layer = 0
    # Layers share a chunk only if it has all the blocks of each.
    run = whole = slice(first, stop)
    for layer, page in enumerate(page_bytes):
        step = limit // page or 1
        for begin in range(first, stop, step):
            blocks_here = slice(begin, min(begin + step, stop))
            start = offsets[layer] + begin * page
            low = start - start % SECTOR
            size = round_up(offsets[layer] + blocks_here.stop * page) - low
            if starts and (used + size > limit or not blocks_here == run == whole):
                yield Chunk(slice(first_layer, first_layer + len(starts)), run, transfers, starts)
                transfers, starts, used = [], [], 0
            if not starts:
                first_layer, run = layer, blocks_here
            starts.append(used + start - low)
            if transfers and transfers[-1][1] + transfers[-1][2] == low:
                at, earlier, low = transfers.pop()
                transfers.append((at, earlier + size, low))
            else:
                transfers.append((used, size, low))
            used += size
    if starts:
        yield Chunk(slice(first_layer, first_layer + len(starts)), run, transfers, starts)
