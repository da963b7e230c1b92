"""The books stay small, however much traffic passes through the cache."""

import gc
import tracemalloc

import pytest

from strata_vllm.cache.extent import EvictionGroup, Extent
from strata_vllm.cache.policies import learned, tiered
from strata_vllm.cache.policies.tiered import TieredPolicy
from tests.cache.driver import Cache, fresh


def left_by(kind, cache, writes=True):
    """How many objects of the kind are alive after 200 prompts."""
    gc.freeze()  # hides all that came before
    try:
        for _ in range(200):
            cache.serve(fresh(3), writes)
        gc.collect()
        return sum(type(each) is kind for each in gc.get_objects())
    finally:
        gc.unfreeze()


def bytes_kept_by(action, times=1):
    tracemalloc.start()
    try:
        _results = [action() for _ in range(times)]
        return tracemalloc.get_traced_memory()[0] / times
    finally:
        tracemalloc.stop()


def test_an_empty_slot_takes_a_few_bytes():
    assert bytes_kept_by(lambda: Cache(dram=1000)) < 100 * 1000


def test_a_deleted_file_leaves_nothing_behind():
    cache = Cache(0, 8)
    assert bytes_kept_by(lambda: cache.lose_file(cache.find_file(fresh(1))), times=500) < 50


def test_an_evicted_prompt_takes_only_its_room_in_the_history():
    cache = Cache(100, 0, TieredPolicy)

    def store_and_evict():
        cache.serve(fresh(100))
        cache.manager.clear()

    store_and_evict()
    assert bytes_kept_by(store_and_evict, times=10) < 5000


def test_a_hung_disk_keeps_no_evicted_extent_waiting():
    assert left_by(Extent, Cache(8, 100), writes=False) <= 8


def test_stranded_extents_leave_nothing_behind():
    assert left_by(Extent, Cache(8, window=1)) <= 8


@pytest.mark.parametrize("age_ends", [learned.AGE_ENDS, [1] * len(learned.AGE_ENDS)], ids=max)
def test_forgotten_prompts_leave_nothing_behind_even_past_the_last_age(monkeypatch, age_ends):
    monkeypatch.setattr(tiered, "_LEAST_HISTORY_BYTES", 10_000)
    monkeypatch.setattr(learned, "AGE_ENDS", age_ends)
    assert left_by(EvictionGroup, Cache(8, 0, TieredPolicy)) < 40
