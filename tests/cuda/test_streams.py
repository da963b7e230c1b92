"""Order on the GPU: what waits for what, and which engine moves the bytes."""

import numpy as np
import pytest
import torch

from harness import on_stand_in
from harness.rig import Rig, load, reads_of, save
from strata_vllm.config import MIB
from strata_vllm.device import cuda, host, open_device
from strata_vllm.device.pages import page_table
from strata_vllm.protocol import Copy
from tests.stand_in import controls
from tests.worker.test_worker import SMALL_WINDOW, digest, fill, pages, succeeded

pytestmark = pytest.mark.cuda

KIB = 1 << 10
BUSY_S = 0.2


def keep_busy(stream):
    """Queues a kernel that lasts for at least BUSY_S."""
    if on_stand_in():
        controls.library().stand_in_keep_busy(stream.cuda_stream, BUSY_S)
    else:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(int(BUSY_S * 3e9))


def loading_stream(rig):
    return rig.worker._loader._stream._stream


def check_a_save_waits_for_its_step(page=4096):
    with Rig([[page]], blocks=2, slots=1) as rig:
        nines = torch.full((page,), 9, dtype=torch.uint8, pin_memory=True)
        keep_busy(torch.cuda.current_stream())
        rig.kv[0][0][0].copy_(nines, non_blocking=True)
        rig.run(save([0], [0]))
        rig.run(load([Copy(0, [0], [1])]))
        assert pages(rig, [1]) == [digest(bytes([9]) * page)], "wrong KV"


def check_a_layer_waits_for_its_copy(page=MIB, blocks=1):
    sources, targets = list(range(blocks)), list(range(blocks, 2 * blocks))
    with Rig([[page] * 4], 2 * blocks, slots=blocks) as rig:
        expected = fill(rig, sources)
        rig.run(save(sources, sources))
        keep_busy(loading_stream(rig))
        rig.start(load([Copy(0, sources, targets)], layerwise=True))
        rig.worker.wait_for_layer_load(3)
        seen = pages(rig, targets)
        rig.finish()
        assert seen == expected, "wrong KV"


def check_chunks_outnumber_buffers(folder, io="posix", gpu=0):
    """A held-up stream keeps its buffers, while the drive could fill them again."""
    sources, targets = [0, 1, 2, 3], [4, 5, 6, 7]
    settings = SMALL_WINDOW | {"io": io, "staging_size": "2MiB"}
    with Rig([[144 * KIB] * 3], 8, 0, folder, settings, gpu) as rig:
        expected = fill(rig, sources)
        written = rig.run(*(writes := rig.writes(sources)))
        keep_busy(loading_stream(rig))
        report = rig.run(load(reads=reads_of(writes, targets))).aggregate(written)
        assert succeeded(report), [label for name, label in report.counts if name == "errors"]
        assert pages(rig, targets) == expected, "wrong KV"


@pytest.mark.parametrize("page", [4096, 256 * KIB])
def test_a_save_waits_for_a_slow_kernel_that_writes_its_block(page):
    check_a_save_waits_for_its_step(page)


@pytest.mark.parametrize(("page", "blocks"), [(MIB, 1), (4096, 16)], ids=["DMA", "kernel"])
def test_a_layer_waits_for_a_slow_copy(page, blocks):
    check_a_layer_waits_for_its_copy(page, blocks)


@pytest.mark.parametrize("io", ["posix", "auto"])
def test_a_buffer_is_used_again_only_once_its_copy_has_ended(tmp_path, io):
    check_chunks_outnumber_buffers(tmp_path, io, gpu=torch.cuda.device_count() - 1)


def test_the_stall_is_the_time_that_the_gpu_waited():
    with Rig([[64 * KIB] * 4], blocks=2, slots=1) as rig:
        rig.run(save([0], [0]))
        keep_busy(loading_stream(rig))
        began = rig.device.mark(timing=True)
        rig.start(load([Copy(0, [0], [1])], layerwise=True))
        rig.worker.wait_for_all_layers()
        (ended := rig.device.mark(timing=True)).synchronize()
        stall_s = rig.finish().counts["stall_seconds", ""]
    assert BUSY_S / 4 < stall_s <= began.elapsed_time(ended) / 1e3


def test_no_stream_is_shared_with_another_or_with_torch_s_pool():
    device = open_device("cuda", 0)
    streams = [device.stream() for _ in range(40)]
    pooled = {torch.cuda.Stream(0, priority).cuda_stream for priority in (0, -1) * 32}
    assert len({stream.handle for stream in streams} - pooled) == 40


@pytest.mark.parametrize("layerwise", [False, True])
def test_more_pages_than_a_stream_s_table_holds(monkeypatch, layerwise):
    monkeypatch.setattr(cuda, "_TABLE_WORDS", 4 * 16)
    source = torch.randint(256, (40, 64), dtype=torch.uint8).pin_memory()
    target = torch.zeros((40, 64), dtype=torch.uint8, device="cuda")
    rows, device = 64 * np.arange(40), open_device("cuda", 0)
    table = page_table(source.data_ptr() + rows, target.data_ptr() + rows, 64)
    torch.cuda.synchronize()
    with device.current():
        stream = device.stream()
        if layerwise:
            stream.copy(table, to_gpu=True, layerwise=True)
            stream.record().synchronize()
        else:
            expected = host.copy_pages(page_table(table[0], 0, 64))
            assert stream.checksum(table).tolist() == expected.tolist()
    assert torch.equal(target.cpu(), source)


@pytest.mark.stand_in
def test_only_a_step_s_small_pages_take_sms_to_cross_the_link(tmp_path):
    blocks = list(range(16))
    with Rig([[4096] * 2], 16, 16, tmp_path, {"io": "posix"}) as rig:

        def driver_calls(*jobs):
            with controls.counted() as counts:
                assert succeeded(rig.run(*jobs))
                return counts.launches, counts.batches, counts.batches_in_any_order

        assert driver_calls(save(blocks, blocks)) == (0, 1, 0)
        assert driver_calls(*rig.writes(blocks)) == (0, 1, 0)
        assert driver_calls(load([Copy(0, blocks, blocks)])) == (0, 1, 1)
        assert driver_calls(load([Copy(0, blocks, blocks)], layerwise=True)) == (2, 0, 0)
        assert driver_calls(load([Copy(0, [0], [0])], layerwise=True)) == (0, 2, 2)
