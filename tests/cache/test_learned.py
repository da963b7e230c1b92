"""What the learned order makes of traffic whose returns follow a known rule."""

from collections import defaultdict

import pytest

from strata_vllm.cache.engine import CacheGroup, HashedRequest
from strata_vllm.cache.extent import DISK, DRAM, Extent
from strata_vllm.cache.policies import learned
from strata_vllm.cache.policies.learned import LearnedOrder
from tests.cache.driver import BLOCK, fresh

GROUP = CacheGroup(0, BLOCK)
# Blocks of prompts in different classes.
SHORT, LONG = 2, 20


class Traffic:
    def __init__(self, capacity_blocks=10**6, hash_tokens=BLOCK, history_bytes=1 << 24):
        self.order = LearnedOrder(hash_tokens, capacity_blocks * BLOCK, history_bytes)
        self._hash_tokens = hash_tokens
        self._returning, self._rounds = defaultdict(list), 0

    def arrive(self, prompt, answer=()):
        blocks, size = [*prompt, *answer], self._hash_tokens
        hashes = [blocks[token // BLOCK] for token in range(size - 1, len(blocks) * BLOCK, size)]
        request = HashedRequest(hashes, len(prompt) * BLOCK + 1)
        request.eviction_group = self.order.on_new_request()
        return request

    def admit(self, prompt, answer=()):
        return self.order.on_admitted(self.arrive(prompt, answer))

    def run(self, rounds, returns=SHORT, never=LONG, after=(10,), head=()):
        """A round has two new prompts, and the first returns `after` so many rounds, in turn."""
        for _ in range(rounds):
            self._rounds += 1
            self.admit(prompt := fresh(returns, head))
            self._returning[self._rounds + after[self._rounds % len(after)]].append(prompt)
            self.admit(fresh(never, head))
            for prompt in self._returning.pop(self._rounds, []):
                self.admit(prompt)
        return self

    def idle(self, requests):
        for _ in range(requests):
            self.admit([])

    def hold(self, group, tier=DRAM):
        """Gives the group an extent."""
        extent = Extent(GROUP, 0, fresh(1))
        extent.eviction_group = group
        self.order.add(extent, tier)
        return extent

    def store(self, prompt):
        return self.hold(self.admit(prompt))

    def victims(self, tier=DRAM):
        return list(self.order.victims(tier))

    def value(self, prompt):
        return self.order.value(self.admit(prompt))


def trained(**options):
    """Short prompts return after 31 requests. LRU would have evicted them for the long ones."""
    return Traffic(capacity_blocks=60).run(80, **options)


def test_nothing_has_a_value_until_four_requests_have_come_back():
    traffic = Traffic()
    for returns in range(1, 5):
        traffic.admit(prompt := fresh(2))
        traffic.admit(prompt)
        traffic.idle(30)
        assert (traffic.order.typical_value > 0) == (returns == 4)


@pytest.mark.parametrize("hash_tokens", [BLOCK, 2 * BLOCK])
def test_a_small_cache_has_values_within_a_few_requests(hash_tokens):
    traffic, prompt = Traffic(hash_tokens=hash_tokens), fresh(2)
    for _ in range(8):
        traffic.admit(prompt)
    assert traffic.order.typical_value > 0


# Of each three requests one is followed by a return, 2 to 62 requests later. Holding all three for
# that long takes about 150 requests for a hit.
SPREAD, SPREAD_VALUE = range(21), 1 / 150


@pytest.mark.parametrize("hash_tokens", [16, BLOCK])
def test_a_value_is_hits_per_token_held_per_request(hash_tokens):
    traffic = Traffic(hash_tokens=hash_tokens).run(200, never=SHORT, after=SPREAD)
    assert traffic.value(fresh(SHORT)) == pytest.approx(SPREAD_VALUE, rel=0.15)
    assert traffic.order.typical_value == pytest.approx(SPREAD_VALUE, rel=0.15)


@pytest.mark.parametrize(("returns", "never"), [(SHORT, LONG), (LONG, SHORT * 4)])
def test_the_size_that_returns_outlives_the_size_that_does_not(returns, never):
    traffic = Traffic(capacity_blocks=12 * returns).run(80, returns, never)
    old, new = traffic.store(fresh(returns)), traffic.store(fresh(never))
    assert traffic.victims() == [new, old]


def test_a_prompt_counts_for_what_it_adds_and_an_answer_does_not_count():
    traffic = trained()
    assert traffic.order.value(traffic.admit(fresh(SHORT), fresh(LONG))) == traffic.value(fresh(1))


def test_a_later_turn_has_a_class_of_its_own():
    traffic = trained()
    traffic.admit(talk := fresh(SHORT))
    first_turn, second_turn = traffic.store(fresh(SHORT)), traffic.store(talk)
    assert traffic.victims() == [second_turn, first_turn]


def test_a_branch_from_a_common_prefix_is_a_first_turn():
    traffic, head = trained(), fresh(1)
    values = [traffic.value(fresh(SHORT, head)) for _ in range(6)]
    assert values[1] < values[-1] == traffic.value(fresh(SHORT))


def test_a_token_counts_only_for_the_last_request_that_had_it():
    traffic, head = Traffic(), fresh(2)
    heads = [fresh(1, head), fresh(3, head)]
    groups = [traffic.admit(fresh(1, head)) for head in heads * 8]
    assert [group.tokens // BLOCK for group in groups[-3:]] == [1, 1, 1]
    assert [group.shared.tokens // BLOCK for group in groups[-3:]] == [0, 1, 5]
    assert [group.shared_tokens // BLOCK for group in groups[-3:]] == [5, 3, 5]


def test_a_prompt_that_is_overdue_leaves_before_one_that_is_nearly_due():
    traffic = trained()
    overdue = traffic.store(fresh(SHORT))
    traffic.idle(70)
    due = traffic.store(fresh(SHORT))
    traffic.idle(20)
    new = traffic.store(fresh(SHORT))
    assert traffic.victims() == [overdue, new, due]


def test_the_order_stays_lru_where_that_hits_as_much():
    traffic = Traffic().run(80)
    old, new = traffic.store(fresh(SHORT)), traffic.store(fresh(LONG))
    assert traffic.victims() == [old, new]
    assert traffic.value(fresh(SHORT)) == traffic.value(fresh(LONG))


def test_the_order_goes_back_to_lru_once_the_learned_one_is_no_better():
    traffic, prompt = trained(), fresh(40)
    for _ in range(300):
        traffic.admit(prompt)
    extents = [traffic.store(fresh(blocks)) for blocks in (SHORT, LONG, SHORT)]
    assert traffic.victims() == extents


def test_old_traffic_is_forgotten(monkeypatch):
    monkeypatch.setattr(learned, "_HALF_LIFE_REQUESTS", 64)
    traffic = Traffic().run(100, never=SHORT, after=[0]).run(200, never=SHORT, after=SPREAD)
    assert traffic.order.typical_value == pytest.approx(SPREAD_VALUE, rel=0.25)


def test_what_a_queued_request_needs_ranks_highest_until_many_others_have_passed():
    traffic = trained()
    queued = traffic.hold(traffic.arrive(fresh(LONG)).eviction_group)
    traffic.store(fresh(SHORT))
    traffic.idle(30)
    assert traffic.victims()[-1] is queued
    best = traffic.store(fresh(SHORT))
    traffic.idle(10)
    assert traffic.victims()[-1] is best


@pytest.mark.parametrize(("passed", "backlogged"), [(0, False), (25, False), (40, True)])
def test_a_queue_is_long_if_many_pass_a_waiting_request(passed, backlogged):
    traffic = Traffic()
    traffic.idle(40)
    request = traffic.arrive(fresh(1))
    traffic.idle(passed)
    traffic.order.on_admitted(request)
    assert traffic.order.backlogged == backlogged


def test_a_prefix_of_many_conversations_is_ranked_apart_and_above_them():
    head = fresh(3)
    traffic = trained(head=head)
    group = traffic.admit(fresh(SHORT, head))
    assert group.shared_tokens == 3 * BLOCK
    assert traffic.order.value(group.shared) > 10 * traffic.order.value(group)
    assert traffic.order.value(group) == pytest.approx(trained().value(fresh(SHORT)), rel=0.3)


def test_a_long_conversation_counts_for_its_last_turn_and_is_not_a_shared_prefix():
    traffic, talk = Traffic(), []
    turns = [traffic.admit(talk := fresh(1, talk)) for _ in range(30)]
    assert [turn.tokens for turn in turns] == [0] * 29 + [30 * BLOCK]
    assert not any(turn.shared for turn in turns)


@pytest.mark.parametrize("traffic", [Traffic, trained])
def test_a_shared_prefix_leaves_after_its_tail(traffic):
    traffic, head = traffic(), fresh(3)
    for _ in range(6):
        group = traffic.admit(fresh(SHORT, head))
    shared, tail = traffic.hold(group.shared), traffic.hold(group)
    traffic.idle(20)
    assert traffic.victims() == [tail, shared]


def test_a_shared_prefix_with_no_tail_in_the_tier_is_ranked_by_its_value():
    traffic, head = trained(), fresh(3)
    for _ in range(6):
        group = traffic.admit(fresh(SHORT, head))
    shared, queued = traffic.hold(group.shared), traffic.hold(traffic.arrive([]).eviction_group)
    assert traffic.victims() == [shared, queued]


def test_a_request_that_stores_late_is_ranked_as_new_in_its_class_and_then_ages():
    traffic = trained()
    late = traffic.admit(prompt := fresh(LONG))
    traffic.admit(prompt)
    traffic.idle(20)
    on_time = traffic.admit(fresh(LONG))
    extents = [traffic.hold(group, DISK) for group in (late, on_time)]
    for _ in range(2):
        assert traffic.order.value(late) == traffic.order.value(on_time)
        traffic.idle(20)
    traffic.order.remove(extents.pop(), DISK)
    assert traffic.victims(DISK) == extents


def test_found_files_age_like_the_average_prompt():
    traffic = Traffic().run(40)
    found, admitted = traffic.hold(traffic.order.found_group(), DISK), traffic.admit(fresh(1))
    traffic.idle(50)
    assert traffic.order.value(found.eviction_group) == pytest.approx(
        traffic.order.value(admitted), rel=0.1
    )
    assert traffic.order.value(admitted) < traffic.order.typical_value / 2
