"""The stand-in is strict: the checks of `test_streams.py` fail on it when the code is wrong."""

import contextlib

import pytest
import torch

from harness import rig
from strata_vllm.device import cuda, driver, open_device
from strata_vllm.device.pages import host_buffer, page_table
from strata_vllm.worker import reads
from strata_vllm.worker.dram_copier import DramCopier
from strata_vllm.worker.worker import Worker
from tests.cuda import test_streams as checks
from tests.stand_in.controls import take_fault

pytestmark = pytest.mark.stand_in


def test_a_layer_that_does_not_wait_for_its_event(monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "wait", lambda self, event: None)
    with pytest.raises(AssertionError, match="wrong KV"):
        checks.check_a_layer_waits_for_its_copy()


def test_a_save_that_does_not_wait_for_its_event(monkeypatch):
    start = Worker._start
    monkeypatch.setattr(Worker, "_start", lambda self, jobs, computed: start(self, jobs, None))
    with pytest.raises(AssertionError, match="wrong KV"):
        checks.check_a_save_waits_for_its_step()


def test_a_reading_thread_with_no_context(monkeypatch, tmp_path):
    start, no_device = reads.start_thread, open_device("cpu", 0)
    monkeypatch.setattr(reads, "start_thread", lambda name, _, work: start(name, no_device, work))
    with pytest.raises(AssertionError, match="gds_refused"):
        checks.check_chunks_outnumber_buffers(tmp_path, "gds")


def test_a_buffer_that_is_used_again_before_its_copy_has_ended(monkeypatch, tmp_path):
    start = DramCopier._start

    def start_and_release(self, pieces):
        start(self, pieces)
        for piece in pieces:
            piece._release()

    monkeypatch.setattr(DramCopier, "_start", start_and_release)
    with pytest.raises(AssertionError, match="bad_checksum"):
        checks.check_chunks_outnumber_buffers(tmp_path)


@pytest.mark.parametrize("io", ["posix", "gds"])
def test_a_wrong_ordinal(monkeypatch, tmp_path, io):
    monkeypatch.setattr(rig, "open_device", lambda kind, index: open_device(kind, 0))
    with pytest.raises(AssertionError, match="device"):
        checks.check_chunks_outnumber_buffers(tmp_path, io, gpu=1)
    assert "another GPU" in take_fault()


@pytest.mark.parametrize("by_kernel", [False, True])
@pytest.mark.parametrize("pinned_bytes", [0, 4096], ids=["unpinned", "past the end"])
def test_host_memory_that_is_not_pinned(by_kernel, pinned_bytes):
    device, source = open_device("cuda", 0), host_buffer(8192)
    target = torch.empty(8192, dtype=torch.uint8, device="cuda")
    pages = page_table(source.address, target.data_ptr(), 8192)
    with contextlib.ExitStack() as cleanup, device.current():
        if pinned_bytes:
            assert device.pin(source.address, pinned_bytes)
            cleanup.callback(device.unpin, source.address)
        stream = device.stream()
        cleanup.callback(torch.cuda.set_stream, torch.cuda.current_stream())  # `copy` changes it
        with pytest.raises(RuntimeError, match="illegal memory access"):
            if by_kernel:
                stream.checksum(pages)
            else:
                stream.copy(pages, to_gpu=True)
                stream.record().synchronize()
    assert "neither allocated nor pinned" in take_fault()


def test_gpu_memory_that_has_been_freed():
    with (device := open_device("cuda", 0)).current():
        memory = driver.GpuMemory(4096)
        memory.free()
        with pytest.raises(RuntimeError, match="illegal memory access"):
            device.stream().checksum(page_table(memory.address, 0, 4096))
    assert "neither allocated nor pinned" in take_fault()
