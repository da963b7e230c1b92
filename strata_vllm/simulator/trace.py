"""Request traces in Mooncake's JSON Lines format."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

_GZIP_MAGIC = b"\x1f\x8b"


class TraceError(ValueError):
    """A trace that cannot be replayed. The message names the line and the cause."""


class Record(msgspec.Struct):
    """One line. Other fields are ignored."""

    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e16)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]


class Request(NamedTuple):
    arrival_s: float
    tokens: int
    # One for each full block, standing for it and all before it.
    hashes: list[bytes]


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    block_tokens: int
    distinct_blocks: int

    @property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    @property
    def ceiling(self) -> float:
        """The hit rate of a cache that starts empty and keeps everything."""
        blocks = sum(len(request.hashes) for request in self.requests)
        return (blocks - self.distinct_blocks) * self.block_tokens / self.tokens


def read_trace(path: Path, block_tokens: int = 512) -> Trace:
    return make_trace(read_records(path, block_tokens), block_tokens)


def make_trace(records: Iterable[Record], block_tokens: int = 512) -> Trace:
    requests = []
    known: dict[tuple[bytes, int | str], bytes] = {}
    for record in records:
        key, hashes = b"", []
        # Chained here as well, since not every trace's ids stand for the whole prefix.
        for block in record.hash_ids[: record.input_length // block_tokens]:
            step = key, block
            hashes.append(key := known.get(step) or known.setdefault(step, b"%08x" % len(known)))
        if record.input_length:
            requests.append(Request(record.timestamp / 1000, record.input_length, hashes))
    if not requests:
        raise TraceError("it holds no request with a prompt")
    requests.sort(key=lambda request: request.arrival_s)
    start = requests[0].arrival_s
    requests = [request._replace(arrival_s=request.arrival_s - start) for request in requests]
    return Trace(requests, block_tokens, len(known))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with path.open("rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            for number, line in enumerate(io.TextIOWrapper(raw, "utf-8-sig", "replace"), 1):
                if text := line.strip():
                    yield number, text
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or f"bad gzip data: {error}") from None


def read_records(path: Path, block_tokens: int) -> Iterator[Record]:
    decoder = msgspec.json.Decoder(Record, strict=False)
    for number, line in read_lines(path):
        try:
            record = decoder.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise TraceError(
                f"line {number}: {error}. Each line is one JSON object in UTF-8, such as "
                '{"timestamp": 0, "input_length": 600, "hash_ids": [1, 2]}'
            ) from None
        full, partial = divmod(record.input_length, block_tokens)
        if not full <= len(record.hash_ids) <= full + bool(partial):
            raise TraceError(
                f"line {number}: input_length {record.input_length} makes {full + bool(partial)} "
                f"blocks of {block_tokens} tokens, but hash_ids has {len(record.hash_ids)}. "
                "If the trace has another block size, give it with --block-tokens"
            )
        yield record
