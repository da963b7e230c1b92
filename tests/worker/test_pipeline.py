"""The order of the pipeline's work, on a GPU whose copies and kernels end when a test says so."""

import errno
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from harness import rig as rig_module
from harness.rig import Rig, load, moved, reads_of, save
from harness.strata import wait_until
from strata_vllm.config import MIB, Settings
from strata_vllm.device.cpu import CpuDevice, CpuStream
from strata_vllm.protocol import Copy, Direction
from strata_vllm.worker.extent_reader import ExtentReader
from tests.worker.test_worker import KIB, fill, pages, succeeded


class GatedGpu(CpuDevice):
    is_gpu = True

    def __init__(self):
        self.link, self.sms = threading.Event(), threading.Event()
        self.link.set()
        self.sms.set()
        # The table of each call, and how many wait at a closed gate.
        self.copies, self.launches, self.waiting = [], [], 0

    def stream(self):
        return GatedStream(self)

    def pass_gate(self, gate):
        self.waiting += not gate.is_set()
        assert gate.wait(60)


class GatedStream(CpuStream):
    def __init__(self, gpu):
        self._gpu = gpu

    def copy(self, pages, to_gpu, layerwise=False):
        self._gpu.copies.append(pages.copy())
        super().copy(pages, to_gpu)

    def record(self):
        return SimpleNamespace(synchronize=lambda: self._gpu.pass_gate(self._gpu.link))

    def checksum(self, pages):
        self._gpu.launches.append(pages.copy())
        self._gpu.pass_gate(self._gpu.sms)
        return super().checksum(pages)


@pytest.fixture
def gpu(monkeypatch):
    gpu = GatedGpu()
    monkeypatch.setattr(rig_module, "has_gpu", lambda: False)
    monkeypatch.setattr(rig_module, "open_device", lambda kind, index: gpu)
    yield gpu
    gpu.link.set()
    gpu.sms.set()


@pytest.fixture
def fetches(monkeypatch):
    """Notes each chunk as its read begins. Reads then wait at the gate."""
    noted, fetch = SimpleNamespace(chunks=[], gate=threading.Event()), ExtentReader.fetch

    def gated(reader, chunk, *where):
        noted.chunks.append((reader.read.targets[0], chunk.layers.start))
        assert noted.gate.wait(60)
        return fetch(reader, chunk, *where)

    noted.gate.set()
    monkeypatch.setattr(ExtentReader, "fetch", gated)
    return noted


def on_disk(folder, layers, blocks, **settings):
    """Each layer of four blocks is a chunk."""
    settings |= {"io": "posix", "chunk_size": MIB}
    return Rig([[256 * KIB] * layers], blocks, 0, folder, settings)


def layers_of(rig, table):
    starts = [kv.data_ptr() for kv in rig.kv[0]]
    return {int(np.argmin((target - np.array(starts)).astype(np.uint64))) for target in table[1]}


def test_a_step_s_loads_from_dram_move_together_layer_by_layer(gpu):
    with Rig([[4096] * 6], 4, 4) as rig:
        assert succeeded(rig.run(*(load([Copy(0, [n], [n])], layerwise=True) for n in range(4))))
        assert [layers_of(rig, table) for table in gpu.copies] == [{n} for n in range(6)]
        assert [table.shape[1] for table in gpu.copies] == [4] * 6


def test_a_step_s_loads_from_disk_move_together_layer_by_layer(gpu, fetches, tmp_path):
    with on_disk(tmp_path, 6, 16, staging_size="2MiB") as rig:
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        targets = [list(range(first, first + 4)) for first in (4, 8, 12)]
        assert succeeded(
            rig.run(*(load(reads=reads_of(writes, t), layerwise=True) for t in targets))
        )
    assert [layer for _, layer in fetches.chunks] == sorted([*range(6)] * 3)


@pytest.mark.parametrize("job", ["load", "save"])
def test_the_link_holds_at_most_64_mib_of_background_work(gpu, job):
    blocks = list(range(48))
    with Rig([[MIB] * 4], 49, 48) as rig:
        gpu.link.clear()
        rig.start(load([Copy(0, blocks, blocks)]) if job == "load" else save(blocks, blocks))
        wait_until(lambda: gpu.waiting)
        ahead = len(gpu.copies)
        assert 32 * MIB < sum(table[2].sum() for table in gpu.copies) <= 64 * MIB
        rig.start(load([Copy(0, [0], [48])], layerwise=True))
        gpu.link.set()
        assert succeeded(rig.finish(2))
    if job == "load":
        assert [table.shape[1] for table in gpu.copies[ahead:][:5]] == [1, 1, 1, 1, 32]


def test_a_step_s_reads_overtake_a_background_load_s(gpu, fetches, tmp_path):
    with on_disk(tmp_path, 6, 12, staging_size="2MiB") as rig:
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        fetches.gate.clear()
        rig.start(load(reads=reads_of(writes, [4, 5, 6, 7])))
        wait_until(lambda: fetches.chunks)
        rig.start(load(reads=reads_of(writes, [8, 9, 10, 11]), layerwise=True))
        fetches.gate.set()
        assert succeeded(rig.finish(2))
    assert [first_block for first_block, _ in fetches.chunks] == [4, *[8] * 6, *[4] * 5]


def test_a_drive_has_at_most_64_mib_of_reads_in_flight_by_default(tmp_path):
    before = set(threading.enumerate())
    with Rig([[4096]], 1, 0, tmp_path):
        readers = [t for t in set(threading.enumerate()) - before if t.name == "strata-read"]
    assert len(readers) * Settings().chunk_size == 64 * MIB


def test_reads_never_wait_for_a_kernel_and_ready_chunks_share_one(gpu, fetches, tmp_path):
    with on_disk(tmp_path, 24, 8, staging_size="4MiB") as rig:
        expected, targets = fill(rig, [0, 1, 2, 3]), [4, 5, 6, 7]
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        gpu.sms.clear()
        rig.start(load(reads=reads_of(writes, targets), layerwise=True))
        wait_until(lambda: pages(rig, targets) == expected and not rig.worker._loader._in_flight)
        assert not rig.worker.collect().invalid_blocks and not rig.worker.report().results
        gpu.sms.set()
        assert succeeded(rig.finish())
    # One for each stream that found the gate closed, and one for the rest, or two if it raced.
    assert len(fetches.chunks) == 24
    assert len(gpu.launches) <= 6


def test_the_disk_s_time_includes_the_wait_for_the_gpu(gpu, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "strata_vllm.worker.stats.time", SimpleNamespace(perf_counter=lambda: clock.now)
    )
    with on_disk(tmp_path, 4, 8) as rig:
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        gpu.sms.clear()
        rig.start(load(reads=reads_of(writes, [4, 5, 6, 7])))
        wait_until(lambda: gpu.waiting)
        clock.now = 7
        gpu.sms.set()
        assert moved(rig.finish(), Direction.DISK_READ).seconds == 7


def test_a_step_s_load_ends_though_the_one_beside_it_fails(gpu, tmp_path, monkeypatch):
    fetch = ExtentReader.fetch

    def failing(reader, chunk, *where):
        if reader.read.targets[0] == 8 and chunk.layers.stop == 4:
            wait_until(lambda: sum(table.shape[1] for table in gpu.launches) >= 4 * 4)
            raise OSError("a late failure")
        return fetch(reader, chunk, *where)

    with on_disk(tmp_path, 4, 12) as rig:
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        monkeypatch.setattr(ExtentReader, "fetch", failing)
        loads = [load(reads=reads_of(writes, [*range(n, n + 4)]), layerwise=True) for n in (4, 8)]
        assert [done.failed for done in rig.run(*loads).results] == [False, True]


def test_an_error_of_the_gpu_fails_the_load_and_frees_its_buffers(gpu, tmp_path, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("CUDA error")

    with on_disk(tmp_path, 8, 8, staging_size="2MiB") as rig:
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        for call in ("copy", "record", "checksum"):
            with monkeypatch.context() as patch:
                patch.setattr(GatedStream, call, broken)
                report = rig.run(load(reads=reads_of(writes, [4, 5, 6, 7])))
            assert (succeeded(report), report.file_events) == (False, [])
            assert report.counts["errors", "device"]
        assert succeeded(rig.run(load(reads=reads_of(writes, [4, 5, 6, 7]))))


@pytest.mark.parametrize("page", [9216, 48 * KIB])
@pytest.mark.parametrize(("first", "count"), [(0, 200), (0, 150), (30, 100)])
def test_a_restore_reads_little_more_than_it_needs(tmp_path, page, first, count):
    with Rig([[page] * 4], 200, 0, tmp_path) as rig:
        rig.run(*(writes := rig.writes(list(range(200)))))
        report = rig.run(load(reads=reads_of(writes, list(range(count)), first)))
    assert 1 <= moved(report, Direction.DISK_READ).size / (4 * page * count) <= 1.05


def test_a_lack_of_descriptors_blames_neither_the_file_nor_the_drive(tmp_path, monkeypatch):
    with on_disk(tmp_path, 2, 8) as rig:
        rig.run(*(writes := rig.writes([0, 1, 2, 3])))
        with monkeypatch.context() as patch:
            refusal = mock.Mock(side_effect=OSError(errno.EMFILE, "Too many open files"))
            patch.setattr("strata_vllm.worker.extent_reader.open_extent", refusal)
            for _ in range(4):
                report = rig.run(load(reads=reads_of(writes, [4, 5, 6, 7])))
                assert (succeeded(report), report.file_events) == (False, [])
        assert succeeded(rig.run(load(reads=reads_of(writes, [4, 5, 6, 7]))))


def test_a_handshake_lists_no_file_that_came_and_went_during_a_sleep(tmp_path):
    with on_disk(tmp_path, 2, 8) as rig, on_disk(tmp_path, 2, 8) as replica:
        replica.run(*replica.writes([0, 1, 2, 3]))
        wait_until(lambda: rig.worker.disk.drives[0].catalog._events)
        next(tmp_path.glob("*/*.strata")).unlink()
        assert rig.worker.handshake().file_events == []
