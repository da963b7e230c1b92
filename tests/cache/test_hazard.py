"""The learned policy's arithmetic, on counts whose answers can be worked out by hand."""

import numpy as np
import pytest

from strata_vllm.cache.policies.hazard import AGE_ENDS, LruComparison, fit_values

AGES = len(AGE_ENDS)
WIDTHS = np.diff(AGE_ENDS, prepend=0)
PLENTY = 1e9


def values_of(rates, exposed=PLENTY, pool=slice(None)):
    """`rates` are returns per token per request, by class and age."""
    rates = np.array(rates, dtype=float)
    exposed = np.broadcast_to(exposed, rates.shape)
    return fit_values(rates * exposed, exposed, pool)


def test_a_class_that_returns_at_a_steady_rate_is_worth_that_rate_at_every_age():
    rates = [[0.01] * AGES, [0.0001] * AGES]
    assert values_of(rates) == pytest.approx(np.array(rates), rel=1e-3)


def test_a_falling_rate_is_worth_what_it_is_now():
    rates = [[0.5 / end for end in AGE_ENDS]]
    assert values_of(rates) == pytest.approx(np.array(rates), rel=1e-3)


def test_a_return_that_lies_ahead_is_worth_its_chance_over_the_wait():
    rates = np.full(AGES, 1e-7)
    rates[[8, 9]] = 0.02
    chance = 1 - np.exp(-0.02 * (AGE_ENDS[9] - AGE_ENDS[7]))
    (values,) = values_of([rates])
    assert values[0] == pytest.approx(chance / (AGE_ENDS[7] + chance / 0.02), rel=0.01)
    assert list(values[:9]) == sorted(values[:9])
    assert values[10:].max() < 1e-6


def test_a_class_with_no_data_follows_the_pool_and_not_the_classes_outside_it():
    rates = [[0.5 / end for end in AGE_ENDS], [0] * AGES, [0.3] * AGES]
    values = values_of(rates, [[PLENTY], [0], [PLENTY]], pool=slice(2))
    assert values[1] == pytest.approx(values[0], rel=1e-3)


def test_a_few_returns_move_a_class_only_part_of_the_way_from_the_pool():
    exposed = np.zeros((3, AGES))
    exposed[0], exposed[1:, 0] = PLENTY, 100
    pooled, none, many = values_of([[0.01] * AGES, [0] * AGES, [0.04] * AGES], exposed)[:, 0]
    assert pooled / 2 < none < pooled < many < pooled * 2


def test_what_a_class_does_when_young_is_expected_of_it_when_old():
    exposed = np.zeros((2, AGES))
    exposed[0], exposed[1, 0] = PLENTY, 1e6
    assert values_of([[0.001] * AGES, [0.01] * AGES], exposed)[1, -1] == pytest.approx(0.01, 0.02)


def test_at_ages_never_seen_older_is_worse():
    exposed = np.where(np.arange(AGES) < 5, PLENTY, 0)
    (values,) = values_of([[0.01] * AGES], exposed)
    assert all(np.diff(values[4:]) < 0)
    assert values[5] > values[4] / 2


def lead(capacity, values, reused):
    """Two classes and two ages, with 100 tokens waiting in each cell."""
    comparison, waiting = LruComparison(capacity), np.full((2, 2), 100.0)
    for just_reused in (np.zeros((2, 2)), np.array(reused)):
        comparison.update(just_reused, waiting, np.array(values))
    return comparison.lead


FIRST_CLASS_IS_BETTER = [[4, 3], [2, 1]]


@pytest.mark.parametrize(
    ("capacity", "reused", "gain"),
    [
        (200, [[0, 100], [0, 0]], 100),
        (200, [[0, 0], [100, 0]], -100),
        (200, [[100, 0], [0, 0]], 0),
        (150, [[0, 100], [0, 0]], 50),
        (150, [[100, 0], [0, 0]], 25),
        (400, [[0, 100], [0, 0]], 0),
    ],
)
def test_the_lead_is_the_reuse_that_lru_would_have_missed_less_a_margin(capacity, reused, gain):
    assert gain - 5 < lead(capacity, FIRST_CLASS_IS_BETTER, reused) < gain


def test_an_old_cell_is_not_kept_if_its_tokens_would_be_evicted_when_young():
    assert lead(200, [[1, 9], [3, 2]], [[0, 100], [0, 0]]) < 0


def test_an_old_lead_fades():
    comparison, nothing = LruComparison(100), np.zeros((2, 2))
    comparison.lead = 100
    for _ in range(32):
        comparison.update(nothing, nothing, nothing)
    assert 25 < comparison.lead < 75
