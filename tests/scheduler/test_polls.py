"""Requests that arrive at an idle or paused engine, whose last report is stale."""

import pytest

from strata_vllm.protocol import PollWorkers
from strata_vllm.scheduler.request import NEW, POLLING, WAITING, WaitForCache, WaitForPoll
from tests.scheduler.engine import BLOCK, Engine


@pytest.mark.parametrize("idle_s", [1, -1], ids=["idle", "clock set back"])
def test_an_idle_engine_hears_of_a_replica_s_files_before_it_answers(idle_s):
    engine, replica = Engine(), Engine().with_dram("abcd")
    engine.now += idle_s
    request = engine.add("abcd")
    assert engine.admit(request) == WaitForPoll()
    (poll,) = engine.step().jobs
    engine.report(file_events=replica.file_events)
    engine.end(poll)
    assert engine.planner.may_load_async(request)
    assert engine.admit(request).tokens == 4 * BLOCK


def test_requests_that_wake_an_engine_together_share_one_poll():
    engine = Engine()
    engine.now += 1
    requests = engine.add("abcd"), engine.add("wxyz")
    assert [type(job) for job in engine.step().jobs] == [PollWorkers]
    assert [request.state for request in requests] == [POLLING, POLLING]
    engine.settle()
    assert engine.add("ijkl").state is WAITING


@pytest.mark.parametrize(("disk", "idle_s"), [(1024, 0.1), (0, 1)])
def test_an_engine_that_has_just_stepped_or_has_no_disk_does_not_poll(disk, idle_s):
    engine = Engine(disk=disk)
    engine.step(after_s=5)
    engine.now += idle_s
    assert engine.add("abcd").state is WAITING
    assert not engine.planner.has_work


@pytest.mark.parametrize(("text", "may_load"), [("abcd", True), ("wxyz", False)])
def test_a_request_that_cannot_gain_does_not_wait_for_the_poll(text, may_load):
    engine = Engine().with_dram("abcd")
    engine.now += 1
    assert engine.add(text, may_load=may_load).state is WAITING


def test_even_a_full_hit_waits_for_a_poll_that_may_take_blocks_away():
    engine = Engine().with_dram("abcd")
    engine.planner.polls.send(required=True)
    assert engine.add("abcd").state is POLLING
    engine.settle()
    engine.planner.polls.send()
    assert engine.add("abcd").state is WAITING


def test_a_poll_s_answer_stands_for_earlier_polls_and_not_for_later_ones():
    engine, requests = Engine(), []
    for text in "abc":
        engine.planner.polls.send()
        requests.append(engine.add(text))
    first, second, third = engine.step().jobs
    engine.end(second)
    assert [request.state for request in requests] == [WAITING, WAITING, POLLING]
    engine.end(third, first)
    assert engine.add("d").state is WAITING


def test_a_slow_poll_does_not_use_up_the_wait_for_a_prefetch():
    engine = Engine().with_files("abcd")
    engine.now += 1
    engine.admit(request := engine.add("abcde"))
    engine.end(*engine.step(after_s=100).jobs)
    engine.step()
    assert engine.admit(request) == WaitForCache()


def test_a_paused_engine_is_given_no_work_until_it_resumes():
    engine = Engine().with_files("abcd")
    engine.now += 1
    request = engine.add("abcde", paused=True)
    assert request.state is NEW and not engine.planner.has_work
    engine.planner.on_resume()
    assert request.state is POLLING
    engine.settle()
    assert engine.admit(request).tokens == 4 * BLOCK
