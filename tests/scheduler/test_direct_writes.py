"""Writes straight from the GPU, which pin its blocks for as long as the disk takes."""

import pytest

from tests.scheduler.engine import Engine, sliding_window


def test_without_dram_blocks_go_straight_to_the_disk():
    engine = Engine(dram=0)
    engine.compute(engine.start("abcd"))
    assert engine.planner.has_work
    assert not engine.planner.save_queue.blocks_bound_for_dram
    engine.settle()
    assert not engine.gpu.pins
    assert engine.serve("abcd") == 4


@pytest.mark.parametrize(("others", "saved"), [("abcd", True), ("abcde", False)])
def test_saves_are_put_off_while_others_pin_over_half_of_the_gpu(others, saved):
    engine = Engine(dram=0, gpu_blocks=8)
    engine.compute(engine.start(others))
    engine.compute(request := engine.start("wxyz"))
    engine.settle()
    assert ("wxyz" in engine.saved) == saved
    engine.finish(request)
    engine.settle()
    assert engine.saved.count("wxyz") == 1
    assert not engine.counts["dropped_blocks", "gpu_pins"]


def test_saves_that_are_put_off_are_dropped_with_their_request():
    engine = Engine(dram=0, gpu_blocks=8)
    engine.compute(request := engine.start("uv"))
    engine.compute(engine.start("abcde"))
    engine.decode(request, "wxy")
    engine.finish(request)
    engine.step()
    assert engine.saved == ["uv", "abcd", "e"]
    assert engine.counts["dropped_blocks", "gpu_pins"] == 3


def test_a_request_s_own_writes_do_not_hold_it_back():
    engine = Engine(dram=0, gpu_blocks=6)
    request = engine.start("abcdef")
    engine.compute(request, 4)
    engine.compute(request)
    engine.step()
    assert engine.saved == ["abcd", "ef"]


def slow_write(free_blocks, groups=None):
    engine = Engine(groups, dram=0)
    engine.compute(writer := engine.start("a"))
    engine.step()
    engine.gpu.free_blocks = free_blocks
    return engine, writer


def test_a_slow_write_is_cancelled_once_for_a_request_that_needs_its_blocks():
    engine, writer = slow_write(free_blocks=0)
    engine.finish(writer)
    engine.add("wxyz")
    (write,) = engine.running
    assert [engine.step(after_s=0.75).cancels for _ in range(3)] == [[], [write.id], []]
    assert engine.counts["dropped_blocks", "gpu_pins"] == 1


@pytest.mark.parametrize(("free_blocks", "cancels"), [(9, 2), (10, 0)])
def test_a_slow_write_goes_on_if_the_next_request_fits(free_blocks, cancels):
    engine, writer = slow_write(free_blocks, sliding_window(2))
    engine.finish(writer)
    engine.add("wxyz")
    assert len(engine.step(after_s=5).cancels) == cancels


def test_a_slow_write_goes_on_if_nobody_waits():
    engine, writer = slow_write(free_blocks=0)
    engine.finish(writer)
    assert not engine.step(after_s=5).cancels


def test_a_slow_write_goes_on_while_its_request_holds_the_blocks_anyway():
    engine, _ = slow_write(free_blocks=0)
    engine.add("wxyz")
    assert not engine.step(after_s=5).cancels
