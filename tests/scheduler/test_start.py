"""What the planner makes of the ranks' handshakes."""

import gc
from dataclasses import replace

import pytest

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.config import GIB, MIB, Settings
from strata_vllm.protocol import DriveStatus, GroupSizes, Handshake
from strata_vllm.scheduler.planner import Planner
from tests.scheduler.engine import BLOCK, Engine, Gpu

SIZES = GroupSizes(
    block_bytes=MIB, disk_block_bytes=MIB, disk_extent_bytes=0, max_extent_blocks=999
)
RANK = Handshake(0, 0, slots=10_000, slot_bytes=MIB, disk_bytes=100 * GIB, groups={0: SIZES})


def start(*handshakes):
    group = CacheGroup(0, BLOCK)
    planner = Planner(Settings(), EngineConfig([group], BLOCK, 100, BLOCK), Gpu(100), [*handshakes])
    return planner.cache.usage.capacity, group


def test_the_smallest_rank_sets_the_capacity_and_a_replicated_rank_adds_none():
    second = replace(RANK, rank=1, shard=1, slots=100)
    copy = replace(RANK, rank=2, shard=None, disk_bytes=GIB)
    assert start(RANK, second, copy)[0] == (200 * MIB, GIB)


def test_a_block_takes_the_room_of_all_its_shards_and_the_time_of_the_largest():
    first = replace(RANK, groups={0: GroupSizes(100, 110, 7, 999)})
    second = replace(RANK, rank=1, shard=1, groups={0: GroupSizes(300, 330, 9, 999)})
    _, group = start(first, second)
    assert (group.block_bytes, group.disk_block_bytes, group.disk_extent_bytes) == (300, 440, 16)


@pytest.mark.parametrize(
    ("changes", "blocks"),
    [
        ({}, 256),
        ({"groups": {0: replace(SIZES, max_extent_blocks=10)}}, 10),
        ({"slots": 160}, 10),
        ({"slots": 0, "disk_bytes": 160 * MIB}, 10),
        ({"slots": 3}, 1),
    ],
)
def test_an_extent_fits_a_chunk_and_is_a_small_part_of_each_tier(changes, blocks):
    assert start(replace(RANK, **changes))[1].extent_blocks == blocks


def test_files_found_at_the_start_are_hit():
    engine = Engine(files_of=Engine().with_dram("abcd"))
    assert engine.serve("abcd") == 4


def test_files_found_at_the_start_leave_oldest_first():
    prompts = [chr(0x100 + number) for number in range(100)]
    earlier = Engine(dram=0).with_dram(*prompts)
    for age_s, file in enumerate(earlier.file_events):
        file.used_at -= age_s
    earlier.file_events.append(DriveStatus(0, 1, online=False))
    engine = Engine(dram=0, disk=100, files_of=earlier).with_dram("a")
    assert [engine.hit(text) for text in prompts[-2:]] == [1, 0]


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        Engine()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
