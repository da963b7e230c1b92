"""The rules of `tiered`, with each prompt's value given by the test and not learned."""

import pytest

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import Usage
from strata_vllm.cache.manager import DramFill, FileWrite
from strata_vllm.cache.policies import tiered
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

    def takes_on_disk(self, prompt, block=0):
        return bool(self.policy.place_on_disk(self.extent(prompt, block), None))

    def demotions(self):
        return [key for extent in self.policy.demotions() for key in extent.keys]

    def prefetches(self):
        self.arrive([])
        return self.policy.prefetches


def full(dram=4, disk=8, **options):
    """The disk is full of blocks worth 1, and has begun to turn others like them down."""
    cache = Tiered(dram, disk, **options)
    cache.old = [cache.store(1) for _ in range(disk)]
    for _ in range(dram + disk // 2):
        cache.store(1)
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
    assert cache.tiers(cache.store(1)) == "B"


def test_a_reused_head_passes_the_gate_that_its_new_tail_fails():
    cache = full()
    prompt = fresh(1, cache.store(1))
    cache.hit(prompt, 1)
    for _ in range(4):
        cache.store(1)
    assert cache.tiers(prompt) == "D."


@pytest.mark.parametrize(("value", "taken"), [(12, False), (20, True)])
def test_a_file_has_to_beat_the_best_of_its_victims_by_a_margin(value, taken):
    cache = Tiered(4, 64, extent=2)
    cache.store(1)
    cache.store(10, blocks=63)
    assert cache.takes_on_disk(cache.store(value, blocks=2, writes=False)) == taken


def test_the_gate_decides_once_for_a_whole_prompt():
    cache = Tiered(4, 8)
    for value in (1, *[10] * 7):
        cache.store(value)
    prompt = cache.store(2, blocks=2, writes=False)
    assert cache.write_all() == prompt


def test_one_eviction_moves_the_disk_s_price_only_part_of_the_way():
    cache = Tiered(4, 64)
    cache.store(1, blocks=64)
    cache.order.typical_value = 30
    offered = cache.store(1)
    assert cache.prefetches()
    for _ in range(20):
        cache.takes_on_disk(offered)
    assert not cache.prefetches()


def test_one_evicted_favourite_does_not_put_hot_out_of_reach():
    cache = Tiered(4, 64)
    favourite = cache.store(1)
    for _ in range(8):
        cache.hit(favourite, 1)
    cache.store(2, blocks=63)
    prompt = cache.store(1)
    for _ in range(6):
        cache.hit(prompt, 1)
    assert cache.tiers(prompt) == "B"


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
    best, worst = cache.serve(fresh(1), borrowed=True), cache.store(0.5)
    assert cache.tiers(best, worst, cache.store(1)) == "M . M"


@pytest.mark.parametrize(
    ("dram", "disk", "ready"),
    [(64, 6400, 8), (640, 6400, 10), (8, 6400, 4), (64, 128, 3)],
    ids=["two steps", "a share of DRAM", "half of DRAM", "a share of both tiers"],
)
def test_enough_of_dram_is_written_ahead_of_need(dram, disk, ready):
    cache = Tiered(dram, disk, step=3)
    worst = cache.store(0.1, blocks=dram, writes=False)[:-1]
    cache.store(1, writes=False)
    assert cache.demotions() == worst[::-1][:ready]
    assert cache.demotions() == []


def test_what_is_written_or_being_written_counts_as_ready_and_what_is_pinned_does_not():
    cache = Tiered(8, 6400)
    cache.store(1, blocks=2)
    cache.store(1, writes=False)
    list(cache.manager.reserve_writes())
    pinned, *rest = (cache.store(1, writes=False) for _ in range(6))
    cache.manager.pin(cache.extent(pinned))
    assert cache.demotions() == rest[0] + rest[1]


def test_a_growing_prompt_s_own_blocks_are_no_room_for_its_next():
    cache = Tiered(8, 6400)
    cache.store(1)
    other = cache.store(5, blocks=4, writes=False)
    growing = cache.store(1, blocks=4, writes=False)
    assert cache.demotions() == growing[::-1] + other[::-1]


def test_only_a_few_unwritten_blocks_are_passed_over_for_a_written_one():
    cache = Tiered(16, 32)
    written, unwritten = cache.store(5), cache.store(1, blocks=15, writes=False)
    cache.store(1, writes=False)
    assert cache.tiers(written, unwritten[-2:]) == "B M."


def test_a_long_new_prompt_makes_room_among_the_written_blocks():
    cache = Tiered(16, 32)
    written, unwritten = cache.store(5), cache.store(0.5, writes=False)
    new = cache.store(1, blocks=15, writes=False)
    assert cache.tiers(written, unwritten, new) == "D M " + "M" * 15


def dram_awaits_a_full_disk(**options):
    cache = full(dram=16, disk=16, **options)
    cache.store(2, blocks=16, writes=False)
    cache.counts.clear()
    return cache


@pytest.mark.parametrize(("gpu_blocks", "direct"), [(1000, 8), (10, 5)])
def test_new_blocks_bypass_unwritten_ones_for_two_steps_or_half_of_the_gpu(gpu_blocks, direct):
    cache = dram_awaits_a_full_disk(step=3, gpu_blocks=gpu_blocks)
    request = cache.admit(fresh(10))
    kinds = [type(cache.reserve(request, block, block + 1)) for block in range(10)]
    assert kinds == [FileWrite] * direct + [DramFill] * (10 - direct)
    assert cache.counted("dropped_blocks") == {"disk_behind": 10 - direct}


def test_new_blocks_do_not_bypass_dram_for_a_failing_disk():
    cache = dram_awaits_a_full_disk()
    cache.finish(write := cache.reserve(cache.admit(fresh(1))), ok=False)
    assert write.from_gpu
    assert cache.tiers(cache.store(2, writes=False)) == "M"


@pytest.mark.parametrize(("blocks", "history_bytes"), [(1000, 16 << 20), (10**6, 40 * 10**6)])
@pytest.mark.parametrize("full_groups", [1, 2])
def test_the_learned_order_is_sized_for_both_tiers(monkeypatch, full_groups, blocks, history_bytes):
    sizes = {"slot_bytes": 10, "disk_block_bytes": 12}
    state = CacheGroup(0, 64, 16, lambda tokens: tokens - 1, **sizes)
    groups = [state, *(CacheGroup(1 + n, 16, 4, **sizes) for n in range(full_groups))]
    monkeypatch.setattr(tiered, "LearnedOrder", lambda *arguments: arguments)
    usage = Usage((100 * 10, (blocks - 100) * 12))
    policy = TieredPolicy(usage, EngineConfig(groups, 64, 100, 100))
    assert policy.order == (4, blocks * 16 // full_groups, history_bytes)
