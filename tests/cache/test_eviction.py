"""What leaves when a tier is full, under the rules that all policies share."""

import pytest

from strata_vllm.cache.policies.flat import FlatPolicy
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.cache.policies.tiered import TieredPolicy
from tests.cache.driver import Cache, fresh


@pytest.fixture(params=[LruPolicy, FlatPolicy, TieredPolicy])
def policy(request):
    return request.param


@pytest.fixture(params=["dram", "disk"])
def tier(request):
    return request.param


@pytest.fixture
def cache(policy, tier):
    """Room for six blocks, in one tier."""
    return Cache(policy=policy, **{tier: 6})


def stored(cache, *prompts):
    return cache.tiers(*prompts).replace("M", "x").replace("D", "x")


def test_the_least_recently_used_prompt_leaves_tail_first(cache, tier):
    first, second = cache.serve(fresh(3)), cache.serve(fresh(3))
    cache.serve(first)
    assert stored(cache, first, second, cache.serve(fresh(2))) == "xxx x.. xx"
    assert cache.counted("evicted_blocks") == {tier: 2}
    assert cache.counted("dropped_blocks") == {}


def test_a_branch_keeps_only_the_head_that_it_shares(cache):
    first, second = cache.serve(fresh(3)), cache.serve(fresh(3))
    branch = cache.serve(fresh(3, first[:1]))
    assert stored(cache, first, second, branch) == "x.. xx. xxxx"


def test_a_prompt_that_waited_counts_as_used_when_it_is_admitted(cache):
    waited = cache.serve(fresh(3))
    request = cache.arrive(waited)
    passed = cache.serve(fresh(3))
    cache.manager.on_admitted(request)
    cache.serve(fresh(3))
    assert stored(cache, waited, passed) == "xxx ..."


def test_a_preempted_request_does_not_count_again(cache):
    cache.save(preempted := cache.admit(fresh(3)))
    later = cache.serve(fresh(3))
    cache.manager.on_admitted(preempted)
    cache.serve(fresh(3))
    assert stored(cache, preempted.hashes, later) == "... xxx"


def test_a_request_counts_one_hit_and_none_after_a_later_request(cache):
    prompt = cache.serve(fresh(1))
    extent, earlier, later = cache.extent(prompt), cache.admit(prompt), cache.admit(prompt)
    for request in (later, earlier):
        cache.manager.touch(request, [extent])
    assert (extent.hits, extent.used_at) == (2, later.arrived_at)


def test_a_head_is_not_evicted_for_its_own_tail(cache):
    assert stored(cache, cache.serve(fresh(8))) == "xxxxxx.."


def test_a_head_stays_for_its_tail_when_a_later_request_has_taken_it(cache):
    prompt = fresh(7)
    first = cache.admit(prompt)
    for block in range(6):
        cache.finish(cache.reserve(first, block, block + 1))
    cache.admit(prompt)
    assert cache.reserve(first, 6, 7) is None


def test_a_window_is_not_evicted_for_the_block_that_follows_it():
    cache = Cache(2, window=1)
    request = cache.admit(fresh(2))
    for group in (0, 1):
        cache.finish(cache.reserve(request, 0, 1, group))
    assert cache.reserve(request, 1, 2) is None


def test_a_prefix_that_many_share_is_evicted_apart_from_its_last_user():
    cache, head = Cache(100, 0, TieredPolicy), fresh(2)
    for _ in range(8):
        cache.save(request := cache.admit(fresh(2, head)))
    groups = [cache.extent(request.hashes, block).eviction_group for block in range(4)]
    assert groups == [request.eviction_group.shared] * 2 + [request.eviction_group] * 2


def test_a_tail_makes_room_for_its_own_head():
    cache, prompt = Cache(2), fresh(3)
    request = cache.admit(prompt)
    for block in (1, 2, 0):
        cache.finish(cache.reserve(request, block, block + 1))
    assert cache.tiers(prompt) == "MM."


def test_what_a_job_uses_stays_until_its_last_pin_goes(cache):
    pinned, other = cache.serve(fresh(1)), cache.serve(fresh(5))
    extent = cache.extent(pinned)
    for change in (cache.manager.pin, cache.manager.pin, cache.manager.unpin):
        change(extent)
    cache.serve(fresh(1))
    assert stored(cache, pinned, other) == "x xxxx."
    cache.manager.unpin(extent)
    cache.serve(fresh(1))
    assert stored(cache, pinned, other) == ". xxxx."


def test_whole_extents_leave_and_no_more_than_needed(policy, tier):
    cache = Cache(policy=policy, extent=3, **{tier: 9})
    old = cache.serve(fresh(9))
    cache.serve(fresh(2))
    assert stored(cache, old) == "xxxxxx..."
    cache.serve(fresh(1))
    assert stored(cache, old) == "xxxxxx..."
    assert cache.counted("evicted_blocks") == {tier: 3}


def test_each_tier_evicts_its_own_copy():
    cache = Cache(2, 4)
    prompts = [cache.serve(fresh(2)) for _ in range(3)]
    assert cache.tiers(*prompts) == ".. DD BB"
    assert cache.counted("evicted_blocks") == {"dram": 4, "disk": 2}
    assert cache.counted("dropped_blocks") == {}


def test_a_copy_in_dram_outlives_its_evicted_file():
    cache = Cache(4, 2)
    assert cache.tiers(cache.serve(fresh(2)), cache.serve(fresh(2))) == "MM BB"


def test_dram_drops_unwritten_blocks_when_the_disk_is_behind():
    cache = Cache(2, 8, extent=2)
    prompts = [cache.serve(fresh(2), writes=False) for _ in range(2)]
    assert cache.counted("dropped_blocks") == {"disk_behind": 2}
    assert (cache.write_all(), cache.tiers(*prompts)) == (prompts[1], ".. BB")


def test_a_second_copy_displaces_only_another_second_copy():
    cache, cold = Cache(1, 8), fresh(1)
    cache.find_file(cold)
    unwritten = cache.serve(fresh(1), writes=False)
    assert cache.manager.reserve_dram(cache.extent(cold), 1, None) is None
    cache.write_all()
    cache.finish(cache.manager.reserve_dram(cache.extent(cold), 1, None))
    assert cache.tiers(cold, unwritten) == "B D"


def test_a_second_copy_does_not_displace_the_rest_of_its_prompt():
    cache, prompt = Cache(1, 8), fresh(2)
    cache.find_file(prompt[:1])
    cache.find_file(prompt, 1)
    request = cache.admit(prompt)
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt, 1), 1, request))
    assert cache.manager.reserve_dram(cache.extent(prompt, 0), 1, request) is None


def test_a_partial_copy_is_not_its_own_victim():
    cache, prompt = Cache(2, 8), fresh(2)
    cache.find_file(prompt)
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt), 1, None))
    other = cache.serve(fresh(1))
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt), 1, None))
    assert cache.tiers(prompt, other) == "BB D"


def test_a_prefetch_evicts_another_prompt_s_head():
    cache, prompt = Cache(1, 8), fresh(2)
    other = cache.serve(fresh(1))
    cache.find_file(prompt, 1)
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt, 1), 1, None))
    assert cache.tiers(other, prompt) == "D .B"


def test_flat_fills_dram_and_then_the_disk_and_copies_nothing():
    cache = Cache(2, 4, FlatPolicy)
    prompt = cache.serve(cache.serve(fresh(4)))
    cache.manager.on_shutdown()
    assert (cache.write_all(), cache.tiers(prompt)) == ([], "MMDD")
    assert not (cache.policy.promotes(cache.extent(prompt, 2)) or cache.policy.prefetches)


def test_flat_frees_the_idlest_conversation_tail_first_across_both_tiers():
    cache = Cache(2, 4, FlatPolicy)
    first, second = cache.serve(fresh(3)), cache.serve(fresh(3))
    third = cache.serve(fresh(2))
    assert cache.tiers(first, second, third) == "M.. DDD DM"
    assert cache.counted("dropped_blocks") == {}


def test_lru_copies_every_disk_hit_to_dram():
    cache, prompt = Cache(2, 2), fresh(1)
    cache.find_file(prompt)
    assert cache.policy.promotes(cache.extent(prompt))
