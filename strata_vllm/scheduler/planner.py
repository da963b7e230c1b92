"""Follows each request from arrival to finish, and turns each step into a plan."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator

from strata_vllm.config import MIB, Settings
from strata_vllm.protocol import (
    Erase,
    ErasureSeen,
    FileEvent,
    Handshake,
    Plan,
    PollWorkers,
    Report,
    new_counts,
)
from strata_vllm.scheduler import cohorts
from strata_vllm.scheduler.costs import Costs
from strata_vllm.scheduler.flat import Flat
from strata_vllm.scheduler.index import Index, Match, Span
from strata_vllm.scheduler.jobs import Jobs
from strata_vllm.scheduler.loads import Loads, Offer
from strata_vllm.scheduler.prefetch import Prefetcher
from strata_vllm.scheduler.saves import Saves
from strata_vllm.scheduler.shape import Engine, GpuPool, Sequence
from strata_vllm.scheduler.surveys import Surveys
from strata_vllm.scheduler.tiered import Tiered
from strata_vllm.scheduler.tiers import Room, Tiers
from strata_vllm.scheduler.weights import Salts

_EXTENT_BYTES = 256 * MIB
# A tier is at least this many extents, so that one eviction takes little of it.
_EXTENTS_PER_TIER = 16
# No request waits for another's work for longer, whatever becomes of that work.
_MAX_WAIT_S = 60.0
# After this long without a step, other servers may have written what a new request needs.
_IDLE_S = 0.5

PLACEMENTS: dict[str, type[Tiers]] = {"tiered": Tiered, "flat": Flat}

_MISS = Offer(0, layerwise=False)


class Planner:
    """Call `arrive`, then `lookup` and `admit`, `advance` and `finish`; `plan` and `hear` a step.

    Nothing here waits: an answer that is not ready is None, and vLLM asks again.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        gpu: GpuPool,
        hellos: list[Handshake],
        clock: Callable[[], float] = time.time,
        placement: type[Tiers] | None = None,
    ) -> None:
        self._settings, self._engine, self._gpu, self._clock = settings, engine, gpu, clock
        self.counts = new_counts()
        self.jobs = Jobs(ranks=len(hellos))
        self.index = Index(engine)
        room = _size_groups(engine, hellos)
        placement = placement or PLACEMENTS[settings.placement]
        self.tiers = placement(self.index, self.jobs, self.counts, room, engine)
        # What a slot takes over all the pools of the engine.
        self.slot_bytes = sum(hello.slot_bytes for hello in hellos if hello.shard is not None)
        self.costs = Costs(clock)
        self.saves = Saves(engine, gpu, self.tiers)
        self.loads = Loads(settings, engine, gpu, self.tiers, self.costs)
        self.prefetcher = Prefetcher(gpu, self.tiers, self.loads.follow)
        self._salts = Salts(len(hellos))
        self._checkpoints_forks = settings.coalesce and not all(g.dense for g in engine.groups)
        self._live: dict[Sequence, None] = {}
        self._admitted: set[Sequence] = set()
        self.prefilling: dict[Sequence, None] = {}
        self.surveys = Surveys(self.jobs, self._match_again)
        # Set to hear that weights have changed under KV that was already computed.
        self.on_new_weights: Callable[[], None] = lambda: None
        self._planned_at = clock()
        # vLLM admits a request right after its lookup, so one offer is enough to remember.
        self._offered: tuple[Sequence, Match, Offer] | None = None
        self.greet(hellos)

    def greet(self, hellos: list[Handshake]) -> None:
        """Takes what the workers hold on disk, at start and again on waking from sleep."""
        self.saves.drop_held("sleep")
        files = [news for hello in hellos for news in hello.files]
        with _collector_paused():
            self._hear_files(sorted(files, key=lambda news: getattr(news, "used_at", 0)))

    def arrive(self, sequence: Sequence) -> bool:
        """Returns whether some of the prompt is stored."""
        now = sequence.arrived_at = self._clock()
        sequence.woke_engine = now - self._planned_at > _IDLE_S
        was_idle = sequence.woke_engine and not self._live
        self._live[sequence] = None
        if self.surveys.check_doubted_weights():
            self._guard_impatient([sequence])
        self._identify(sequence)
        out_of_date = sequence.salt is None or (was_idle and self.tiers.room.disk_bytes)
        survey = self.surveys.send() if out_of_date else 0
        limit = self._limit(sequence.prompt_tokens)
        match = self._match(sequence, 0, limit)
        if self._checkpoints_forks:
            # Now, since vLLM asks nothing about it until the leader's prefill is nearly over.
            cohorts.follow(self._engine, sequence, match.tokens, self.prefilling)
        if self.surveys.hold(sequence, survey, incomplete=match.tokens < limit):
            return bool(self.index.by_name)
        self._visit(sequence, match)
        return bool(match.spans)

    def lookup(self, sequence: Sequence, local: int, tokens: int) -> Offer | None:
        """What can be loaded beyond the GPU's `local` tokens of `tokens`, or None for not yet."""
        sequence.local_tokens, now = local, self._planned_at
        patient = now - (sequence.waiting_since or now) < _MAX_WAIT_S
        if sequence in self.surveys.waiting or (
            patient and sequence.still_waits and sequence.still_waits()
        ):
            return None
        sequence.still_waits = None
        self.requeue(sequence)
        if self.surveys.awaits_weights(sequence):
            return None  # even its hit on the GPU may be of the old weights
        self._identify(sequence)
        if not sequence.may_load:
            return _MISS
        limit = self._limit(tokens)
        match = self._worthwhile(sequence, local, limit)
        if self._should_wait(sequence, match):
            sequence.waiting_since = sequence.waiting_since or self._clock()
            if patient:
                return None
            match = self._worthwhile(sequence, local, limit, ready_only=True)
        if match.dense_tokens > match.tokens:
            sequence.junction_tokens = match.dense_tokens
        elif self._checkpoints_forks and sequence.junction_tokens <= match.tokens:
            waiting = (other for other in self._live if other not in self._admitted)
            sequence.junction_tokens = cohorts.next_fork(
                self._engine, sequence, match.tokens, waiting
            )
        if not match.spans:
            return _MISS
        offer = self.loads.offer(sequence, match, tokens, alone=len(self._live) == 1)
        self._offered = (sequence, match, offer) if offer else None
        return offer

    def admit(self, sequence: Sequence, tokens: int, external: int) -> dict[str, int]:
        """vLLM gave the request blocks, `external` tokens of them for us to fill.

        Returns those tokens by tier. A background load's request is admitted again when it runs.
        """
        self.loads.release(sequence)
        if sequence in self._admitted:
            self.loads.add_compute(tokens - sequence.computed_tokens)
            return {}
        self._admitted.add(sequence)
        self.prefilling[sequence] = None
        local = sequence.local_tokens
        sequence.cursors, sequence.stored_at = {}, self._clock()
        sequence.computed_tokens = local + external
        sequence.waiting_since = sequence.still_waits = None
        self.counts["lookup_tokens", ""] += tokens - local
        if sequence.joined_cohort:
            sequence.joined_cohort = False
            self.counts["coalesced_requests", ""] += 1
        self.prefetcher.remove(sequence)
        self.tiers.admit(sequence)
        hits = self._start_load(sequence, external) if external else {}
        if sequence not in self.loads.parked:
            self.loads.add_compute(tokens - sequence.computed_tokens)
        return hits

    def advance(self, sequence: Sequence, computed_tokens: int, final: bool = False) -> None:
        """Once the step being planned has run, the request has KV for that many tokens."""
        if not self.is_running(sequence):
            return
        sequence.computed_tokens = computed_tokens
        if sequence.salt is None and sequence.revisions == self._salts.revisions:
            self._identify(sequence)  # its adapter was loaded by its first step
        self.saves.consider(sequence, self._clock(), final, crowded=len(self._live) > 1)
        if computed_tokens >= sequence.prompt_tokens:
            self.prefilling.pop(sequence, None)

    def is_running(self, sequence: Sequence) -> bool:
        return sequence in self._admitted and sequence not in self.loads.parked

    def requeue(self, sequence: Sequence) -> None:
        """The request lost its blocks, to preemption or to a failed load."""
        self.loads.release(sequence)
        self._admitted.discard(sequence)
        self.prefilling.pop(sequence, None)

    def finish(self, sequence: Sequence, computed_tokens: int) -> None:
        self.advance(sequence, computed_tokens, final=True)
        self.requeue(sequence)
        self.prefetcher.remove(sequence)
        self.surveys.waiting.pop(sequence, None)
        self._live.pop(sequence, None)
        self._offered = None

    def plan(self) -> Plan:
        now = self._planned_at = self._clock()
        self.saves.release(next(iter(self.loads.unverified), None))
        self.prefetcher.pump(now)
        self.tiers.tick()
        self.loads.end_step(now)
        return self.jobs.take_plan()

    def hear(self, report: Report) -> None:
        self.costs.observe(report)
        for key, value in report.counts.items():
            self.counts[key] += value
        if sum(self._salts.hear(weights) for weights in report.weights):
            self._leave_old_weights()
        self._hear_files(report.files)
        for done in report.done:
            for name in done.bad:
                self.tiers.discard_file(name)
            if done.failed and done.job in self.loads.unverified:
                self.reject_unverified()
            self.jobs.answer(done)
        if ("seconds", "disk_read") in report.counts:
            self.loads.abandon_slow(self._clock())
        self.tiers.tick()

    @property
    def busy(self) -> bool:
        """Whether steps must go on with no request, since results travel only with steps."""
        return bool(self.jobs or self.saves.pinned_blocks or self.jobs.plan.deletes)

    @property
    def idle_s(self) -> float:
        """Since the last step. The workers' news of the folder is as old."""
        return abs(self._clock() - self._planned_at)  # the clock may have been set back

    def doubt_weights(self, model: bool = True) -> None:
        """No request is admitted until the workers have said whether their weights changed."""
        self.surveys.doubt_weights(model)
        self._guard_impatient(self._live.keys() - self._admitted)

    def isolate(self, sequence: Sequence) -> None:
        """The request goes on, and leaves nothing that another could hit."""
        sequence.store_tokens = 0
        self._gpu.isolate(sequence.id)

    def doubt_step(self) -> None:
        """Holds saves back until this step has reported, since it or a load in it may fail."""
        job = PollWorkers(check_weights=False)
        self.jobs.send(job, lambda ok: self.loads.unverified.pop(job.id))
        self.loads.unverified[job.id] = None

    def reject_unverified(self, cause: str = "failed_load") -> None:
        """A load or a step has failed. If any step is in doubt, all computed since is suspect.

        That includes requests which have already left. Failures are rare, so everything goes.
        """
        if self.loads.unverified:
            self._gpu.forget_all()
            self.saves.drop_held(cause)

    def clear_dram(self) -> None:
        self.saves.drop_held("reset")
        self.tiers.clear_dram()

    def forget_all(self) -> None:
        """Leaves only the files, which the next handshake lists again."""
        self.tiers.clear()
        self._erase(math.inf, self._live)

    def erase_all(self) -> None:
        """Erases both tiers, for the replicas that share the folder too."""
        self.forget_all()
        if self.tiers.room.disk_bytes:
            self.jobs.send(Erase(os.urandom(8)), lambda ok: None)

    def _erase(self, before: float, requests: Iterable[Sequence]) -> None:
        """Requests that arrived before then keep running, but nothing of theirs is kept."""
        if before == math.inf:
            self.saves.drop_held("reset")
        self.tiers.erase(before)
        self._gpu.forget_all()
        for sequence in requests:
            if sequence.arrived_at < before:
                self.isolate(sequence)

    def _guard_impatient(self, queued: Iterable[Sequence]) -> None:
        """vLLM lets no request wait that may not load, though it can hit on the GPU."""
        if not all(sequence.may_load for sequence in queued):
            self._gpu.forget_all()

    def _leave_old_weights(self) -> None:
        self._gpu.forget_all()
        self.saves.drop_held("new_weights")
        # Their next blocks rest on the old weights, and would be cached under the usual hashes.
        for sequence in self._admitted:
            if sequence.salt is None or sequence.salt != self._salts.salt(sequence.adapter):
                self.isolate(sequence)
        self.on_new_weights()

    def _limit(self, tokens: int) -> int:
        return self._engine.align(tokens - self._engine.reserved_tokens)

    def _identify(self, sequence: Sequence) -> None:
        if sequence.salt is None or sequence.revisions != self._salts.revisions:
            sequence.salt = self._salts.salt(sequence.adapter)
            sequence.revisions = self._salts.revisions

    def _match(self, sequence: Sequence, local: int, limit: int, ready_only: bool = False) -> Match:
        if sequence.salt is None:
            return Match(local, [], local)
        return self.index.match(sequence, local, limit, ready_only)

    def _worthwhile(
        self, sequence: Sequence, local: int, limit: int, ready_only: bool = False
    ) -> Match:
        """The match, cut back to what DRAM holds if the rest is computed sooner than read."""
        match = self._match(sequence, local, limit, ready_only)
        cold = [span for span in match.spans if span.disk_blocks and span.extent.on_disk]
        if cold:
            warm = min((s.stop - s.disk_blocks) * s.extent.group.block_tokens for s in cold)
            if self.costs.disk_is_slower(cold, match.tokens - warm):
                return self._match(sequence, local, warm, ready_only)
        return match

    def _visit(self, sequence: Sequence, match: Match) -> None:
        spans: list[Span] = match.spans
        if len(self._engine.groups) > 1 and sequence.salt is not None:
            # Full-attention blocks past the last resume are about to get one, at the junction.
            spans = [span for span in spans if not span.extent.group.dense]
            for group in self._engine.groups:
                stop = match.dense_tokens // group.block_tokens if group.dense else 0
                spans += self.index.spans(sequence, group, 0, stop)
        self.tiers.visit(sequence, [span.extent for span in spans])
        if sequence.may_load:
            self.prefetcher.add(sequence, match.spans)

    def _should_wait(self, sequence: Sequence, match: Match) -> bool:
        if self._settings.coalesce:
            loading = next(filter(None, map(self.loads.follow, match.spans)), None)
            if wait := loading or cohorts.follow(
                self._engine, sequence, match.tokens, self.prefilling
            ):
                sequence.still_waits, sequence.joined_cohort = wait, True
                return True
        return any(span.pending for span in match.spans)

    def _start_load(self, sequence: Sequence, external: int) -> dict[str, int]:
        assert self._offered and self._offered[0] is sequence, "admitted without a lookup"
        _, match, offer = self._offered
        if external != offer.tokens:
            match = self._match(sequence, sequence.local_tokens, sequence.computed_tokens, True)
            assert match.tokens == sequence.computed_tokens, "vLLM cut a hit where none can end"
        if self._engine.has_neighbours:
            sequence.borrowed = any(span.extent.borrowed for span in match.spans)
        blocks = sum(span.stop - span.first for span in match.spans)
        from_disk = external * sum(span.disk_blocks for span in match.spans) // blocks
        hits = {"dram": external - from_disk, "disk": from_disk}
        for tier, tokens in hits.items():
            self.counts["hit_tokens", tier] += tokens
        self.loads.start(sequence, match.spans, offer, self._clock(), on_failure=self.requeue)
        return hits

    def _match_again(self, sequence: Sequence) -> None:
        self._identify(sequence)
        self._visit(sequence, self._match(sequence, 0, self._limit(sequence.prompt_tokens)))

    def _hear_files(self, files: list[FileEvent]) -> None:
        now = self._clock()
        for news in files:
            if isinstance(news, ErasureSeen):
                # A request that woke the engine to ask for this news came after the erasure.
                later = {sequence for sequence in self.surveys.waiting if sequence.woke_engine}
                self._erase(news.before, self._live.keys() - later)
                obeyed = self.tiers.erasures_obeyed
                self.tiers.erasures_obeyed = obeyed | {news.source: news.number}
            else:
                self.tiers.hear(news, now)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """It would walk the growing index again and again, for a third of the time to build it."""
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        resume()


def _size_groups(engine: Engine, hellos: list[Handshake]) -> Room:
    """Fills in the groups' sizes from the ranks' handshakes, and returns the room that all have."""
    writers = [hello for hello in hellos if hello.shard is not None]
    room = Room(min(h.slots for h in hellos), min(h.disk_bytes for h in hellos), len(writers))
    for group in engine.groups:
        costs = [hello.groups[group.id] for hello in writers]
        group.block_bytes = max(cost.block_bytes for cost in costs)
        group.disk_block_bytes = sum(cost.disk_block_bytes for cost in costs)
        group.disk_extent_bytes = sum(cost.disk_extent_bytes for cost in costs)
        tier_blocks = (room.slots, room.disk_bytes // group.disk_block_bytes)
        limits = [_EXTENT_BYTES // group.block_bytes, *(cost.max_extent_blocks for cost in costs)]
        limits += [blocks // _EXTENTS_PER_TIER for blocks in tier_blocks if blocks]
        group.extent_blocks = max(1, min(limits))
    return room
