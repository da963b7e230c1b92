"""Rates that are measured while serving, and the counters that reports feed."""

import random

import pytest

from strata_vllm.protocol import Direction, StepSize, StepTime, TransferTime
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
    costs.add_step(StepTime(prefill := StepSize.of([(0, 1000)]), 0.1))
    costs.add_step(StepTime(decode := StepSize(1), 0.02))
    assert costs.recompute_seconds(0, 1000) == pytest.approx(0.1, rel=0.01)
    assert costs.step_seconds(decode) == pytest.approx(0.02)
    assert costs.step_seconds(prefill) == pytest.approx(0.1, rel=0.01)
    assert costs.tokens_in_decode_step() == pytest.approx(200, rel=0.03)


@pytest.mark.parametrize("doubling_tokens", [4000, 30_000, 10**9])
@pytest.mark.parametrize("seed", range(3))
def test_the_cost_of_a_position_is_learned_from_noisy_steps(doubling_tokens, seed):
    def seconds(start, stop):
        return (stop - start) * 2e-5 * (1 + (start + stop) / 2 / doubling_tokens)

    costs, rng = CostModel(), random.Random(seed)
    for number in range(60):
        start = rng.choice((0, rng.randrange(60_000)))
        stop = start + rng.choice((512, 8192))
        held_up = 100 if number == 50 else rng.uniform(0.95, 1.05)
        costs.add_step(StepTime(StepSize.of([(start, stop)]), held_up * seconds(start, stop)))
    for span in ((0, 2000), (50_000, 60_000), (0, 100_000)):
        assert costs.recompute_seconds(*span) == pytest.approx(seconds(*span), rel=0.15)


def test_a_prefill_s_cost_follows_a_change():
    costs, size = CostModel(), StepSize.of([(0, 1000)])
    for seconds in [0.1] * 50 + [0.2] * 301:
        costs.add_step(StepTime(size, seconds))
    assert costs.recompute_seconds(0, 1000) == pytest.approx(0.2, rel=0.01)


def test_an_untimed_prefill_costs_the_same_at_any_position():
    costs = CostModel()
    assert costs.recompute_seconds(100_000, 200_000) == costs.recompute_seconds(0, 100_000)


def test_later_tokens_count_as_dearer_before_any_has_been_timed():
    costs = CostModel()
    costs.add_step(StepTime(StepSize.of([(0, 512)]), 0.01))
    assert costs.recompute_seconds(100_000, 100_512) > 0.02


def test_steps_that_get_cheaper_with_position_give_no_negative_cost():
    costs = CostModel()
    costs.add_step(StepTime(StepSize.of([(0, 1000)]), 0.2))
    costs.add_step(StepTime(StepSize.of([(50_000, 51_000)]), 0.1))
    assert 0.1 <= costs.recompute_seconds(10**6, 10**6 + 1000) <= 0.2


def test_an_untimed_prefill_counts_as_slow():
    costs = CostModel()
    assert 1 < costs.recompute_seconds(0, 16) < costs.recompute_seconds(0, 100_000) < 100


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
