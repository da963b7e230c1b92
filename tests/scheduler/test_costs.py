"""Rates that are measured while serving, and the counters that reports feed."""

import pytest

from strata_vllm.protocol import Direction, StepTime, TransferTime
from strata_vllm.scheduler.costs import CostModel, Rate
from tests.scheduler.engine import Engine


def test_a_rate_is_unknown_until_enough_has_moved_or_enough_time_has_passed():
    quick, slow = Rate(memory=1e9, least=100), Rate(memory=1e9, least=100)
    quick.add(60, 0.06)
    assert quick.seconds_for(1000) is None
    quick.add(60, 0.06)
    slow.add(10, 1)
    assert (quick.seconds_for(1000), slow.seconds_for(1000)) == pytest.approx((1, 100))


def test_a_disk_that_moves_nothing_counts_as_very_slow():
    rate = Rate(memory=1000, least=100)
    rate.add(0, 1)
    assert rate.seconds_for(1) > 3600


@pytest.mark.parametrize(("amount", "seconds"), [(1000, 0.01), (1, 4)])
def test_a_rate_follows_a_change_after_much_data_or_much_time(amount, seconds):
    rate = Rate(memory=1000, least=1)
    rate.add(100 * amount, seconds)
    rate.add(amount, seconds)
    assert rate.seconds_for(amount) < seconds / 10
    for _ in range(20):
        rate.add(amount, seconds)
    assert rate.seconds_for(amount) == pytest.approx(seconds, rel=0.01)


def test_decode_steps_do_not_make_a_prefill_look_slow():
    costs = CostModel()
    costs.add_step(StepTime(1000, 0.1))
    costs.add_step(StepTime(1, 0.02))
    assert costs.recompute_seconds(10_000) == pytest.approx(1)
    assert (costs.step_seconds(1), costs.step_seconds(1000)) == pytest.approx((0.02, 0.1))


def test_an_untimed_prefill_counts_as_slow():
    costs = CostModel()
    assert 1 < costs.recompute_seconds(16) < costs.recompute_seconds(100_000) < 100


def test_writes_say_nothing_about_reads():
    engine = Engine().with_files("abcd")
    writes = Direction.DRAM_WRITE, Direction.DISK_WRITE
    engine.report(transfers=[TransferTime(direction, 1, 100) for direction in writes])
    assert engine.hit("abcd") == 4


def test_the_workers_counts_and_transfers_add_up():
    engine = Engine()
    for _ in range(2):
        transfer = TransferTime(Direction.DISK_WRITE, 100, 0.5)
        engine.report(counts={("errors", "timeout"): 1}, transfers=[transfer])
    assert engine.counts == {
        ("errors", "timeout"): 2,
        ("bytes", "disk_write"): 200,
        ("seconds", "disk_write"): 1,
    }
