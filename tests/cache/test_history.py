"""The radix tree of the prompts seen lately."""

from array import array

from strata_vllm.cache.extent import EvictionGroup
from strata_vllm.cache.policies.history import History, Segment


def segment(*samples):
    return Segment(array("q", samples), 1, 0, EvictionGroup(0))


def walk(history, *samples):
    return [list(segment.samples) for segment in history.walk(array("q", samples))]


def test_a_walk_gives_the_known_start_and_splits_it_where_a_prompt_ends_or_forks():
    history = History(1 << 20)
    history.add(segment(1, 2, 3, 4, 5))
    assert walk(history, 9) == []
    assert walk(history, 1, 2, 3, 4, 5, 6) == [[1, 2, 3, 4, 5]]
    assert walk(history, 1, 2, 3, 7, 8) == [[1, 2, 3]]
    assert walk(history, 1) == [[1]]
    assert walk(history, 1, 2, 3, 4, 5) == [[1], [2, 3], [4, 5]]


def test_the_least_recent_prompt_is_forgotten_first_and_a_tail_before_its_head():
    history = History(3 * segment(1).size)
    for sample in (1, 2, 3):
        history.add(segment(sample))
    walk(history, 1, 2)
    assert history.trim() == []
    for sample in (4, 5):
        history.add(segment(sample))
    assert [list(forgotten.samples) for forgotten in history.trim()] == [[3], [2]]
    assert walk(history, 1, 2) == [[1]]


def test_a_split_takes_the_room_of_its_two_parts():
    for spare_bytes, forgotten in [(0, 0), (-1, 1)]:
        history = History(2 * segment(*range(50)).size + spare_bytes)
        history.add(segment(*range(100)))
        walk(history, *range(50))
        assert len(history.trim()) == forgotten


def test_long_prompts_count_for_their_samples():
    history = History(8 * 10_000)
    for start in range(0, 20_000, 1000):
        history.add(segment(*range(start, start + 1000)))
    assert 10 <= len(history.trim()) <= 12
