"""Erasures, resets and sleeps."""

import math

import pytest

from strata_vllm.protocol import DriveStatus, Erase, ErasureSeen
from tests.scheduler.engine import Engine


def erase(engine, before, source="shard", number=1):
    engine.report(file_events=[ErasureSeen(source, number, before)])


def test_an_erasure_takes_what_was_used_before_it():
    engine = Engine(disk=0).with_dram("abcd")
    early = engine.start("efgh")
    engine.now += 0.25
    late = engine.start("wxyz")
    engine.compute(late)
    erase(engine, before=engine.now - 0.1)
    engine.compute(early)
    engine.settle()
    assert [engine.hit(text) for text in ("abcd", "efgh", "wxyz")] == [0, 0, 4]
    assert engine.gpu.emptied and engine.gpu.isolated == {early.id}


def test_the_request_that_wakes_an_engine_is_later_than_the_erasure_that_it_finds():
    engine = Engine()
    engine.now += 1
    waker = engine.add("abcd")
    engine.step()
    polling = engine.add("wxyz")
    erase(engine, before=math.inf)
    assert engine.gpu.isolated == {polling.id}
    engine.settle()
    erase(engine, before=math.inf)
    assert waker.id in engine.gpu.isolated


def test_a_request_that_came_in_a_pause_may_be_older_than_an_erasure():
    engine = Engine()
    engine.now += 1
    request = engine.add("abcd", paused=True)
    engine.planner.on_resume()
    erase(engine, before=math.inf)
    assert engine.gpu.isolated == {request.id}


def test_a_request_that_came_in_a_pause_arrives_when_the_engine_resumes():
    engine = Engine(disk=0)
    engine.add("abcd", paused=True)
    engine.now += 10
    engine.planner.on_resume()
    erase(engine, before=engine.now - 5)
    assert not engine.gpu.isolated


def test_a_write_names_the_erasures_that_were_obeyed_when_it_was_made():
    engine = Engine(dram=0)
    for text, source, number in [("a", "one", 1), ("b", "two", 1), ("c", "one", 2)]:
        erase(engine, 0, source, number)
        engine.compute(engine.start(text))
    obeyed = [write.erasures_obeyed for write in engine.step().jobs]
    assert obeyed == [{"one": 1}, {"one": 1, "two": 1}, {"one": 2, "two": 1}]


@pytest.mark.parametrize("disk", [0, 1024])
def test_a_reset_erases_both_tiers_and_the_saves_that_wait(disk):
    engine = Engine(disk=disk).with_dram("abcd")
    engine.compute(running := engine.start("wxyz"))
    engine.planner.erase_all()
    assert [type(job) for job in engine.step().jobs] == [Erase] * bool(disk)
    assert (engine.hit("abcd"), engine.hit("wxyz")) == (0, 0)
    assert engine.gpu.emptied and engine.gpu.isolated == {running.id}
    assert engine.counts["dropped_blocks", "reset"] == 4


def test_clearing_dram_leaves_the_files_and_drops_the_saves_that_wait():
    engine = Engine().with_dram("abcd")
    engine.compute(engine.start("wxyz"))
    engine.planner.clear_dram()
    engine.start("abcd")
    assert [engine.sources(load) for load in engine.step().jobs] == [("", "abcd")]


def test_a_handshake_brings_back_the_files_and_drops_the_saves_that_wait():
    engine = Engine().with_dram("abcd")
    engine.report(file_events=[DriveStatus(0, 0, online=False)])
    engine.planner.forget_all()
    engine.compute(engine.start("wxyz"))
    engine.planner.on_handshake(engine.handshakes)
    assert not engine.step().jobs
    assert engine.counts["dropped_blocks", "sleep"] == 4
    assert engine.hit("abcd") == 4
