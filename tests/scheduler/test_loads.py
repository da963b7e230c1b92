"""What a hit loads, what it counts, and how its load ends."""

import pytest

from strata_vllm.protocol import FileDeleted, JobResult
from strata_vllm.scheduler.request import (
    DECODING,
    FINISHED,
    LOADING,
    PREFILLING,
    WAITING,
    WaitForCache,
)
from tests.scheduler.engine import BLOCK, Engine, sliding_window


def half_in_dram():
    """All of "abcdefgh" is on disk, and "abcdef" in DRAM too."""
    engine = Engine().with_files("abcdefgh")
    engine.serve("abcdef")
    return engine.with_dram()


@pytest.mark.parametrize(
    ("local", "sources"), [(0, ("abcdef", "gh")), (5, ("f", "gh")), (7, ("", "h"))]
)
def test_a_load_takes_what_the_gpu_lacks_from_dram_first(local, sources):
    engine = half_in_dram()
    engine.start("abcdefghi", local)
    (load,) = engine.step().jobs
    assert engine.sources(load) == sources
    engine.end(load)


def test_a_hit_leaves_one_token_to_compute():
    engine = Engine().with_dram("abcd")
    assert (engine.hit("abcd"), engine.hit("abcd", extra_tokens=0)) == (4, 3)


def test_tokens_are_counted_by_the_tier_that_served_them():
    engine = half_in_dram()
    request = engine.add("abcdefghi")
    offer = engine.ask(request, local=1)
    hits = engine.planner.update_state_after_alloc(request, offer, 9 * BLOCK + 1, offer.tokens)
    assert hits == {"dram": 5 * BLOCK, "disk": 2 * BLOCK}
    assert engine.counts == {
        ("lookup_tokens", ""): 8 * BLOCK + 1,
        ("hit_tokens", "dram"): 5 * BLOCK,
        ("hit_tokens", "disk"): 2 * BLOCK,
    }


@pytest.mark.parametrize(("taken", "loaded"), [(0, []), (3, [("", "abc")])])
def test_vllm_may_take_less_than_the_offer(taken, loaded):
    engine = Engine().with_files("abcdef")
    request = engine.add("abcdef")
    engine.planner.update_state_after_alloc(request, engine.ask(request), 6 * BLOCK, taken * BLOCK)
    assert [engine.sources(load) for load in engine.step().jobs] == loaded
    assert request.state is (LOADING if taken else PREFILLING)


def test_a_cut_hit_loads_no_window_that_is_still_being_saved():
    engine = Engine(sliding_window(1)).with_dram("abcdef")
    engine.compute(engine.start("abc"))
    request = engine.add("abcdef")
    with pytest.raises(AssertionError, match="where none can end"):
        engine.planner.update_state_after_alloc(request, engine.ask(request), 6 * BLOCK, 3 * BLOCK)


def test_a_request_that_may_not_load_gets_nothing_and_still_saves():
    engine = Engine().with_dram("abcd")
    assert engine.serve("abcdef", may_load=False) == 0
    assert engine.saved == ["ef"]


def test_a_request_loads_then_prefills_then_decodes():
    engine = Engine().with_files("ab")
    request = engine.start("abcd", extra_tokens=0)
    engine.settle()
    assert request.state is LOADING
    engine.run(request)
    engine.compute(request, 3)
    assert request.state is PREFILLING
    engine.compute(request, 4)
    engine.run(request)
    assert request.state is DECODING
    engine.finish(request)
    assert request.state is FINISHED
    assert not engine.planner.requests
    assert not any(plan.cancels for plan in engine.plans)


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_failed_load_sends_its_request_back_once_every_rank_has_ended(failing_rank):
    engine = Engine(ranks=2).with_files("abcd")
    request = engine.start("abcd")
    (load,) = engine.step().jobs
    engine.report(results=[JobResult(load.id, failed=failing_rank == 0)])
    assert request.state is LOADING and engine.planner.has_work
    engine.report(results=[JobResult(load.id, failed=failing_rank == 1)])
    assert request.state is WAITING and not engine.planner.has_work


def test_an_old_load_s_failure_leaves_the_request_s_next_load_alone():
    engine = Engine().with_files("abcd")
    request = engine.start("abcd")
    (old,) = engine.step().jobs
    engine.planner.on_preempted(request)
    engine.admit(request)
    engine.end(old, failed=True)
    assert request.state is LOADING


def test_an_abort_cancels_the_load_and_saves_none_of_its_blocks():
    engine = Engine().with_files("abcd")
    request = engine.start("abcd")
    (load,) = engine.step().jobs
    engine.finish(request)
    plan = engine.step()
    assert (plan.cancels, plan.jobs) == ([load.id], [])


def test_an_extent_is_not_evicted_until_its_load_has_ended():
    engine = Engine(dram=2, disk=0, layerwise="never").with_dram("ab")
    request = engine.start("ab")
    (load,) = engine.step().jobs
    engine.finish(request)
    engine.compute(engine.start("xy"))
    assert not engine.step().jobs
    assert engine.counts["dropped_blocks", "no_room"] == 2
    engine.end(load)
    assert (engine.serve("uv"), engine.serve("uv")) == (0, 2)


def test_a_load_has_a_deadline_that_follows_its_recompute():
    engine = Engine().with_files("abcd", "wxyz")
    engine.start("abcd")
    engine.measure(prefill=0.1)
    engine.start("wxyz")
    untimed, timed = engine.step().jobs
    assert 10 < untimed.timeout_s < 20
    assert timed.timeout_s == pytest.approx(10 + 2 * 40)


def test_a_request_waits_for_the_save_of_its_blocks():
    engine = Engine()
    engine.compute(engine.start("abcd"))
    request = engine.add("abcd")
    assert engine.admit(request) == WaitForCache()
    engine.settle()
    assert engine.admit(request).tokens == 4 * BLOCK


def test_a_request_takes_what_is_ready_once_a_save_is_overdue():
    engine = Engine().with_dram("abcd")
    engine.measure(prefill=1)
    engine.compute(engine.start("abcdefgh", local=4))
    request = engine.add("abcdefgh")
    for after_s in (0, 10, 11):
        engine.step(after_s)
        assert engine.admit(request, local=2) == WaitForCache()
    engine.step(after_s=2)  # past 10 s and twice the 6 s of recompute
    assert engine.admit(request, local=2).tokens == 2 * BLOCK


def test_a_preempted_request_may_wait_afresh():
    engine = Engine()
    engine.compute(engine.start("abcd"))
    request = engine.add("abcd")
    engine.admit(request)
    engine.step(after_s=100)
    assert engine.admit(request).tokens == 0
    engine.planner.on_preempted(request)
    assert engine.admit(request) == WaitForCache()


def test_a_deleted_file_is_not_offered():
    engine = Engine().with_files("abcdefgh")
    engine.report(file_events=[FileDeleted(list(engine.files)[1], 0, 0)])
    assert engine.hit("abcdefgh") == 4


def test_a_use_renews_the_files_and_their_place_in_the_eviction_order():
    engine = Engine(dram=0, disk=8).with_files("abcd", "efgh")
    engine.now += 0.25
    engine.add("abcd")
    assert len(engine.step().touches) == 4
    engine.serve("wxyz")
    assert sum(len(plan.deletes) for plan in engine.plans) == 4
    assert (engine.hit("abcd"), engine.hit("efgh")) == (4, 0)


def test_admission_counts_as_a_use():
    engine = Engine(dram=8, disk=0).with_dram("abcd")
    early = engine.add("abcd")
    engine.serve("efgh")
    engine.admit(early, local=4)
    engine.serve("wxyz")
    assert (engine.hit("abcd"), engine.hit("efgh")) == (4, 0)


def test_only_a_request_with_something_to_load_joins_vllm_s_queue_of_loads():
    engine = Engine().with_files("abcd")

    def may_load_async(text, **fields):
        return engine.planner.may_load_async(engine.add(text, **fields))

    assert not may_load_async("wxyz")
    assert not may_load_async("abcdef", may_load=False)
    engine.gpu.cache("abc")
    assert may_load_async("abcdef")
    engine.gpu.cache("abcd")
    assert not may_load_async("abcdef")


def test_a_request_whose_window_the_gpu_lacks_joins_the_queue_of_loads():
    engine = Engine(sliding_window(2)).with_files("abcd")
    engine.gpu.cache("abcd")
    assert engine.planner.may_load_async(engine.add("abcd"))


def test_no_request_joins_the_queue_of_loads_if_all_are_layerwise():
    engine = Engine(layerwise="always").with_files("abcd")
    assert not engine.planner.may_load_async(engine.add("abcd"))
