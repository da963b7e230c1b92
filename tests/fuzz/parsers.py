"""Coverage-guided fuzzing of the extent header parser and the trace parser.

    uv run --no-sync --with atheris python tests/fuzz/parsers.py SECONDS [libFuzzer flags]

A parser may accept an input or raise its own error. Anything else ends the run with a non-zero
status and leaves the input in a `crash-*` file.
"""

import contextlib
import gzip
import os
import resource
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec
import xxhash

with atheris.instrument_imports(include=["strata_vllm"]):
    from strata_vllm.simulator.trace import TraceError, read_trace
    from strata_vllm.storage import extent
    from strata_vllm.storage.dram import anonymous_file

FD = anonymous_file("input")
BLOCK_TOKENS = 16
HEADER = extent.Header("ab" * 16, "model", 0, 1, 16, 32, 2, [48, 4096], bytes(range(16)), bytes(32))
TRACE = (
    b'{"timestamp": 0, "input_length": 40, "output_length": 5, "hash_ids": [1, 2, 3]}\n'
    b'{"timestamp": "2.5e3", "input_length": 16, "hash_ids": ["a"], "more": [{"b": null}]}\r\n'
)


def fill(content, size=None):
    os.ftruncate(FD, 0)
    os.pwrite(FD, content, 0)
    os.ftruncate(FD, len(content) if size is None else size)


def parse_header(file_id):
    try:
        header, size = extent.read_header(FD, file_id)
    except extent.Damaged:
        return None
    assert header.file_id == file_id
    assert header.checksum_table.shape == (len(header.page_bytes), header.blocks)
    assert header.key_bytes * header.blocks == len(header.keys)
    for chunk in extent.chunks(header.page_bytes, header.blocks, 0, header.blocks, 1 << 44):
        for _, length, offset in chunk.transfers:
            assert size + offset + length <= os.fstat(FD).st_size
    return header


@atheris.instrument_func
def raw_header(data):
    """The bytes as they are, so that only the true header may pass."""
    fill(data, len(data) + extent.layer_offsets(HEADER.page_bytes, HEADER.blocks)[-1])
    assert parse_header(HEADER.file_id) in (None, HEADER)


@atheris.instrument_func
def sealed_header(metadata):
    """Under a right digest and, where the metadata gives them, the right name and size."""
    body = b"STRATAKV" + struct.pack("<II", 1, len(metadata)) + metadata
    body += bytes(-(len(body) + 16) % 4096)
    body += xxhash.xxh3_128_digest(body)
    file_id, size = HEADER.file_id, len(body)
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        claimed = msgspec.msgpack.decode(metadata, type=extent.Header)
        file_id = claimed.file_id
        size += extent.layer_offsets(claimed.page_bytes, claimed.blocks)[-1]
    fill(body, size)
    parse_header(file_id)


@atheris.instrument_func
def trace(data):
    fill(data)
    try:
        parsed = read_trace(Path(f"/proc/self/fd/{FD}"), BLOCK_TOKENS)
    except TraceError:
        return
    arrivals = [request.arrival_s for request in parsed.requests]
    assert arrivals[0] == 0 and arrivals == sorted(arrivals)
    assert all(len(r.hashes) == r.tokens // BLOCK_TOKENS for r in parsed.requests)
    assert 0 <= parsed.ceiling < 1


TARGETS = [raw_header, sealed_header, trace]
SEEDS = [
    b"\0" + HEADER.encode(),
    b"\1" + msgspec.msgpack.encode(HEADER),
    b"\1\x81\xa1x" + b"\x91" * 5000,
    b"\2" + TRACE,
    b"\2" + gzip.compress(TRACE),
    b'\2{"x": ' + b"[" * 5000,
]


def run_one(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


def main(seconds, *flags):
    with tempfile.TemporaryDirectory(prefix="strata-fuzz-") as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, f"seed-{number}").write_bytes(seed)
        # libFuzzer ends its process without unwinding.
        if not (child := os.fork()):
            limits = [f"-max_total_time={int(seconds)}", "-max_len=12288", "-timeout=60"]
            atheris.Setup([sys.argv[0], corpus, "-print_final_stats=1", *limits, *flags], run_one)
            atheris.Fuzz()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"exit status {status}, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
