"""Reads from disk to DRAM for requests that wait in vLLM's queue."""

import pytest

from strata_vllm.cache.extent import DRAM
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.config import MIB
from strata_vllm.protocol import FileDeleted
from strata_vllm.scheduler.request import WaitForCache
from tests.scheduler.engine import Engine, sliding_window


def test_a_queued_request_is_prefetched_once_and_loads_from_dram():
    engine = Engine().with_files("abcdefgh").with_dram("ab")
    request = engine.add("abcdefg")
    assert engine.prefetches(engine.step()) == ["cd", "efg"]
    assert all(job.timeout_s for job in engine.running)
    assert not engine.planner.prefetcher.queue
    assert engine.admit(request) == WaitForCache()
    engine.settle()
    engine.admit(request)
    (load,) = engine.step().jobs
    assert engine.sources(load) == ("abcdefg", "")
    engine.end(load)


def test_a_failed_prefetch_leaves_the_load_to_the_disk():
    engine = Engine().with_files("abcd")
    request = engine.add("abcd")
    engine.end(*engine.step().jobs, failed=True)
    engine.admit(request)
    assert [engine.sources(load) for load in engine.step().jobs] == [("", "abcd")]


@pytest.mark.parametrize(
    ("options", "queued"),
    [
        ({"placement": "tiered"}, 1),
        ({"placement": "tiered", "dram": 0}, 0),
        ({"placement": "flat"}, 0),
        ({"placement": "flat", "policy": LruPolicy}, 1),
    ],
)
def test_prefetch_needs_dram_and_a_policy_that_keeps_second_copies(options, queued):
    engine = Engine(files_of=Engine().with_dram("abcd"), **options)
    engine.add("abcd")
    assert len(engine.planner.prefetcher.queue) == queued


def test_nothing_is_queued_for_a_request_that_needs_no_read():
    engine = Engine().with_files("abcd").with_dram("wxyz")
    engine.add("wxyz")
    engine.add("abcd", may_load=False)
    engine.finish(engine.add("abcd"))
    engine.admit(engine.add("abcd"), local=4)
    assert not engine.planner.prefetcher.queue


def test_two_requests_share_one_read():
    engine = Engine().with_files("abcd", "wxyz")
    for text in ("abcd", "abcd", "wxyz"):
        engine.add(text)
    assert engine.prefetches(engine.step()) == ["abcd", "wxyz"]
    assert not engine.planner.prefetcher.queue


def test_blocks_that_reached_dram_meanwhile_are_not_read():
    engine = Engine().with_files("abcd")
    engine.compute(engine.start("abcd", may_load=False))
    saves = engine.step().jobs
    engine.add("abcd")
    engine.end(*saves)
    assert not engine.step().jobs


def test_a_file_that_has_gone_is_not_read():
    engine = Engine().with_files("abcd")
    engine.add("abcd")
    engine.report(file_events=[FileDeleted(*engine.files, 0, 0)])
    assert not engine.step().jobs


def test_blocks_that_the_gpu_has_or_is_loading_are_not_read():
    engine = Engine().with_files("abcdefgh", "stuvwxyz")
    engine.gpu.cache("abcd")
    engine.start("stuv")
    engine.add("abcdefgh")
    engine.add("stuvwxyz")
    assert engine.prefetches(engine.step()) == ["efgh", "wxyz"]


@pytest.mark.parametrize(("head_start_s", "order"), [(0, ["x", "abcd"]), (5, ["abcd", "x"])])
def test_a_short_read_goes_first_unless_a_long_one_has_waited_longer(head_start_s, order):
    engine = Engine().with_files("abcd", "x")
    engine.add("abcd")
    engine.now += head_start_s
    engine.add("x")
    assert engine.prefetches(engine.step(after_s=1)) == order


@pytest.mark.parametrize("leave", [Engine.admit, Engine.finish])
def test_prefetch_holds_half_of_dram_for_the_oldest_requests(leave):
    engine = Engine(dram=8).with_files("abcd", "ef", "gh", "x")
    first, *_ = map(engine.add, ["abcd", "ef", "gh", "x"])
    assert engine.prefetches(engine.step()) == list("abcd")
    engine.settle()
    assert not engine.step().jobs
    leave(engine, first)
    assert engine.prefetches(engine.step()) == list("efgh")


def test_a_prompt_larger_than_the_share_is_prefetched_in_part():
    engine = Engine(dram=8).with_files("abcdef")
    engine.add("abcdef")
    assert engine.prefetches(engine.step()) == list("abcd")


def test_prefetched_blocks_stay_until_their_request_leaves_the_queue():
    engine = Engine(dram=4).with_files("ab")
    request = engine.add("ab")
    engine.settle()
    engine.planner.clear_dram()
    assert engine.planner.cache.usage.used[DRAM] == 2 * MIB
    engine.finish(request)
    engine.planner.clear_dram()
    assert engine.planner.cache.usage.used[DRAM] == 0


def test_a_prefetch_waits_for_room_in_dram():
    engine = Engine(dram=4).with_files("ab")
    engine.compute(engine.start("wxyz"))
    engine.add("ab")
    assert not engine.prefetches(engine.step())
    engine.settle()
    assert [read for plan in engine.plans for read in engine.prefetches(plan)] == ["a", "b"]


def test_only_so_many_bytes_are_read_at_once():
    engine = Engine(block_bytes=1024 * MIB).with_files("abcdef")
    engine.add("abcdef")
    assert engine.prefetches(engine.step()) == ["a", "b"]
    engine.end(engine.running[0])
    assert engine.prefetches(engine.step()) == ["c"]


def test_a_window_that_starts_inside_an_extent_is_left_to_the_load():
    engine = Engine(sliding_window(2))
    for text in ("abcd", "abcde"):
        engine.serve(text, extra_tokens=50)
    engine.with_files().add("abcde")
    assert engine.prefetches(engine.step()) == ["abcd", "e", "E"]
