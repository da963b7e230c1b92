import os
import struct
from collections import Counter

import msgspec
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_vllm.device.pages import SECTOR
from strata_vllm.storage.dram import anonymous_file
from strata_vllm.storage.extent import (
    MAX_BLOCKS,
    MAX_HEADER_BYTES,
    MAX_KEY_BYTES,
    MAX_MODEL_NAME,
    Damaged,
    FileId,
    Header,
    NewerFormat,
    chunks,
    layer_offsets,
    read_header,
    size_bound,
)
from strata_vllm.storage.folder import Folder
from tests.fixtures.extents import (
    FORMAT_1,
    content,
    describe,
    file_bytes,
    flip,
    load,
    make_newer,
    store,
)

pages = st.integers(1, 700).map(lambda n: 16 * n) | st.sampled_from([4096, 8192, 12288])
layers = st.lists(pages, min_size=1, max_size=6)
counts = st.integers(0, 2**31 - 1)


@st.composite
def runs(draw):
    blocks = draw(st.integers(1, 24))
    first = draw(st.integers(0, blocks - 1))
    return blocks, first, draw(st.integers(first + 1, blocks))


@st.composite
def headers(draw):
    blocks = draw(st.integers(1, 200) | st.just(MAX_BLOCKS))
    page_bytes = draw(st.lists(pages, max_size=6)) * draw(st.sampled_from([1, 30]))
    key_bytes = draw(st.integers(1, MAX_KEY_BYTES) | st.just(MAX_KEY_BYTES))
    noise = np.random.default_rng(blocks).bytes
    return Header(
        namespace=draw(st.binary(min_size=16, max_size=16)).hex(),
        model=draw(st.text(max_size=MAX_MODEL_NAME) | st.just("\U0001f999" * MAX_MODEL_NAME)),
        shard=draw(st.integers(0, 9999)),
        group=draw(counts),
        block_tokens=draw(counts),
        start=draw(counts),
        blocks=blocks,
        page_bytes=page_bytes,
        keys=noise(blocks * key_bytes),
        checksums=noise(8 * blocks * len(page_bytes)),
    )


def parse(raw, size, file_id):
    with open(anonymous_file("extent"), "wb", 0) as file:
        file.write(raw)
        file.truncate(size)
        return read_header(file.fileno(), file_id)


def seal(metadata, version=1):
    body = b"STRATAKV" + struct.pack("<II", version, len(metadata)) + metadata
    body += bytes(-(len(body) + 16) % SECTOR)
    return body + xxhash.xxh3_128_digest(body)


def cause(path, header):
    with pytest.raises(Damaged) as caught:
        load(path, header)
    return caught.value.cause


@settings(max_examples=300)
@given(layers, runs(), st.integers(1, 40).map(lambda n: n * SECTOR))
def test_chunks_bring_each_page_once_in_layer_order_within_the_limit(page_bytes, run, limit):
    blocks, first, stop = run
    offsets, seen = layer_offsets(page_bytes, blocks), []
    for chunk in chunks(page_bytes, blocks, first, stop, limit):
        # Each byte of the buffer holds the offset in the file that it came from.
        buffer = np.full(max(limit, *page_bytes) + 2 * SECTOR, -1)
        for at, size, offset in chunk.transfers:
            assert at % SECTOR == size % SECTOR == offset % SECTOR == 0
            assert offset + size <= offsets[-1]
            buffer[at : at + size] = np.arange(offset, offset + size)
        for layer, start in enumerate(chunk.starts, chunk.layers.start):
            page, wanted = page_bytes[layer], range(blocks)[chunk.blocks]
            expected = offsets[layer] + np.arange(wanted.start * page, wanted.stop * page)
            assert np.array_equal(buffer[start : start + len(expected)], expected)
            seen += [(layer, block) for block in wanted]
    assert seen == [(n, block) for n in range(len(page_bytes)) for block in range(first, stop)]


@given(layers, st.integers(1, 24), st.integers(0, 40))
def test_a_whole_extent_whose_layers_fit_is_one_transfer_a_chunk(page_bytes, blocks, spare):
    """The write path counts on it."""
    limit = max(page_bytes) * blocks + spare * SECTOR
    transfers = [chunk.transfers for chunk in chunks(page_bytes, blocks, 0, blocks, limit)]
    assert {len(some) for some in transfers} == {1}
    assert sum(some[0][1] for some in transfers) == layer_offsets(page_bytes, blocks)[-1]


@settings(max_examples=60)
@given(headers())
def test_a_header_comes_back_and_its_file_is_within_the_size_bound(header):
    raw, size = header.encode(), file_bytes(header)
    assert parse(raw, size, header.file_id) == (header, len(raw))
    assert len(raw) % SECTOR == 0
    assert FileId.parse(str(header.file_id)) == header.file_id
    per_block, fixed = size_bound(header.page_bytes)
    assert size <= header.blocks * per_block + fixed


@settings(max_examples=50)
@given(layers, runs(), st.sampled_from([SECTOR, 5 * SECTOR, 1 << 20]))
def test_any_run_of_blocks_comes_back(folder, page_bytes, run, limit):
    blocks, first, stop = run
    header = describe(blocks=blocks, page_bytes=page_bytes)
    restored = load(store(folder, header), header, first, stop, limit)
    assert np.array_equal(restored, content(header)[first:stop])


def test_a_flipped_bit_is_caught_anywhere_but_in_padding_that_is_never_used(folder):
    header = describe(blocks=2, page_bytes=[48, 272])
    path, expected, outcomes = store(folder, header), content(header), Counter()
    padding = {*range(SECTOR + 2 * 48, 2 * SECTOR), *range(2 * SECTOR + 2 * 272, 3 * SECTOR)}
    for byte in range(path.stat().st_size):
        if byte in padding and byte % 64:
            continue
        flip(path, bit := 8 * byte + byte % 7)
        if byte in padding:
            assert np.array_equal(load(path, header), expected)
        else:
            outcomes[cause(path, header)] += 1
        flip(path, bit)
    assert outcomes["bad_header"] == SECTOR
    assert outcomes["bad_checksum"] == expected.size


@pytest.mark.parametrize("change", [-12288, -12280, -8193, -8192, -4096, -1, 1, 4096])
def test_a_file_of_another_length_is_refused(folder, change):
    header = describe(page_bytes=[48, 64])
    path = store(folder, header)
    os.truncate(path, size := path.stat().st_size + change)
    assert cause(path, header) == ("bad_header" if size < SECTOR else "wrong_size")


@pytest.mark.parametrize(
    "other", [{"prompt": 1}, {"start": 3}, {"model": "other"}, {"shard": 1}, {"group": 1}], ids=str
)
def test_a_whole_extent_under_another_name_is_refused(folder, other):
    path = store(folder, describe())
    store(folder, describe(**other)).rename(path)
    assert cause(path, describe()) == "wrong_file"


def test_the_right_bytes_in_the_wrong_place_are_refused(folder):
    header = describe(blocks=2, page_bytes=[SECTOR, SECTOR])
    path = store(folder, header)
    sectors = np.fromfile(path, "<u8").reshape(5, -1)
    foreign = np.fromfile(store(folder, describe(1, 0, 2, [SECTOR] * 2)), "<u8").reshape(5, -1)
    words_swapped = sectors.copy()
    words_swapped[1, [0, 1]] = sectors[1, [1, 0]]
    for wrong in (
        sectors[[0, 2, 1, 3, 4]],
        sectors[[0, 3, 4, 1, 2]],
        words_swapped,
        np.vstack([sectors[:1], foreign[1:]]),
        np.vstack([sectors[:4], 0 * sectors[4:]]),
    ):
        wrong.tofile(path)
        assert cause(path, header) == "bad_checksum"


def test_foreign_missing_and_newer_files_each_have_their_cause(folder):
    path = store(folder, header := describe())
    make_newer(path)
    assert cause(path, header) == "newer_format"
    path.write_bytes(np.random.default_rng(0).bytes(file_bytes(header)))
    assert cause(path, header) == "bad_header"
    path.unlink()
    with pytest.raises(FileNotFoundError):
        load(path, header)


@pytest.mark.parametrize(
    "fields",
    [
        {"blocks": 0},
        {"blocks": MAX_BLOCKS + 1},
        {"page_bytes": [48, 0]},
        {"page_bytes": [48, 1375]},
        {"keys": b""},
        {"keys": bytes(97)},
        {"keys": bytes(3 * (MAX_KEY_BYTES + 1))},
        {"checksums": bytes(40)},
        {"model": "m" * (MAX_MODEL_NAME + 1)},
        {"start": -1},
        {"shard": "0"},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_a_header_with_a_true_digest_must_still_make_sense(fields):
    header = describe()
    raw = seal(msgspec.msgpack.encode(msgspec.structs.asdict(header) | fields))
    with pytest.raises(Damaged) as caught:
        parse(raw, file_bytes(header), header.file_id)
    assert caught.value.cause == "bad_header"


def test_only_known_versions_and_sizes_are_parsed():
    header = describe()
    metadata, rest = msgspec.msgpack.encode(header), (file_bytes(header), header.file_id)
    assert parse(seal(metadata), *rest)[0] == header
    with pytest.raises(NewerFormat, match="format 2"):
        parse(seal(metadata, version=2), *rest)
    with pytest.raises(Damaged, match="version"):
        parse(seal(metadata, version=0), *rest)
    with pytest.raises(Damaged, match="claims"):
        parse(b"STRATAKV" + struct.pack("<II", 1, MAX_HEADER_BYTES), *rest)
    with pytest.raises(Damaged, match="malformed"):
        parse(seal(b"\x81\xa1x" + b"\x91" * 5000), *rest)


def test_the_committed_extent_of_format_1_opens():
    folder, header = Folder(FORMAT_1), describe()
    folder.refresh()
    assert folder.names() == [str(header.file_id)]
    assert np.array_equal(load(folder.path(str(header.file_id)), header), content(header))


def test_the_format_is_as_documented(folder):
    """A new file equals the fixture, and can be read by docs/format.md alone."""
    (committed,) = FORMAT_1.glob("*/*.strata")
    raw = store(folder, describe()).read_bytes()
    assert raw == committed.read_bytes(), "the format has changed: raise FORMAT_VERSION"
    magic, version, length = struct.unpack_from("<8sII", raw)
    assert (magic, version) == (b"STRATAKV", 1)
    assert raw[4080:4096] == xxhash.xxh3_128_digest(raw[:4080])
    metadata, at, sums = msgspec.msgpack.decode(raw[16 : 16 + length]), 4096, b""
    for page in metadata["page_bytes"]:
        for _ in range(metadata["blocks"]):
            total = 0
            for i, (word,) in enumerate(struct.iter_unpack("<Q", raw[at : at + page])):
                m = word ^ ((i + 1) * 0x9E3779B97F4A7C15 % 2**64)
                total += (m % 2**32) * (m >> 32) + m
            sums += struct.pack("<Q", total % 2**64)
            at += page
        assert not any(raw[at:][: -at % 4096])
        at += -at % 4096
    assert (sums, at) == (metadata["checksums"], len(raw))
