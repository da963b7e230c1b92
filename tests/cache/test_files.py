"""What the cache makes of the workers' file events, and what it asks them to delete and touch."""

import math

import pytest

from strata_vllm.protocol import FileCorrupt
from tests.cache.driver import Cache, fresh


def test_a_file_counts_once_every_shard_is_on_some_drive():
    cache, prompt = Cache(0, 8, shards=3), fresh(2)
    for shard, drive in [(0, 0), (0, 1), (2, 2)]:
        name = cache.find_file(prompt, shard=shard, drive=drive)
    assert (cache.tiers(prompt), cache.used(), cache.manager.extents) == ("..", (0, 0), {})
    cache.find_file(prompt, shard=1, drive=1)
    assert (cache.tiers(prompt), cache.used()) == ("DD", (0, 2))

    cache.lose_file(name, shard=0, drive=0)
    assert cache.tiers(prompt) == "DD"
    cache.lose_file(name, shard=0, drive=1)
    assert (cache.tiers(prompt), cache.used(), cache.manager.extents) == ("..", (0, 0), {})
    cache.find_file(prompt, shard=0)
    assert cache.tiers(prompt) == "DD"


def test_repeated_and_unknown_events_change_nothing():
    cache, prompt = Cache(0, 8), fresh(2)
    cache.find_file(prompt)
    cache.find_file(prompt)
    cache.lose_file("unknown")
    assert (cache.tiers(prompt), cache.used(), cache.deletes()) == ("DD", (0, 2), {})


@pytest.mark.parametrize(("blocks_in_dram", "left"), [(1, ".."), (2, "MM")])
def test_only_a_whole_copy_in_dram_outlives_its_file(blocks_in_dram, left):
    cache, prompt = Cache(8, 8), fresh(2)
    name = cache.find_file(prompt)
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt), blocks_in_dram, None))
    cache.lose_file(name)
    assert (cache.tiers(prompt), cache.used()) == (left, (left.count("M"), 0))


def test_a_corrupt_file_is_deleted_however_lately_it_was_used():
    cache, prompt = Cache(0, 8), fresh(2)
    name = cache.find_file(prompt)
    cache.manager.on_file_event(FileCorrupt(name), cache.now)
    assert (cache.tiers(prompt), cache.deletes()) == ("..", {name: math.inf})


def test_an_evicted_file_is_deleted_once_unless_a_replica_has_used_it_since():
    cache = Cache(0, 1)
    name = cache.find_file(fresh(1), used_at=500)
    cache.serve(fresh(1))
    assert (cache.deletes(), cache.deletes()) == ({name: 500}, {})


def test_a_hit_touches_its_files_so_that_their_times_put_tails_first():
    cache = Cache(8, 8)
    prompt = cache.serve(fresh(1, cache.serve(fresh(2))), writes=False)
    cache.manager.take_file_changes()
    request = cache.arrive(prompt)
    _, touches = cache.manager.take_file_changes()
    head, tail = (touches.pop(cache.extent(prompt, block).name) for block in (0, 1))
    assert request.arrived_at == head > tail > head - 0.01
    assert (touches, cache.manager.take_file_changes()) == ({}, ({}, {}))


def test_a_new_file_has_the_time_of_its_request():
    cache = Cache(0, 8)
    prompt = cache.serve(fresh(2))
    assert cache.now == cache.extent(prompt, 0).used_at > cache.extent(prompt, 1).used_at
    assert cache.extent(prompt, 1).used_at > cache.now - 0.01


def test_found_files_leave_in_order_of_last_use():
    cache, prompts = Cache(0, 3), [fresh(1) for _ in range(3)]
    for prompt, used_at in zip(prompts, (20, 10, 30), strict=True):
        cache.find_file(prompt, used_at=used_at)
    cache.serve(fresh(1))
    assert cache.tiers(*prompts) == "D . D"


@pytest.mark.parametrize("admitted", [False, True])
def test_a_file_that_a_replica_writes_now_is_newer_than_what_came_before(admitted):
    cache, early, late = Cache(0, 3), fresh(1), fresh(1)
    own = cache.serve(fresh(1))
    if admitted:
        request = cache.arrive(own)
        cache.find_file(early)
        cache.manager.on_admitted(request)
    else:
        cache.find_file(early)
        cache.arrive(own)
    cache.find_file(late)
    cache.serve(fresh(2))
    assert cache.tiers(early, own, late) == ". . D"


@pytest.mark.parametrize(("later_s", "left"), [(0.0005, ". D"), (1, "D .")])
def test_a_replica_s_hit_renews_a_file_but_a_rounded_time_does_not(later_s, left):
    cache = Cache(0, 2)
    first, second = cache.serve(fresh(1)), cache.serve(fresh(1))
    cache.find_file(first, used_at=cache.extent(first).used_at + later_s)
    cache.serve(fresh(1))
    assert cache.tiers(first, second) == left


def test_a_file_that_a_worker_spared_is_deleted_by_its_new_time():
    cache, prompt = Cache(0, 1), fresh(1)
    for used_at in (500, 600):
        name = cache.find_file(prompt, used_at=used_at)
    cache.serve(fresh(1))
    assert cache.deletes() == {name: 600}


def test_a_file_from_the_future_is_erased_like_one_of_now():
    cache, prompt = Cache(8, 8), fresh(1)
    name = cache.find_file(prompt, used_at=cache.now + 3600)
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt), 1, None))
    cache.lose_file(name)
    cache.manager.erase(cache.now + 1)
    assert cache.tiers(prompt) == "."


def test_an_offline_drive_hides_its_files_and_loses_none():
    cache, prompts = Cache(0, 8, shards=2), [fresh(1) for _ in range(3)]
    for prompt, drives in zip(prompts, [(0,), (1,), (0, 1)], strict=True):
        cache.find_file(prompt, shard=0)
        for drive in drives:
            cache.find_file(prompt, shard=1, drive=drive)
    cache.set_online(False, shard=1, drive=1)
    assert (cache.tiers(*prompts), cache.used()) == ("D . D", (0, 3))
    cache.set_online(True, shard=1, drive=1)
    assert (cache.tiers(*prompts), cache.used(), cache.deletes()) == ("D D D", (0, 3), {})


def test_new_workers_start_with_their_drives_online():
    cache = Cache(0, 8)
    prompt = cache.serve(fresh(1))
    cache.set_online(False)
    cache.manager.on_handshake()
    assert cache.tiers(prompt) == "D"


def test_an_offline_file_keeps_its_place_in_the_eviction_order():
    cache, offline = Cache(0, 2), fresh(1)
    name = cache.find_file(offline, drive=1)
    online = cache.serve(fresh(1))
    cache.set_online(False, drive=1)
    cache.serve(fresh(1))
    cache.set_online(True, drive=1)
    assert (cache.tiers(offline, online), list(cache.deletes())) == (". D", [name])


def test_blocks_of_an_offline_file_are_stored_again_as_the_same_extent():
    cache = Cache(1, 2)
    prompt, other = cache.serve(fresh(1)), cache.serve(fresh(1))
    cache.set_online(False)
    cache.serve(prompt)
    assert (cache.tiers(prompt), cache.used()) == ("M", (1, 2))
    cache.set_online(True)
    cache.serve(fresh(1))
    assert cache.tiers(prompt, other) == "D ."


def test_blocks_of_an_offline_file_are_not_stored_again_while_a_job_has_it():
    cache, prompt = Cache(8, 8), fresh(2)
    cache.find_file(prompt)
    prefetch = cache.manager.reserve_dram(cache.extent(prompt), 1, None)
    cache.set_online(False)
    assert cache.reserve(cache.admit(prompt)) is None
    cache.finish(prefetch)
    assert cache.used() == (0, 2)
    assert cache.reserve(cache.admit(prompt))
