"""Requests that wait for another's load or prefill of the same blocks."""

import pytest

from strata_vllm.cache.engine import CacheGroup
from strata_vllm.protocol import BASE_MODEL, RankWeights
from strata_vllm.scheduler.request import Offer, WaitForLoad, WaitForPrefill
from tests.scheduler.engine import BLOCK, Engine


def test_a_follower_waits_until_its_leader_runs_and_is_counted_once():
    engine = Engine().with_files("abcd")
    leader, follower = engine.start("abcd"), engine.add("abcx")
    assert engine.admit(follower) == WaitForLoad(leader)
    engine.settle()
    assert engine.admit(follower) == WaitForLoad(leader)
    engine.run(leader)
    assert engine.admit(follower, local=3).tokens == 0
    engine.planner.on_preempted(follower)
    engine.admit(follower, local=3)
    assert engine.counts["coalesced_requests", ""] == 1


def test_a_wait_for_a_save_is_not_counted_as_coalescing():
    engine = Engine()
    engine.compute(engine.start("abcd"))
    engine.serve("abcd")
    assert not engine.counts["coalesced_requests", ""]


def test_a_follower_loads_for_itself_once_its_leader_is_gone():
    engine = Engine(dram=0).with_files("abcd")
    leader, follower = engine.start("abcd"), engine.add("abcd")
    engine.admit(follower)
    engine.finish(leader)
    assert engine.admit(follower).tokens == 4 * BLOCK


@pytest.mark.parametrize("files", [[], ["abcd"]])
def test_a_follower_waits_for_a_minute_at_most(files):
    engine = Engine().with_files(*files)
    leader, follower = engine.start("abcd"), engine.add("abcd")
    for after_s in (0, 30, 29):
        engine.step(after_s)
        assert engine.admit(follower).leader is leader
    engine.step(after_s=2)
    assert isinstance(engine.admit(follower), Offer)


@pytest.mark.parametrize("files", [[], ["abcd"]])
def test_coalescing_can_be_turned_off(files):
    engine = Engine(coalesce=False).with_files(*files)
    engine.start("abcd")
    assert engine.hit("abcd") == 4 * len(files)


@pytest.mark.parametrize("order", [1, -1])
def test_loads_of_different_parts_of_an_extent_run_together(order):
    engine = Engine().with_files("abcd")
    for text, local in [("ab", 0), ("abcd", 2)][::order]:
        engine.start(text, local)
    assert [len(load.reads) for load in engine.step().jobs] == [1, 1]


def test_one_leader_s_end_leaves_another_of_the_same_extent_leading():
    engine = Engine().with_files("abcd")
    head, tail = engine.start("ab"), engine.start("abcd", local=2)
    engine.finish(head)
    assert engine.ask(engine.add("abcd"), local=2) == WaitForLoad(tail)


@pytest.mark.parametrize("caching", [True, False])
def test_a_load_from_dram_is_waited_for_only_if_the_gpu_caches_it(caching):
    engine = Engine(prefix_caching=caching, layerwise="never").with_dram("abcd")
    leader = engine.start("abcd")
    assert (engine.ask(engine.add("abcd")) == WaitForLoad(leader)) == caching


def test_without_a_gpu_cache_a_follower_waits_for_a_load_from_disk():
    engine = Engine(prefix_caching=False).with_files("abcd")
    leader = engine.start("abcd")
    assert engine.ask(engine.add("abcd")) == WaitForLoad(leader)


def test_a_follower_waits_until_the_shared_blocks_are_computed():
    engine = Engine()
    engine.start("uvwxyz")
    leader, follower = engine.start("abcdefgh"), engine.add("abcdexyz")
    assert engine.admit(follower) == WaitForPrefill(leader, 5 * BLOCK)
    engine.compute(leader, 4)
    assert engine.admit(follower, local=4) == WaitForPrefill(leader, 5 * BLOCK)
    engine.compute(leader, 5)
    assert engine.admit(follower, local=5).tokens == 0
    assert engine.counts["coalesced_requests", ""] == 1


def test_a_request_that_is_still_loading_leads_for_what_it_will_compute():
    engine = Engine().with_files("ab")
    leader = engine.start("abcdef")
    assert engine.ask(engine.add("abcdef"), local=2) == WaitForPrefill(leader, 6 * BLOCK)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_follower_computes_for_itself_once_its_leader_is_preempted(prefix_caching):
    engine = Engine(prefix_caching=prefix_caching)
    leader, follower = engine.start("abcd"), engine.add("abcd")
    engine.admit(follower)
    engine.planner.on_preempted(leader)
    assert engine.admit(follower).tokens == 0


@pytest.mark.parametrize(
    ("text", "extra_tokens", "local", "shared"),
    [
        ("axyz", 1, 0, None),
        ("abyz", 1, 0, 2),
        ("abcz", 1, 2, None),
        ("abcdz", 1, 2, 4),
        ("abcdefgh", 1, 0, 6),
        ("abc", 0, 0, 2),
        ("ab", 0, 0, None),
        ("abcdefgh", 1, 5, None),
    ],
)
def test_only_a_long_prefix_that_the_follower_can_use_is_waited_for(
    text, extra_tokens, local, shared
):
    engine = Engine()
    leader = engine.start("abcdef")
    answer = engine.ask(engine.add(text, extra_tokens), local)
    assert answer == WaitForPrefill(leader, shared * BLOCK) if shared else answer.tokens == 0


def test_a_shared_prefix_ends_where_a_hit_can():
    engine = Engine([CacheGroup(0, 4 * BLOCK, hashes_per_block=4)])
    leader = engine.start("abcdefgh")
    assert engine.ask(engine.add("abcdefxy")) == WaitForPrefill(leader, 4 * BLOCK)
    assert engine.hit("abcxefgh") == 0


def test_a_follower_waits_for_a_second_leader_however_little_it_adds():
    engine = Engine()
    first, follower = engine.start("abcd"), engine.add("abcdefg")
    engine.admit(follower)
    engine.compute(first)
    second = engine.start("abcdex", local=4)
    assert engine.admit(follower, local=4) == WaitForPrefill(second, 5 * BLOCK)


def test_requests_of_different_adapters_do_not_coalesce():
    engine = Engine()
    engine.report(weights=[RankWeights(0, 0, {BASE_MODEL: b"", 1: b"adapter"})])
    engine.start("abcd")
    assert engine.hit("abcd", lora_id=1) == 0


def test_without_a_gpu_cache_a_follower_gets_the_prefill_through_dram():
    engine = Engine(prefix_caching=False)
    leader, follower = engine.start("abcdef", max_save_tokens=3 * BLOCK), engine.add("abcx")
    assert engine.hit("wxyz") == 0
    assert engine.hit("abcd") == 0  # the leader will not store that much
    assert engine.admit(follower) == WaitForPrefill(leader, 3 * BLOCK)
    engine.compute(leader)
    engine.settle()
    assert engine.admit(follower).tokens == 3 * BLOCK


def test_time_spent_short_of_gpu_blocks_does_not_use_up_the_wait_for_a_leader():
    engine = Engine()
    follower = engine.add("abcd")
    engine.planner.on_not_admitted(follower, engine.ask(follower))
    engine.step(after_s=100)
    leader = engine.start("abcd")
    assert engine.admit(follower).leader is leader
