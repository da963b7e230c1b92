"""The worker with real threads and real files."""

import errno
import hashlib
import logging
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import has_gpu
from harness.rig import Rig, load, reads_of, save
from harness.strata import wait_until
from strata_vllm import logger
from strata_vllm.config import ConfigError
from strata_vllm.protocol import Copy, Plan, Prefetch
from strata_vllm.storage.posix import PosixFile
from strata_vllm.vllm_compat.worker import WorkerAdapter
from strata_vllm.worker.extent_reader import ExtentReader

KIB = 1 << 10
SMALL_WINDOW = {"chunk_size": "1MiB", "staging_size": "4MiB"}
# With CUDA, `auto` is GPUDirect Storage wherever that works.
IO_SETTINGS = ["posix", "auto"] if has_gpu() else ["auto"]


def fill(rig, blocks):
    """Gives the blocks random pages, and returns each layer's digest."""
    generator = torch.Generator().manual_seed(0)
    for kv in rig.kv[0]:
        size = len(blocks), kv.shape[1]
        kv[blocks] = torch.randint(1, 256, size, dtype=torch.uint8, generator=generator).to(
            kv.device
        )
    return pages(rig, blocks)


def digest(data):
    """Tests compare these, since pytest takes hours to diff megabytes when `CI` is set."""
    return hashlib.sha256(data).hexdigest()


def pages(rig, blocks):
    return [digest(kv[blocks].cpu().numpy().tobytes()) for kv in rig.kv[0]]


def succeeded(report):
    return not any(done.failed for done in report.results)


@pytest.fixture
def logged(caplog):
    logger.addHandler(caplog.handler)
    yield lambda: [r.getMessage() for r in set(caplog.records) if r.levelno >= logging.WARNING]
    logger.removeHandler(caplog.handler)


@pytest.fixture(params=IO_SETTINGS)
def stored(tmp_path, request):
    """Eight layers of 1 MiB on disk, each a chunk. Blocks 16 to 31 are free to load them into."""
    with Rig([[64 * KIB] * 8], 32, 16, tmp_path, SMALL_WINDOW | {"io": request.param}) as rig:
        rig.expected, writes = fill(rig, list(range(16))), rig.writes(list(range(16)))
        assert succeeded(rig.run(*writes))
        rig.targets = list(range(16, 32))
        rig.reads = reads_of(writes, rig.targets)
        yield rig


@settings(max_examples=25)
@given(
    layers=st.lists(
        st.sampled_from([16, 2064, 4096, 9216, 64 * KIB, 300_016]), min_size=1, max_size=5
    ),
    count=st.integers(1, 12),
    seed=st.integers(0, 999),
)
def test_any_run_of_blocks_comes_back_by_every_route(tmp_path_factory, layers, count, seed):
    rng = random.Random(seed)
    blocks, slots = rng.sample(range(2 * count), 2 * count), rng.sample(range(count), count)
    sources, first = blocks[:count], rng.randrange(count)
    targets = blocks[count:][: rng.randint(1, count - first)]
    settings = SMALL_WINDOW | {"io": rng.choice(IO_SETTINGS)}
    with Rig([layers], 2 * count, count, tmp_path_factory.mktemp("kv"), settings) as rig:
        fill(rig, sources)
        expected, untouched = (
            pages(rig, sources[first:][: len(targets)]),
            blocks[count + len(targets) :],
        )
        if from_gpu := rng.random() < 0.5:
            writes = rig.writes(sources)
        else:
            rig.run(save(slots, sources))
            writes = rig.writes(slots, from_gpu=from_gpu)
        assert succeeded(rig.run(*writes))
        if rng.random() < 0.5:
            job = load(reads=reads_of(writes, targets, first))
        else:
            staged = rng.sample(slots, len(targets))
            assert succeeded(rig.run(*map(Prefetch, reads_of(writes, staged, first))))
            job = load([Copy(0, staged, targets)])
        job.layerwise = rng.random() < 0.5
        assert succeeded(rig.run(job))
        assert pages(rig, targets) == expected
        assert not any(kv[untouched].cpu().any() for kv in rig.kv[0])


def test_a_layer_computes_before_the_last_has_arrived(stored, monkeypatch):
    last_may_come, fetch = threading.Event(), ExtentReader.fetch

    def gated(reader, chunk, *where):
        if chunk.layers.stop == 8:
            last_may_come.wait(30)
        return fetch(reader, chunk, *where)

    monkeypatch.setattr(ExtentReader, "fetch", gated)
    stored.start(load(reads=stored.reads, layerwise=True))
    for layer in range(7):
        stored.worker.wait_for_layer_load(layer)
        assert pages(stored, stored.targets)[layer] == stored.expected[layer]
    assert not stored.kv[0][7][stored.targets].any()
    last_may_come.set()
    stored.worker.wait_for_layer_load(7)
    assert pages(stored, stored.targets) == stored.expected


def adapter_for(rig):
    adapter = WorkerAdapter.__new__(WorkerAdapter)
    adapter.worker, adapter._hooks_fire = rig.worker, True
    adapter._layer_index, adapter._model_layers = {str(n): n for n in range(8)}, set(range(8))
    job = load(reads=rig.reads, layerwise=True)
    job.id = 99
    adapter.begin(Plan([job]))
    return adapter


def test_a_full_cuda_graph_finds_every_layer_in_place(stored):
    adapter = adapter_for(stored)
    adapter.start_forward(SimpleNamespace(attn_metadata=None))
    assert pages(stored, stored.targets) == stored.expected
    adapter.end_forward()
    assert not stored.worker.collect().invalid_blocks


def test_a_step_in_which_a_layer_called_no_hook_is_redone(stored):
    adapter = adapter_for(stored)
    adapter.start_forward(SimpleNamespace(attn_metadata={}))
    for layer in range(1, 8):
        adapter.wait_for_layer_load(str(layer))
    adapter.end_forward()
    assert stored.worker.collect().invalid_blocks == set(stored.targets)


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_failed_third_chunk_fails_the_load_and_is_logged_once(
    stored, monkeypatch, logged, layerwise
):
    fetch = ExtentReader.fetch

    def failing(reader, chunk, *where):
        if chunk.layers.start == 2:
            raise OSError(errno.EIO, "Input/output error")
        return fetch(reader, chunk, *where)

    monkeypatch.setattr(ExtentReader, "fetch", failing)
    for _ in range(2):
        report = stored.run(load(reads=stored.reads, layerwise=layerwise))
        assert report.results[0].failed
        assert not report.file_events
        assert report.counts["errors", "read_error"] == 1
    (message,) = logged()
    assert "Input/output error" in message


def test_files_are_closed_after_good_failed_and_cancelled_loads(stored):
    def open_extents():
        links = Path("/proc/self/fd").iterdir()
        return [link for link in links if os.path.realpath(link).endswith(".strata")]

    stored.run(load(reads=stored.reads))
    for _ in range(20):
        stored.start(job := load(reads=stored.reads))
        stored.worker.begin(Plan(cancels=[job.id]))
        stored.finish()
    (path,) = stored.disk_path.glob("*/*.strata")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert not succeeded(stored.run(load(reads=stored.reads)))
    wait_until(lambda: not open_extents(), 10)


@pytest.mark.parametrize("io", IO_SETTINGS)
def test_padding_holds_nothing_of_another_request(tmp_path, io):
    with Rig([[64 * KIB], [2064] * 2], 16, 0, tmp_path, SMALL_WINDOW | {"io": io}) as rig:
        fill(rig, list(range(16)))
        rig.run(*rig.writes(list(range(16))))
        rig.run(*(writes := rig.writes([0], group=1)))
    (path,) = tmp_path.glob(f"*/{writes[0].name}*")
    assert path.read_bytes()[4096:] == bytes(8192)


def test_a_refusal_of_o_direct_changes_nothing_else(stored, monkeypatch, logged):
    move = PosixFile._move

    def refusing(file, call, data, offset):
        def checked(*args):
            if file.direct:
                raise OSError(errno.EINVAL, "Invalid argument")
            return call(*args)

        move(file, checked, data, offset)

    monkeypatch.setattr(PosixFile, "_move", refusing)
    assert succeeded(stored.run(*stored.writes(list(range(16)))))
    assert succeeded(stored.run(load(reads=stored.reads)))
    assert pages(stored, stored.targets) == stored.expected
    assert "refuses O_DIRECT" in "".join(logged())


def test_a_read_only_folder_is_still_served(stored, monkeypatch):
    real_open = os.open

    def read_only(path, flags, *args, **kwargs):
        if flags & (os.O_RDWR | os.O_WRONLY) and str(stored.disk_path) in str(path):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", read_only)
    with Rig(stored.groups, 32, 0, stored.disk_path) as rig:
        assert [found.name for found in rig.handshake.file_events] == [stored.reads[0].name]
        refused = rig.run(*rig.writes([0, 1]))
        assert refused.counts["errors", "write_error"] == 1
        assert succeeded(rig.run(load(reads=stored.reads)))
        assert pages(rig, stored.targets) == stored.expected


def test_a_disk_path_that_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot use disk_path .*file/kv: Not a directory"):
        Rig([[4096]], 1, 0, tmp_path / "file/kv").__enter__()


def test_io_gds_refuses_to_start_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.rig._probe_once", lambda folder, gpu: "cuFile error 5030")
    with pytest.raises(ConfigError, match=r"io is gds, but .* cuFile error 5030"):
        Rig([[4096]], 1, 0, tmp_path, {"io": "gds"}).__enter__()
