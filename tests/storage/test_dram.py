import pytest

from strata_vllm.config import ConfigError
from strata_vllm.device.cpu import CpuDevice
from strata_vllm.storage.dram import PinnedMemory

MIB = 1 << 20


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
