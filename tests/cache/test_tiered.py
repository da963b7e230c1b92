"""The rules of `tiered`, with each prompt's value given by the test and not learned."""

import pytest

from strata_vllm.cache.policies.order import LruOrder
from strata_vllm.cache.policies.tiered import TieredPolicy
from tests.cache.driver import Cache, fresh


class GivenOrder(LruOrder):
    """Ranks by value, and then by last use."""

    def __init__(self):
        super().__init__()
        self.typical_value, self.backlogged = 1.0, False
        self.next_value, self._values = 1.0, {}

    def on_admitted(self, request):
        group = super().on_admitted(request)
        self._values[group] = self.next_value
        return group

    def value(self, group):
        return self._values.get(group, self.next_value)

    def groups(self, tier):
        return sorted(super().groups(tier), key=self.value)


class Tiered(Cache):
    def __init__(self, dram, disk, **options):
        super().__init__(dram, disk, TieredPolicy, **options)
        self.order = self.policy.order = GivenOrder()

    def store(self, value, blocks=1, writes=True):
        self.order.next_value = value
        return self.serve(fresh(blocks), writes)

    def hit(self, prompt, value):
        self.order.next_value = value
        self.serve(prompt)

    def prefetches(self):
        self.arrive([])
        return self.policy.prefetches


def full(dram=4, disk=8, **options):
    """The disk is full of blocks worth 1, and has begun to turn others like them down."""
    cache = Tiered(dram, disk, **options)
    cache.old = [cache.store(1) for _ in range(disk)]
    cache.refused = [cache.store(1) for _ in range(dram + disk // 2)]
    cache.counts.clear()
    return cache


def test_while_the_disk_has_room_everything_is_in_both_tiers():
    cache = Tiered(4, 8)
    prompt = cache.store(0, blocks=3)
    assert cache.tiers(prompt) == "BBB"
    assert cache.policy.promotes(cache.extent(prompt)) and cache.prefetches()


def test_a_full_disk_keeps_its_files_against_blocks_that_are_no_better():
    cache = full()
    for _ in range(10):
        cache.store(1.2)
    assert cache.tiers(*cache.old) == " ".join("D" * 8)
    assert cache.counted("dropped_blocks") == {"write_gate": 10}


def test_a_better_block_stays_in_dram_alone_until_it_is_about_to_leave():
    cache = full()
    prompts = [cache.store(2) for _ in range(6)]
    assert cache.tiers(*prompts) == "D D B M M M"


@pytest.mark.parametrize(("value", "tiers"), [(30, "M"), (100, "B")])
def test_a_block_that_is_worth_far_more_than_the_disk_s_worst_is_in_both_tiers(value, tiers):
    cache = full()
    prompt = cache.store(value)
    assert cache.tiers(prompt) == tiers
    assert cache.policy.promotes(cache.extent(prompt)) == (tiers == "B")


def test_a_hot_block_is_written_whatever_its_value():
    cache = full()
    prompt, tiers = cache.store(1), ""
    for _ in range(2):
        cache.hit(prompt, 1)
        tiers += cache.tiers(prompt)
    assert tiers == "MB"


def test_hot_means_twice_the_uses_of_what_the_disk_evicts():
    cache = Tiered(4, 8)
    for _ in range(8):
        prompt = cache.store(1)
        for _ in range(2):
            cache.hit(prompt, 1)
    for _ in range(8):
        prompt, tiers = cache.store(1), ""
    for _ in range(6):
        cache.hit(prompt, 1)
        tiers += cache.tiers(prompt)
    assert tiers == "MMMMMB"


def test_room_on_a_full_disk_is_used_at_once():
    cache = full()
    cache.lose_file(cache.extent(cache.old[0]).name)
    assert cache.tiers(cache.store(1, writes=True)) == "B"


def test_a_reused_block_passes_the_gate_when_it_leaves_dram():
    cache = full()
    prompt = cache.store(1)
    cache.hit(prompt, 1)
    for _ in range(4):
        cache.store(1)
    assert cache.tiers(prompt) == "D"


def test_the_gate_decides_once_for_a_whole_prompt():
    cache = Tiered(4, 8)
    for value in (1, 2, 2, 2, 2, 2, 2, 2):
        cache.store(value)
    assert cache.tiers(cache.store(2, blocks=1), cache.store(200, blocks=3)) == "B BBB"


def test_what_dram_cannot_hold_of_a_new_prompt_goes_past_the_gate():
    cache = full()
    prompt = cache.store(0.1, blocks=8)
    assert "." not in cache.tiers(prompt)


def test_prefetch_is_off_while_second_copies_are_dear():
    cache = full()
    for typical_value, prefetches in [(30, False), (100, True)]:
        cache.order.typical_value = typical_value
        assert cache.prefetches() == prefetches


def test_prefetch_is_off_behind_a_long_queue():
    cache = Tiered(4, 8)
    cache.order.backlogged = True
    assert not cache.prefetches()


def test_prefetch_is_on_before_anything_has_been_learned():
    cache = Cache(4, 8, TieredPolicy)
    cache.arrive([])
    assert cache.policy.prefetches


def test_second_copies_are_cheap_again_once_the_disk_is_mostly_empty():
    cache, prefetches = full(), []
    for prompt in cache.old[:6]:
        cache.lose_file(cache.extent(prompt).name)
        prefetches.append(cache.prefetches())
    assert prefetches[:3] + prefetches[4:] == [False] * 3 + [True] * 2


def test_a_stop_writes_the_best_blocks_first_if_they_beat_the_disk_s_worst():
    cache = full(dram=8)
    worse, better, best = cache.store(0.5), cache.store(1.2), cache.store(5)
    cache.manager.on_shutdown()
    assert cache.write_all()[:2] == best + better
    assert "B" not in cache.tiers(worse)


def test_a_stop_offers_each_block_once_and_then_writes_new_ones_at_once():
    cache = full(dram=8)
    failed = cache.store(5)
    cache.manager.on_shutdown()
    while writes := list(cache.manager.reserve_writes()):
        for write in writes:
            cache.finish(write, ok=False)
    for _ in range(8):
        cache.find_file(fresh(1))
    cache.manager.on_shutdown()
    assert (cache.write_all(), cache.tiers(failed)) == ([], "M")
    assert cache.tiers(cache.store(10)) == "B"


def test_dram_evicts_what_is_written_before_what_is_about_to_be():
    cache = Tiered(2, 8)
    written, unwritten = cache.store(5), cache.store(1, writes=False)
    assert cache.tiers(written, unwritten, cache.store(1, writes=False)) == "D M M"


def test_with_no_disk_dram_evicts_strictly_by_value():
    cache = Tiered(2, 0)
    best, worst = cache.store(5), cache.store(1)
    assert cache.tiers(best, worst, cache.store(1)) == "M . M"
