"""Extents that no hit can reach, once an earlier one or a window has left every tier."""

import random

import pytest

from strata_vllm.cache.engine import CacheGroup, EngineConfig, HashedRequest
from strata_vllm.cache.extent import DISK, EvictionGroup, Extent
from strata_vllm.cache.index import Index
from strata_vllm.cache.policies.flat import FlatPolicy
from strata_vllm.cache.unreachable import unreachable_extents
from tests.cache.driver import Cache, fresh


def head_in_dram(disk, blocks=3, **options):
    """A prompt whose first block is in DRAM and not yet written, and whose rest is on disk."""
    cache = Cache(1, disk, **options)
    prompt = cache.serve(fresh(blocks), writes=False)
    assert cache.tiers(prompt) == "M" + "D" * (blocks - 1)
    return cache, prompt


def evict_dram(cache):
    cache.serve(fresh(1), writes=False)


def test_a_tail_goes_with_its_head():
    cache, prompt = head_in_dram(disk=2)
    names = {cache.extent(prompt, block).name for block in (1, 2)}
    evict_dram(cache)
    assert (cache.tiers(prompt), cache.used(), set(cache.deletes())) == ("...", (1, 0), names)
    assert cache.counted("dropped_blocks") == {"disk_behind": 1, "stranded": 2}


def test_a_tail_stays_if_its_head_was_lost_only_to_a_slow_disk():
    cache, prompt = head_in_dram(disk=3)
    evict_dram(cache)
    assert (cache.tiers(prompt), cache.deletes()) == (".DD", {})


def test_a_tail_goes_with_a_head_that_the_write_gate_turned_down():
    cache, prompt = head_in_dram(disk=3)
    cache.extent(prompt).eviction_group.worth_writing = False
    evict_dram(cache)
    assert cache.counted("dropped_blocks") == {"write_gate": 1, "stranded": 2}


def test_a_tail_stays_while_a_drive_is_offline():
    cache, prompt = head_in_dram(disk=2)
    cache.set_online(False, drive=1)
    evict_dram(cache)
    assert cache.tiers(prompt) == ".DD"


def test_a_tail_stays_if_a_replica_s_file_holds_its_head():
    cache, prompt = head_in_dram(disk=2)
    cache.find_file(prompt[:2])
    evict_dram(cache)
    assert cache.tiers(prompt) == "DDD"


def test_a_tail_stays_up_to_the_last_extent_in_use():
    cache, prompt = head_in_dram(disk=3, blocks=4)
    cache.manager.pin(extent := cache.extent(prompt, 2))
    evict_dram(cache)
    cache.manager.unpin(extent)
    assert cache.tiers(prompt) == ".DD."


def test_a_tail_that_is_being_written_goes_when_its_write_ends():
    cache, prompt = Cache(1, 3, extent=2), fresh(3)
    cache.serve(prompt, writes=False)
    (write,) = cache.manager.reserve_writes()
    cache.serve(fresh(2))
    assert cache.tiers(prompt) == "..M"
    cache.finish(write)
    assert (cache.tiers(prompt), cache.used()) == ("...", (0, 2))


def test_a_tail_that_is_being_written_from_the_gpu_goes_when_its_write_ends():
    cache, prompt = Cache(0, 3, extent=2), fresh(3)
    request = cache.admit(prompt)
    cache.finish(cache.reserve(request, 0, 2))
    write = cache.reserve(request, 2, 3)
    cache.serve(fresh(2))
    cache.finish(write)
    assert (cache.tiers(prompt), cache.used()) == ("...", (0, 2))


def test_a_tail_in_dram_goes_with_a_head_on_disk():
    cache, prompt = Cache(1, 2, extent=2), fresh(3)
    cache.serve(prompt, writes=False)
    name = cache.extent(prompt).name
    assert cache.tiers(prompt) == "DDM"
    cache.serve(fresh(2))
    assert (cache.tiers(prompt), cache.used(), list(cache.deletes())) == ("...", (0, 2), [name])


def test_a_tail_stays_when_its_head_s_file_is_lost():
    cache = Cache(0, 8)
    prompt = cache.serve(fresh(3))
    cache.lose_file(cache.extent(prompt).name)
    assert cache.tiers(prompt) == ".DD"


def test_found_files_are_not_taken_for_one_prefix():
    cache, old, other = Cache(0, 2), fresh(1), fresh(2)
    cache.find_file(old, used_at=1)
    cache.find_file(other, 1, used_at=2)
    cache.serve(fresh(1))
    assert cache.tiers(old, other) == ". .D"


def test_a_lost_window_cuts_a_conversation_back_to_the_window_before():
    cache = Cache(0, 20, window=2)
    talk = cache.serve(fresh(3, cache.serve(fresh(3))))
    assert cache.tiers(talk, group=1) == ".DD.DD"
    cache.lose_file(cache.extent(talk, 4, group=1).name)
    assert (cache.tiers(talk), cache.tiers(talk, group=1)) == ("DDD...", ".DD...")


def test_a_window_that_starts_in_another_request_s_blocks_is_taken_to_be_whole():
    cache = Cache(0, 20, window=3)
    talk = cache.serve(fresh(1, cache.serve(fresh(5))))
    cache.manager.touch(cache.admit([]), [cache.extent(talk, block) for block in range(4)])
    cache.lose_file(cache.extent(talk, 5, group=1).name)
    assert (cache.tiers(talk), cache.tiers(talk, group=1)) == ("DDDDD.", "..DDD.")


@pytest.mark.parametrize(("sizes", "tier"), [((4, 1), "dram"), ((0, 4), "disk")])
def test_a_victim_that_an_earlier_one_stranded_is_counted_once(sizes, tier):
    cache = Cache(*sizes, FlatPolicy, window=1)
    old = cache.serve(fresh(3))
    cache.finish(cache.reserve(cache.admit(fresh(3))))
    assert (cache.tiers(old), sum(cache.used())) == ("...", 3)
    assert cache.counted("evicted_blocks") == {tier: 1}
    assert cache.counted("dropped_blocks") == {"stranded": 3}


FULL = CacheGroup(0, 2, 1)
WINDOW = CacheGroup(1, 2, 1, skipped_tokens=lambda tokens: max(0, tokens - 5))
STATE = CacheGroup(2, 4, 2, skipped_tokens=lambda tokens: max(0, tokens - 1))


def is_past(extent, tokens):
    """Full attention is of use if its first block is, and a window only if its last is."""
    block = extent.start + (0 if extent.group.full_attention else len(extent.keys) - 1)
    return block * extent.group.block_tokens >= tokens


@pytest.mark.parametrize("groups", [[FULL], [FULL, WINDOW], [FULL, WINDOW, STATE]], ids=len)
def test_what_goes_is_what_lies_past_the_longest_hit(groups):
    rng, tokens = random.Random(0), 32
    engine = EngineConfig(groups, 4 if groups[1:] else 2, 100, 100)
    for _ in range(150):
        index, request, extents = Index(engine), HashedRequest(fresh(16), tokens), []
        for group in groups:
            keys, start = [request.key(group, b) for b in range(tokens // group.block_tokens)], 0
            while part := keys[start : start + rng.randint(1, 3)]:
                if group.full_attention or rng.random() < 0.7:
                    extents.append(Extent(group, start, part))
                start += len(part)
        lost, eviction_group = rng.choice(extents), EvictionGroup(0)
        for extent in extents:
            extent.eviction_group = eviction_group
            if extent is not lost:
                index.add(extent)
                eviction_group.members[DISK][extent] = None

        hit = index.match(request, 0, tokens).tokens
        past = {extent for extent in eviction_group.members[DISK] if is_past(extent, hit)}
        assert set(unreachable_extents(lost, index, engine)) == past
