"""GPUDirect Storage through the real kvikio, on the stand-in for cuFile."""

import os
from unittest import mock

import pytest
import torch

from harness.rig import Rig, load, reads_of
from strata_vllm.config import ConfigError
from strata_vllm.device import driver
from strata_vllm.storage import gds
from strata_vllm.storage.extent import Damaged, read_header
from strata_vllm.worker import drive, extent_reader
from tests.stand_in.controls import counted
from tests.worker.test_worker import fill, pages, succeeded

pytestmark = pytest.mark.stand_in

SOURCES, TARGETS = [0, 1, 2], [5, 6, 7]


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def probe(tmp_path, monkeypatch):
    def run(misbehaviour, gpu=0):
        monkeypatch.chdir(tmp_path)
        os.environ.update(STAND_IN_CUFILE=misbehaviour, KVIKIO_COMPAT_MODE="AUTO")
        verdict = gds.probe(str(tmp_path), gpu)
        assert not list(tmp_path.iterdir())
        return verdict

    return run


@pytest.mark.parametrize("misbehaviour", ["crashes at exit", "registers nothing"])
def test_a_round_trip_proves_gds(probe, misbehaviour):
    assert probe(misbehaviour, gpu=1) is None


@pytest.mark.parametrize(
    ("misbehaviour", "reason"),
    [
        ("refuses", "internal error"),
        ("aborts", "cuFile crashed with SIGABRT"),
        ("falls back", "cuFile insists on its POSIX fallback"),
        ("reads nothing", "cuFile read back other bytes"),
        ("writes less", "a write was cut short"),
    ],
)
def test_the_probe_names_the_fault_and_leaves_nothing(probe, misbehaviour, reason):
    assert reason in probe(misbehaviour)


def test_the_probe_gives_up_on_a_hang(probe, monkeypatch):
    monkeypatch.setattr(gds, "_PROBE_TIMEOUT_S", 3)
    assert probe("hangs") == "cuFile did not answer in 3 s"


def test_a_gpu_that_is_not_there_is_refused_in_one_line(probe):
    assert probe("", gpu=2) == "cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"


def test_a_short_file_is_damaged(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(4096))
    with driver.current(0):
        window = gds.GpuWindow(8192)
        file = gds.GdsFile(path, "r", window)
        with pytest.raises(Damaged, match="cut short"):
            file.read(window.buffer.data, 0)
        file.close()
        window.close()


@pytest.mark.parametrize("gpu", [0, 1])
def test_every_transfer_uses_the_registered_window_and_none_passes_through_dram(tmp_path, gpu):
    with counted() as counts:
        with Rig([[9216] * 4], 8, 0, tmp_path, {"io": "gds"}, gpu) as rig:
            assert "by GPUDirect Storage" in rig.handshake.io_paths
            expected = fill(rig, SOURCES)
            assert succeeded(rig.run(*(writes := rig.writes(SOURCES))))
            assert succeeded(rig.run(load(reads=reads_of(writes, TARGETS))))
            assert pages(rig, TARGETS) == expected
            assert (counts.registered_transfers, counts.bounced_transfers) == (2, 0)
            assert (counts.batches, counts.registered_buffers) == (0, 1)
        assert counts.registered_buffers == 0


def test_reads_do_not_wait_for_the_model(tmp_path):
    """kvikio waits for the default stream, and vLLM runs the model on another."""
    from vllm.utils.torch_utils import current_stream

    from tests.cuda.test_streams import keep_busy

    with Rig([[9216] * 4], 8, 0, tmp_path, {"io": "gds"}) as rig:
        rig.run(*(writes := rig.writes(SOURCES)))
        assert current_stream() != torch.cuda.default_stream()
        keep_busy(current_stream())
        with counted() as counts:
            assert succeeded(rig.run(load(reads=reads_of(writes, TARGETS))))
            assert counts.registered_transfers == 1
        # Its work runs only once somebody waits for it.
        assert not current_stream().record_event().query()
        torch.cuda.synchronize()


def test_o_direct_takes_over_when_cufile_refuses(tmp_path):
    with Rig([[9216] * 4], 8, 0, tmp_path, {"io": "gds"}) as rig:
        expected = fill(rig, SOURCES)
        rig.run(*(writes := rig.writes(SOURCES)))
        os.environ["STAND_IN_CUFILE"] = "refuses"
        refused = rig.run(load(reads=reads_of(writes, TARGETS)))
        assert (refused.results[0].failed, refused.file_events) == (True, [])
        assert succeeded(rig.run(load(reads=reads_of(writes, TARGETS))))
        assert pages(rig, TARGETS) == expected


def test_a_gpu_with_no_room_for_the_window_does_without_gds(tmp_path):
    with Rig([[4096]], 1, 0, tmp_path) as rig:
        assert "by GPUDirect Storage" in rig.handshake.io_paths
    os.environ["STAND_IN_GPU_IS_FULL"] = "1"
    with Rig([[4096]], 1, 0, tmp_path) as rig:
        assert "by O_DIRECT (no GDS: cuMemAlloc failed" in rig.handshake.io_paths
    with pytest.raises(ConfigError, match=r"io is gds, but .*OUT_OF_MEMORY"):
        Rig([[4096]], 1, 0, tmp_path, {"io": "gds"}).__enter__()


def test_gds_is_tried_again_after_a_refusal_and_outlasts_an_eviction(tmp_path, monkeypatch):
    monkeypatch.setattr(drive, "RETRY_S", 0)
    with Rig([[9216] * 4], 8, 0, tmp_path, {"io": "gds"}) as rig:
        rig.run(*(writes := rig.writes(SOURCES)))
        with mock.patch.dict(os.environ, STAND_IN_CUFILE="refuses"):
            assert not succeeded(rig.run(load(reads=reads_of(writes, TARGETS))))
        with counted() as counts:
            assert succeeded(rig.run(load(reads=reads_of(writes, TARGETS))))
            assert counts.registered_transfers == 1

        def read_and_evict(*arguments):
            next(tmp_path.glob("*/*.strata")).unlink()
            return read_header(*arguments)

        monkeypatch.setattr(extent_reader, "read_header", read_and_evict)
        report = rig.run(load(reads=reads_of(writes, TARGETS)))
        assert [cause for name, cause in report.counts if name == "errors"] == ["missing_file"]
