"""The CUDA device. The worker's tests run on it too wherever there is a GPU."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from harness import has_gpu
from harness.rig import Rig, load, save
from strata_vllm.config import ConfigError
from strata_vllm.device import cuda, host
from strata_vllm.device.cpu import CpuDevice
from strata_vllm.device.pages import host_buffer, page_table
from strata_vllm.protocol import Copy
from strata_vllm.storage.dram import PinnedMemory

MIB = 1 << 20
SLOW_CYCLES = 200_000_000


class Ceiling(CpuDevice):
    def __init__(self, each, total=1 << 40):
        self.each, self.total, self.pinned = each, total, {}

    def pin(self, address, size):
        if size > self.each or sum(self.pinned.values()) + size > self.total:
            return False
        self.pinned[address] = size
        return True

    def unpin(self, address):
        del self.pinned[address]


def test_a_pool_is_pinned_in_pieces_that_the_driver_takes():
    device = Ceiling(each=64 * MIB)
    pool = PinnedMemory(device, 85, 3 * MIB)
    assert sum(device.pinned.values()) == len(pool.buffer.data) == 255 * MIB
    assert all(size % (3 * MIB) == 0 for size in device.pinned.values())
    pool.close()
    assert not device.pinned


def test_a_pool_that_cannot_be_pinned_is_refused_whole():
    device = Ceiling(each=64 * MIB, total=100 * MIB)
    with pytest.raises(ConfigError, match="pin only 100 MiB of 256 MiB: lower dram_size"):
        PinnedMemory(device, 256, MIB)
    assert not device.pinned


@pytest.mark.skipif(has_gpu(), reason="the real device is tested")
@pytest.mark.parametrize("page", [4096, cuda.DMA_MIN_PAGE_BYTES])
def test_the_cuda_stream_s_own_logic_with_the_driver_stood_in_for(page, monkeypatch):
    batches = []

    def swap_blocks_batch(*rows):
        assert all(row.dtype == torch.int64 and row.is_contiguous() for row in rows)
        batches.append(len(rows[0]))
        for source, target, size in zip(*(row.tolist() for row in rows), strict=True):
            ctypes.memmove(target, source, size)

    monkeypatch.setattr(cuda, "_custom_ops", SimpleNamespace(swap_blocks_batch=swap_blocks_batch))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    stand_in = mock.Mock(stream=contextlib.nullcontext)
    stand_in.Stream.return_value.device = "cpu"
    monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=stand_in, from_numpy=torch.from_numpy))
    source, target = host_buffer(3 * page), host_buffer(3 * page)
    source.data[:] = np.random.default_rng(0).integers(256, size=3 * page)
    pages = page_table(
        source.address + page * np.arange(3), target.address + page * np.arange(3), page
    )
    stream = cuda.CudaDevice(0).stream()
    stream.copy(pages)
    assert (target.data == source.data).all()
    assert batches == ([3] if page >= cuda.DMA_MIN_PAGE_BYTES else [])
    assert stream.checksum(pages).tolist() == host.copy_pages(pages).tolist()


@pytest.mark.cuda
@pytest.mark.parametrize("page", [4096, 256 << 10])
def test_a_save_waits_for_a_slow_kernel_that_writes_its_block(page):
    with Rig([[page]], blocks=2, slots=1) as rig:
        torch.cuda._sleep(SLOW_CYCLES)
        rig.kv[0][0][0] = 9
        rig.run(save([0], [0]))
        rig.run(load([Copy(0, [0], [1])]))
        assert rig.kv[0][0][1].eq(9).all()


@pytest.mark.cuda
def test_a_layer_waits_for_a_slow_copy():
    with Rig([[MIB] * 4], blocks=2, slots=1) as rig:
        rig.kv[0][3][0] = 9
        rig.run(save([0], [0]))
        with rig.worker._layerwise._stream._current():
            torch.cuda._sleep(SLOW_CYCLES)
        rig.start(load([Copy(0, [0], [1])], layerwise=True))
        rig.worker.fence(3)
        seen = rig.kv[0][3][1].clone()
        rig.finish()
        assert seen.eq(9).all()
