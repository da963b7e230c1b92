"""The placements, through the planner, beside a disk that can hang, fail and lose files."""

import hashlib
import random
import tracemalloc
from array import array
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import DISK, DRAM, EvictionGroup
from strata_vllm.cache.policies.history import History, Segment
from strata_vllm.config import Settings
from strata_vllm.protocol import (
    FileAdded,
    FileDeleted,
    GroupSizes,
    Handshake,
    JobResult,
    Load,
    Report,
    Write,
)
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import Offer, Request
from strata_vllm.simulator.machine import Gpu

BLOCK = 256
NUMBERS = count()


def fresh(blocks, after=()):
    return [*after, *(hashlib.sha256(b"%d" % next(NUMBERS)).digest() for _ in range(blocks))]


class Server:
    """A block takes one byte, so sizes are in blocks."""

    def __init__(self, dram, disk=0, placement="tiered", window=0, files=(), extent=2):
        self.groups = [CacheGroup(0, BLOCK)]
        if window:
            self.groups.append(
                CacheGroup(1, BLOCK, skipped_tokens=lambda n: max(0, n - window * BLOCK))
            )
        engine = EngineConfig(self.groups, BLOCK, 1 << 20, 4 * BLOCK, prefix_caching=False)
        costs = {group.id: GroupSizes(1, 1, 0, extent) for group in self.groups}
        self.files = {found.name: found for found in files}
        self.now, self.disk, self.hung, self.jobs = 1e9, "working", [], []
        handshake = Handshake(0, 0, dram, 1, disk, costs, list(files))
        self.planner = Planner(
            Settings(placement=placement), engine, Gpu(1 << 20, 0), [handshake], lambda: self.now
        )
        self.cache, self.counts = self.planner.cache, self.planner.counts

    def serve(self, hashes, preempted=False):
        """Returns the blocks that hit."""
        self.now += 0.25
        request = Request(hashes, len(hashes) * BLOCK + 1, id="id")
        self.planner.on_new_request(request)
        for _ in range(1 + preempted):
            self.planner.on_preempted(request)
            offer = self.admit(request)
        for tokens in range(offer.tokens + 4 * BLOCK, request.prompt_tokens, 4 * BLOCK):
            self.planner.on_scheduled(request, tokens)
            self.settle()
        self.planner.request_finished(request, request.prompt_tokens)
        self.settle()
        return offer.tokens // BLOCK

    def admit(self, request):
        planner, tokens = self.planner, request.prompt_tokens
        while not isinstance(offer := planner.lookup(request, 0, tokens), Offer):
            planner.on_not_admitted(request, offer)
            self.now += 31
            self.settle()
        planner.update_state_after_alloc(request, offer, tokens, offer.tokens)
        self.settle()
        planner.on_run(request, tokens)
        return offer

    def settle(self):
        while True:
            plan, report = self.planner.build_plan(), Report()
            for name in plan.deletes:
                self.files.pop(name, None)
            for name, used_at in plan.touches.items():
                if name in self.files:
                    self.files[name].used_at = used_at
            self.jobs += plan.jobs
            jobs, self.hung = self.hung + plan.jobs, []
            for job in jobs:
                self._answer(job, report)
            if not report:
                return
            self.planner.update_from_output(report)

    def _answer(self, job, report):
        if isinstance(job, Load):
            assert all(read.name in self.files for read in job.reads)
        if not isinstance(job, Write):
            report.results.append(JobResult(job.id))
        elif self.disk == "hung":
            self.hung.append(job)
        else:
            report.results.append(JobResult(job.id, failed=self.disk == "failing"))
            if self.disk == "working":
                keys = b"".join(job.keys)
                found = FileAdded(job.name, 0, 0, job.group, job.start, 32, keys, job.used_at)
                report.file_events.append(self.files.setdefault(job.name, found))

    def lose(self, name):
        del self.files[name]
        self.planner.update_from_output(Report(file_events=[FileDeleted(name, 0, 0)]))
        self.settle()

    def stored(self, hashes, group=0):
        return [bool(self.planner.cache.index.get(self.groups[group], key)) for key in hashes]

    def resume(self, hashes):
        request = Request(hashes, len(hashes) * BLOCK, b"", id="id")
        return self.planner.cache.index.match(request, 0, request.prompt_tokens).tokens // BLOCK

    def learn(self, turns=200):
        """Conversations go on, among one-off prompts that flush LRU, until that is learned."""
        rng = random.Random(0)
        talks = [fresh(2) for _ in range(12)]
        hits = 0
        for turn in range(turns):
            talk = talks.pop(rng.randrange(3))
            hits += self.serve(talk)
            talks.append(fresh(1, talk) if turn % 5 else fresh(2))
            self.serve(fresh(24))
        return hits

    def check_books(self):
        usage, extents = self.cache.usage, self.planner.cache.extents.values()
        slots = self.cache._free_slots + [slot for extent in extents for slot in extent.slots]
        assert len(slots) == len(set(slots))
        assert usage.used[DISK] <= usage.capacity[DISK]
        assert {extent.name for extent in extents if extent.on_disk} == set(self.files)
        if not self.hung:
            assert sorted(slots) == list(range(usage.capacity[DRAM]))
            assert usage.used[DRAM] == sum(len(extent.slots) for extent in extents)
            assert usage.used[DISK] == sum(len(f.keys) // 32 for f in self.files.values())
            assert not any(extent.pins for extent in extents)
            assert not self.planner.has_work


PLACEMENTS = st.sampled_from(["tiered", "flat"])
# Which earlier prompt to start from, how much of it to keep, and how much to add.
PROMPTS = st.tuples(st.integers(0, 99), st.sampled_from([0, 1, 3, 99, 99]), st.integers(0, 40))


def branch(prompts, which, keep, add):
    prompts.append(fresh(add, prompts[which % len(prompts)][:keep]))
    return prompts[-1]


@settings(max_examples=30)
@given(
    placement=PLACEMENTS,
    dram=st.sampled_from([0, 3, 40]),
    disk=st.sampled_from([0, 5, 120]),
    window=st.sampled_from([0, 3]),
    learned=st.sampled_from([False, False, True]),
    events=st.lists(
        PROMPTS | PROMPTS | st.sampled_from(["working", "hung", "failing", "lose", "stop"]),
        min_size=20,
    ),
)
def test_slots_and_bytes_are_conserved(placement, dram, disk, window, learned, events):
    server, prompts = Server(dram, disk, placement, window), [[]]
    if learned:
        server.learn(100)
    for event in [*events, "working"]:
        if event == "lose":
            for name in list(server.files)[:1]:
                server.lose(name)
        elif event == "stop":
            server.planner.on_shutdown()
            server.settle()
        elif isinstance(event, str):
            server.disk = event
            server.settle()
        else:
            server.serve(branch(prompts, *event))
        server.check_books()


@settings(max_examples=40)
@given(
    PLACEMENTS,
    st.sampled_from([(40, 0), (0, 40), (8, 64)]),
    st.lists(PROMPTS, min_size=10, max_size=30),
)
def test_tails_leave_first(placement, sizes, events):
    # Extents of one block, since a longer one stays whole for the part that a fork uses.
    server, prompts = Server(*sizes, placement, extent=1), [[]]
    for event in events:
        server.serve(branch(prompts, *event))
        for prompt in prompts:
            assert server.stored(prompt) == sorted(server.stored(prompt), reverse=True)


@pytest.mark.parametrize("placement", ["tiered", "flat"])
@pytest.mark.parametrize("sizes", [(32, 0), (0, 32)])
def test_with_no_data_the_order_is_lru(placement, sizes):
    server = Server(*sizes, placement)
    prompts = [fresh(8) for _ in range(5)]
    for which in (0, 1, 2, 3, 0, 4):
        server.serve(prompts[which])
    assert [server.resume(prompt) for prompt in prompts] == [8, 0, 8, 8, 8]


def test_a_prompt_larger_than_the_cache_keeps_its_head():
    server, prompt = Server(32), fresh(50)
    server.serve(prompt)
    assert server.serve(prompt) == 32


def test_a_head_is_kept_even_when_a_later_request_has_it():
    server, prompt = Server(32), fresh(50)
    first, second = (Request(prompt, 50 * BLOCK + 1, id=name) for name in "ab")
    server.planner.on_new_request(first)
    server.admit(first)
    server.planner.on_scheduled(first, 32 * BLOCK)
    server.settle()
    server.planner.on_new_request(second)
    server.planner.request_finished(first, first.prompt_tokens)
    server.settle()
    assert server.resume(prompt) == 32


def test_a_prompt_larger_than_dram_is_all_there_after_a_restart():
    server, prompt = Server(32, 200), fresh(100)
    server.serve(prompt)
    assert Server(32, 200, files=server.files.values()).serve(prompt) == 100


def test_the_gate_drops_no_head_that_a_short_branch_had_last():
    server, head = Server(8, 64, extent=1), fresh(3)
    long = fresh(40, head)
    for prompt in ([], head, [], [], head[:1], head[:1], fresh(22, head[:1]), long):
        server.serve(prompt)
    server.serve(fresh(4, head))
    server.serve(fresh(6))
    assert server.counts["dropped_blocks", "write_gate"]
    assert server.resume(long) > 30


def test_a_stop_writes_the_best_blocks_that_only_dram_has():
    server, favourite = Server(64, 128), fresh(24)
    server.learn()
    for _ in range(2):
        server.serve(favourite)
    assert Server(64, 128, files=server.files.values()).resume(favourite) == 0
    server.planner.on_shutdown()
    server.settle()
    server.check_books()
    assert Server(64, 128, files=server.files.values()).resume(favourite) == 24


def test_an_extent_is_written_only_once_dram_has_all_of_it():
    first, prompt = Server(64, 64, extent=4), fresh(4)
    first.serve(prompt)
    server = Server(64, 64, files=list(first.files.values()), extent=4)
    server.serve(prompt[:1])
    (extent,) = server.planner.cache.extents.values()
    fill = server.cache.reserve_dram(extent, 3, None)
    server.planner.update_from_output(
        Report(file_events=[FileDeleted(server.files.pop(extent.name).name, 0, 0)])
    )
    server.planner.on_shutdown()
    server.cache.complete(fill, ok=True)
    server.settle()
    assert [len(job.sources) for job in server.jobs if isinstance(job, Write)] == [4]


def test_a_small_cache_adds_dram_to_its_disk_within_a_few_requests():
    server, rng = Server(64, 128), random.Random(0)
    documents = [fresh(16) for _ in range(11)]
    hits = [server.serve(rng.choice(documents)) for _ in range(90)]
    assert sum(hits[50:]) > 0.95 * 40 * 16  # the disk alone holds 8 of the 11


def test_found_files_leave_oldest_first_and_tail_first():
    server, old, new = Server(0, 160), fresh(80), fresh(80)
    for prompt in (new, old, new):
        server.serve(prompt)
    server = Server(0, 160, files=list(server.files.values()))
    server.serve(fresh(30))
    assert (server.resume(old), server.resume(new)) == (50, 80)


@pytest.mark.parametrize("disk", ["hung", "failing"])
def test_dram_takes_new_blocks_whatever_the_disk_does(disk):
    server = Server(64, 1000)
    server.disk = disk
    for _ in range(30):
        prompt = fresh(16)
        server.serve(prompt)
        assert server.serve(prompt) == 16
    assert server.counts["dropped_blocks", "disk_behind"] >= 30 * 16 - 64


@pytest.mark.parametrize("disk", ["hung", "failing"])
def test_dram_takes_new_blocks_when_a_full_disk_stops(disk):
    server = Server(64, 128)
    server.learn()
    server.disk, hits = disk, []
    for _ in range(20):
        prompt = fresh(12)
        server.serve(prompt)
        hits.append(server.serve(prompt))
    assert hits[10:] == [12] * 10


def test_what_returns_outlives_what_does_not():
    assert Server(128).learn() > 3 * Server(128, placement="flat").learn()


def test_the_gate_spares_the_disk_what_never_returns():
    server = Server(64, 128)
    server.learn(400)
    written = sum(len(job.keys) for job in server.jobs if isinstance(job, Write))
    assert server.counts["dropped_blocks", "write_gate"] > written


@pytest.mark.parametrize(("dram", "disk", "blocks"), [(128, 0, 24), (32, 128, 60), (0, 128, 24)])
def test_a_full_cache_takes_a_prompt_of_its_worst_class(dram, disk, blocks):
    server, prompt = Server(dram, disk), fresh(blocks)
    server.learn()
    server.serve(prompt)
    assert server.serve(prompt) == blocks


def test_a_preempted_request_is_not_a_return():
    server = Server(64)
    for _ in range(100):
        server.serve(fresh(8), preempted=True)
    assert server.cache.policy.order.typical_value == 0


def test_flat_binds_a_block_to_one_medium():
    server, prompts = Server(16, 32, "flat"), [fresh(16) for _ in range(3)]
    assert [server.serve(prompt) for prompt in prompts * 2] == [0, 0, 0, 16, 16, 16]
    writes = [job for job in server.jobs if isinstance(job, Write)]
    assert [key for job in writes for key in job.keys] == prompts[1] + prompts[2]
    assert all(job.from_gpu for job in writes)
    assert not any(e.slots and e.on_disk for e in server.planner.cache.extents.values())


def test_flat_reclaims_the_idlest_conversation_from_both_media():
    server, first, second = Server(16, 32, "flat"), fresh(24), fresh(24)
    for prompt in (first, second, fresh(24)):
        server.serve(prompt)
    assert (any(server.stored(first)), server.resume(second)) == (False, 24)


@settings(max_examples=40)
@given(PLACEMENTS, st.sampled_from([(64, 0), (0, 64), (16, 64)]), st.randoms())
def test_eviction_strands_no_prefix_without_its_window(placement, sizes, rng):
    server, talks = Server(*sizes, placement, window=3), [[] for _ in range(6)]
    for turn in range(24):
        which = (turn + rng.randrange(3)) % 6
        talks[which] = fresh(rng.randint(1, 4), talks[which])
        server.serve(talks[which])
        for talk in talks:
            # An extent of two blocks may end one past the resume.
            assert sum(server.stored(talk)) <= server.resume(talk) + 1


def test_a_lost_window_cuts_back_to_the_one_before():
    server, first = Server(0, 200, window=2), fresh(10)
    second = fresh(10, first)
    server.serve(first)
    server.serve(second)
    server.lose(next(f.name for f in server.files.values() if (f.group, f.start) == (1, 18)))
    assert server.stored(second) == [True] * 10 + [False] * 10
    assert server.serve(second) == 10
    server.check_books()


def test_emptying_a_hybrid_s_dram_leaves_its_files():
    server = Server(16, 200, window=2)
    server.serve(fresh(10))
    files = set(server.files)
    server.planner.clear_dram()
    server.settle()
    assert set(server.files) == files != set()
    assert server.cache.usage.used[DRAM] == 0


def test_history_stays_within_its_budget():
    tracemalloc.start()
    history = History(budget_bytes=1 << 20)
    for number in range(10_000):
        samples = array("q", range(number << 40, (number << 40) + 20))
        history.add(Segment(samples, 1, 0, EvictionGroup(number)))
        history.trim()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 1 << 20
    assert [len(segment.samples) for segment in history.walk(samples[:4])] == [4]


@pytest.mark.parametrize("in_a_step", [True, False])
def test_a_neighbours_failed_load_empties_the_gpu_cache_if_a_step_used_it(in_a_step, monkeypatch):
    planner, emptied = Server(8).planner, []
    monkeypatch.setattr(Gpu, "evict_all", lambda self: emptied.append(self))
    if in_a_step:
        planner.defer_saves()
    planner.reject_unverified()
    assert bool(emptied) == in_a_step
