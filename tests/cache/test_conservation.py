"""Random calls in any order that a scheduler could make, with the books checked after each."""

import random
from collections import Counter

import pytest

from strata_vllm.cache.extent import ABSENT, DISK, DRAM, Tier
from strata_vllm.cache.manager import DramFill
from strata_vllm.cache.policies.flat import FlatPolicy
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.cache.policies.tiered import TieredPolicy
from strata_vllm.protocol import FileCorrupt
from tests.cache.driver import SLOT, Cache, fresh


class RandomCalls:
    def __init__(self, policy, seed):
        rng = self.rng = random.Random(seed)
        self.cache = Cache(10, 16, policy, window=seed % 2 * 2, header_bytes=1)
        self.manager = self.cache.manager
        head = fresh(2)
        self.prompts = [fresh(rng.randint(2, 5), head[: rng.randrange(3)]) for _ in range(6)]
        self.requests, self.jobs, self.loads = [self.cache.admit(head)], [], []
        self.key_in_slot = {}
        # What a listener such as the KV events believes, having looked only where it was told to.
        self.changed, self.believed = set(), {}
        self.manager.on_change = self.changed.add

    def step(self):
        often = [self.save] * 6 + [self.end_job] * 8 + [self.write, self.request, self.copy] * 2
        rare = [self.load, self.replica, self.fault] if self.rng.random() < 0.9 else [self.remove]
        self.rng.choice(often + rare)()

    def request(self):
        self.requests = [*self.requests[-2:], self.cache.arrive(self.rng.choice(self.prompts))]

    def save(self):
        request, group, first, stop = self._some_blocks()
        self.manager.on_admitted(request)
        if not any(self.cache.index.find(request, group, block) for block in range(first, stop)):
            self._start(self.manager.reserve(request, group, first, stop))

    def write(self):
        self.jobs += self.manager.reserve_writes()

    def copy(self):
        extent = self._some_extent()
        if extent and extent.on_disk and not extent.incoming and extent.dram_stop < extent.stop:
            blocks = self.rng.randint(1, extent.stop - extent.dram_stop)
            self._start(self.manager.reserve_dram(extent, blocks, None))

    def end_job(self):
        if self.jobs:
            job = self.jobs.pop(self.rng.randrange(len(self.jobs)))
            self.cache.finish(job, ok=self.rng.random() < 0.85)

    def load(self):
        if self.loads:
            self.manager.unpin(self.loads.pop()[0])
        elif (extent := self._some_extent()) and extent.indexed:
            self.manager.pin(extent)
            self.loads.append((extent, list(extent.slots)))

    def replica(self):
        request, group, first, stop = self._some_blocks()
        drive = self.rng.randrange(2)
        self.cache.find_file(request.hashes[:stop], first, group=group.id, drive=drive)

    def fault(self):
        name = getattr(self._some_extent(), "name", "")
        match self.rng.randrange(4):
            case 0:
                self.cache.lose_file(name)
            case 1:
                self.manager.on_file_event(FileCorrupt(name), self.cache.now)
            case _:
                self.cache.set_online(self.rng.random() < 0.6, drive=self.rng.randrange(2))

    def remove(self):
        match self.rng.randrange(4):
            case 0:
                self.manager.clear()
            case 1:
                self.manager.drop_from_dram(self.manager.extents.values())
            case _:
                self.manager.erase(self.cache.now - self.rng.randrange(3))

    def check(self):
        cache, held = self.cache, set(self.manager.extents.values())
        pins = Counter([job.extent for job in self.jobs] + [extent for extent, _ in self.loads])
        extents = held | set(pins)
        assert all(extent.pins == pins[extent] for extent in extents)

        fills = [job for job in self.jobs if isinstance(job, DramFill)]
        slots = [slot for holder in (*extents, *fills) for slot in holder.slots]
        assert len(slots) == len(set(slots) & set(range(10))) == cache.usage.used[DRAM] / SLOT
        for extent in extents:
            in_dram = [self.key_in_slot[slot] for slot in extent.slots]
            assert in_dram == extent.keys[: len(in_dram)]
        assert all(extent.slots[: len(slots)] == slots for extent, slots in self.loads)

        writing = {job.extent for job in self.jobs if not isinstance(job, DramFill)}
        on_disk = writing | {extent for extent in extents if extent.file is not ABSENT}
        assert cache.usage.used[DISK] == sum(extent.disk_bytes for extent in on_disk)
        for tier, evictable in zip(Tier, cache.evictable(), strict=True):
            assert Counter(evictable) == Counter(e for e in extents if e.held_bytes(tier))

        arriving = Counter({fill.extent: len(fill.slots) for fill in fills})
        whole = {e for e in held if len(e.slots) + arriving[e] == len(e.keys)}
        servable = {e for e in held if e.on_disk or e in writing or e in whole}
        assert {extent for extent in extents if extent.indexed} == servable
        assert held <= servable | on_disk
        keys = {(extent.group, key) for extent in servable for key in extent.keys}
        for group in cache.groups:
            for key in (key for prompt in self.prompts for key in prompt):
                found = cache.index.get(group, key)
                assert found in servable if (group, key) in keys else not found

        self.believed |= {extent: visible(extent) for extent in self.changed}
        for extent in self.changed - held:
            del self.believed[extent]
        self.changed.clear()
        assert set(self.believed) <= held
        assert all(self.believed.get(extent, (0, False)) == visible(extent) for extent in held)

    def _start(self, job):
        if isinstance(job, DramFill):
            keys = job.extent.keys[len(job.extent.slots) :]
            self.key_in_slot |= zip(job.slots, keys, strict=False)
        if job:
            self.jobs.append(job)

    def _some_blocks(self):
        request = self.rng.choice(self.requests)
        first = self.rng.randrange(0, len(request.hashes), 2)
        stop = min(first + self.rng.choice([1, 2, 2, 2]), len(request.hashes))
        return request, self.rng.choice(self.cache.groups), first, stop

    def _some_extent(self):
        return self.rng.choice([*self.manager.extents.values()] or [None])


def visible(extent):
    return (len(extent.slots), extent.on_disk) if extent.indexed else (0, False)


@pytest.mark.parametrize("policy", [LruPolicy, FlatPolicy, TieredPolicy])
@pytest.mark.parametrize("seed", range(4))
def test_slots_bytes_and_pins_are_conserved_and_every_change_is_announced(policy, seed):
    calls = RandomCalls(policy, seed)
    for _ in range(600):
        calls.step()
        calls.check()
