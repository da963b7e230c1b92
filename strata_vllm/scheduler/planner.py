"""Moves each request through its states, turns each step into a plan, and applies the reports."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.cache.extent import DISK, total_blocks
from strata_vllm.cache.index import Match
from strata_vllm.cache.manager import CacheManager, DramFill, FileWrite
from strata_vllm.cache.policies.flat import FlatPolicy
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.cache.policies.tiered import TieredPolicy
from strata_vllm.config import Settings
from strata_vllm.protocol import (
    Direction,
    Erase,
    ErasureSeen,
    FileAdded,
    FileEvent,
    Handshake,
    Plan,
    PollWorkers,
    RankWeights,
    Report,
    new_counts,
)
from strata_vllm.scheduler.capacity import size_cache
from strata_vllm.scheduler.costs import CostModel
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.jobs import EndedJob, JobTracker
from strata_vllm.scheduler.loads import Loads, PendingLoad
from strata_vllm.scheduler.lookup import Lookup
from strata_vllm.scheduler.polls import WorkerPolls
from strata_vllm.scheduler.prefetch import Prefetcher
from strata_vllm.scheduler.request import (
    DECODING,
    FINISHED,
    LOADING,
    NEW,
    POLLING,
    PREFILLING,
    WAITING,
    Offer,
    Request,
    RequestState,
    RequestTable,
    Wait,
    WaitForLoad,
    WaitForPoll,
    WaitForPrefill,
    WaitForRoom,
    WaitForWeights,
)
from strata_vllm.scheduler.save_queue import PendingSave, SaveQueue
from strata_vllm.scheduler.saves import Saver
from strata_vllm.scheduler.split import Helper, Splitter
from strata_vllm.scheduler.weights import WeightDigests

# After this long without a step, replicas may have written what a new request needs.
_IDLE_S = 0.5

POLICIES: dict[str, type[LruPolicy]] = {"tiered": TieredPolicy, "flat": FlatPolicy}


class Planner:
    """`vllm_compat.scheduler.SchedulerAdapter` calls it from vLLM's hooks. No method blocks."""

    def __init__(
        self,
        settings: Settings,
        engine: EngineConfig,
        gpu: GpuPool,
        handshakes: list[Handshake],
        clock: Callable[[], float] = time.time,
        policy: type[LruPolicy] | None = None,
    ) -> None:
        self._engine, self._gpu, self._clock = engine, gpu, clock
        counts = self.counts = new_counts()
        usage = size_cache(engine, handshakes)
        shards = sum(handshake.shard is not None for handshake in handshakes)
        policy = policy or POLICIES[settings.placement]
        cache = self.cache = CacheManager(engine, policy, usage, shards, counts)
        jobs = self.jobs = JobTracker(ranks=len(handshakes))
        costs = self._costs = CostModel()
        self.requests, self.polls = RequestTable(), WorkerPolls(jobs)
        self.save_queue = SaveQueue(gpu, cache, jobs, counts)
        self.saver = Saver(engine, gpu, cache, self.save_queue, counts)
        self._loads = Loads(engine, gpu, cache, jobs, costs)
        self.prefetcher = Prefetcher(gpu, cache, jobs, costs, self._loads.leader_of)
        self.splitter = Splitter(engine, gpu, self.requests, self._loads, costs)
        self._lookup = Lookup(
            settings,
            engine,
            gpu,
            cache.index,
            self.requests,
            self.polls,
            self._loads,
            costs,
            self.splitter,
        )
        self._digests = WeightDigests(len(handshakes))
        # Set to be told when weights have changed under KV that was already computed.
        self.on_new_weights: Callable[[], None] = lambda: None
        self._planned_at = clock()
        self._refused_loads: dict[Request, WaitForRoom] = {}
        self._refused_readers = 0
        self.on_handshake(handshakes)

    # Questions, which change nothing

    @property
    def has_disk(self) -> bool:
        return self.cache.usage.capacity[DISK] > 0

    @property
    def has_work(self) -> bool:
        """Whether steps must go on with no request, since results travel only with steps."""
        return bool(self.jobs or self.save_queue or self.cache.deletes)

    @property
    def idle_s(self) -> float:
        """Since the last step, and so since the workers could last report."""
        return abs(self._clock() - self._planned_at)  # the clock may have been set back

    def may_load_async(self, request: Request) -> bool:
        return self._lookup.may_load_async(request)

    def lookup(
        self, request: Request, local_tokens: int, num_tokens: int, fork_tokens: int = 0
    ) -> Offer | Wait:
        """The answer goes on to `update_state_after_alloc` or to `on_not_admitted`."""
        return self._lookup.answer(request, local_tokens, num_tokens, fork_tokens, self._clock())

    # A request's life

    def on_new_request(self, request: Request, paused: bool = False) -> None:
        """In a pause it stays NEW until `on_resume`, since jobs would make the engine step."""
        self.requests.add(request)
        request.arrived_at = self._clock()
        request.woke_engine = not paused and self.idle_s > _IDLE_S
        self._take_digest(request)
        match = self._match_prompt(request)
        if not paused:
            self._enqueue(request, match)

    def on_resume(self) -> None:
        for request in list(self.requests[NEW]):
            request.arrived_at = self._clock()
            self._enqueue(request, self._match_prompt(request))

    def on_not_admitted(self, request: Request, wait: Offer | Wait) -> None:
        """vLLM has left the request in its queue: told to wait, or short of blocks or tokens."""
        if isinstance(wait, Offer):
            request.wait = None
            return
        if isinstance(wait, WaitForRoom) and wait.disk_bytes:
            self._refused_loads[request] = wait
        if wait is request.wait or isinstance(wait, WaitForPoll):
            return
        request.wait = wait
        if isinstance(wait, WaitForWeights):
            self.polls.check_stale_weights()
            request.awaited_poll = self.polls.latest_of_weights
            return
        request.waiting_since = request.waiting_since or self._clock()
        request.coalesced |= isinstance(wait, WaitForLoad | WaitForPrefill)
        if isinstance(wait, WaitForPrefill):
            _ask_for_fork(wait)

    def update_state_after_alloc(
        self, request: Request, offer: Offer, tokens: int, external: int
    ) -> dict[str, int]:
        """vLLM has given a waiting request blocks, and wants `external` tokens of the offer.

        Returns those tokens by tier.
        """
        self.polls.check_stale_weights()
        local = request.local_tokens = offer.local_tokens
        request.computed_tokens, request.fork_tokens = local + external, offer.fork_tokens
        request.next_to_save, request.saved_at = {}, self._clock()
        self.counts["lookup_tokens", ""] += tokens - local
        if request.coalesced:
            self.counts["coalesced_requests", ""] += 1
        request.wait, request.waiting_since, request.coalesced = None, None, False
        self.prefetcher.remove(request)
        self.cache.on_admitted(request)
        hits = self._start_load(request, offer, external) if external else {}
        if external and not offer.layerwise:
            self._set_state(request, LOADING)
        else:
            self.on_run(request, tokens)
        return hits

    def on_run(self, request: Request, tokens: int) -> None:
        """The request joins this step. After a background load, vLLM allocates a second time."""
        if not request.is_running:
            self._set_state(request, PREFILLING)
        self._loads.add_compute(request.computed_tokens, tokens)

    def on_scheduled(self, request: Request, computed_tokens: int, final: bool = False) -> None:
        """Once the step being planned has run, the request has KV for that many tokens."""
        if request.is_running:
            request.computed_tokens = computed_tokens
            self.saver.save_computed(request, self._clock(), final)
            if request.state is PREFILLING and computed_tokens >= request.prompt_tokens:
                self._set_state(request, DECODING)

    def on_preempted(self, request: Request) -> None:
        """The request has lost its blocks, to preemption or to a failed load."""
        if request.has_blocks:
            self._set_state(request, WAITING)
            self._take_digest(request)

    def request_finished(self, request: Request, computed_tokens: int) -> None:
        self.on_scheduled(request, computed_tokens, final=True)
        self.prefetcher.remove(request)
        self._set_state(request, FINISHED)

    # Steps

    def on_handshake(self, handshakes: list[Handshake]) -> None:
        """Takes what the workers hold on disk, at the start and after a sleep or a checkpoint."""
        self.save_queue.drop_deferred("sleep")
        self.cache.on_handshake()
        events = [event for handshake in handshakes for event in handshake.file_events]
        events.sort(key=lambda event: event.used_at if isinstance(event, FileAdded) else -math.inf)
        with _gc_disabled():
            self._on_file_events(events)

    def plan_helper(self, paused: bool = False) -> Helper | None:
        """What a split load's helper may compute in the step that is about to be scheduled."""
        if paused or self.polls.weights_unknown:
            self.splitter.stop()
            return None
        return self.splitter.plan_step(self._refused_readers)

    def on_helper_scheduled(self, computed_tokens: int) -> None:
        """Called in every step while it runs, with or without new tokens."""
        verified = not self.save_queue.unverified
        self.counts["split_tokens", ""] += self.splitter.on_scheduled(computed_tokens, verified)

    def build_plan(self) -> Plan:
        now = self._planned_at = self._clock()
        self.save_queue.send_verified(now)
        if self._lacks_gpu_blocks():
            self.save_queue.cancel_slow_direct_writes(now)
        self.prefetcher.start_reads(now)
        self.save_queue.send_writes_from_dram()
        self._loads.end_step(self._refused_loads, now)
        self._refused_readers, self._refused_loads = len(self._refused_loads), {}
        plan = self.jobs.take_plan()
        plan.deletes, plan.touches = self.cache.take_file_changes()
        return plan

    def update_from_output(self, report: Report) -> None:
        now = self._clock()
        for key, value in report.counts.items():
            self.counts[key] += value
        for transfer in report.transfers:
            self.counts["bytes", transfer.direction.value] += transfer.size
            self.counts["seconds", transfer.direction.value] += transfer.seconds
            self._costs.add_transfer(transfer, now)
        for step in report.steps:
            self._costs.add_step(step)
        self._loads.on_progress(report.read_bytes)
        if report.weights:
            self._update_digests(report.weights)
        self._on_file_events(report.file_events)
        for result in report.results:
            # At the first rank's failure, since vLLM acts on that one too.
            if result.failed and result.job in self.save_queue.unverified:
                self.reject_unverified()
            if ended := self.jobs.on_result(result):
                self._on_job_end(ended)
        if any(transfer.direction is Direction.DISK_READ for transfer in report.transfers):
            self._loads.cancel_slow(now)
        self.save_queue.send_writes_from_dram()

    def on_shutdown(self) -> None:
        """The server is stopping, and DRAM with it. Called in every step from then on."""
        if self.has_disk:
            self.cache.on_shutdown()
            self.save_queue.send_writes_from_dram()

    # KV that must not be reused

    def mark_weights_stale(self, model: bool = True) -> None:
        """No request is admitted until the workers have said whether their weights changed."""
        self.polls.mark_weights_stale(model)
        self._protect_from_stale_hits(self.requests.of(POLLING, WAITING))

    def isolate(self, request: Request) -> None:
        """The request goes on, and leaves nothing that another could hit."""
        request.max_save_tokens, request.may_split = 0, False
        self._gpu.isolate(request.id)

    def defer_saves(self) -> None:
        """Holds saves back until this step has reported, since it or a load in it may fail."""
        self.save_queue.defer_until(self.jobs.send(PollWorkers()))

    def reject_unverified(self, cause: str = "failed_load") -> None:
        """A load or a step has failed, so all that was computed since may be wrong.

        That includes requests which have already left. Failures are rare, so everything goes.
        """
        if self.save_queue.unverified:
            self._gpu.evict_all()
            self.splitter.stop()
            self.save_queue.drop_deferred(cause)

    def clear_dram(self) -> None:
        self.save_queue.drop_deferred("reset")
        self.cache.drop_from_dram(self.cache.extents.values())

    def forget_all(self) -> None:
        """Leaves only the files, which the next handshake lists again."""
        self.cache.clear()
        self._erase(math.inf, self.requests)

    def erase_all(self) -> None:
        """Erases both tiers, for the replicas that share the folder too."""
        self.forget_all()
        if self.has_disk:
            self.jobs.send(Erase(os.urandom(8)))

    def _set_state(self, request: Request, state: RequestState) -> None:
        if request.state is LOADING:
            self._loads.release(request)
        self.requests.move(request, state)

    def _enqueue(self, request: Request, match: Match) -> None:
        polls = self.polls
        polls.check_stale_weights()
        if polls.weights_unknown:
            self._protect_from_stale_hits([request])
        was_idle = self.idle_s > _IDLE_S and len(self.requests) == len(self.requests[NEW])
        if request.weights_digest is None or (was_idle and self.has_disk):
            polls.send()
        # Tell the leader on arrival: vLLM looks this request up only near the leader's last step.
        if self._engine.is_hybrid and (wait := self._lookup.find_prefill(request, match)):
            _ask_for_fork(wait)
        can_gain = match.tokens < self._engine.longest_hit(request.prompt_tokens)
        if request.may_load and polls.latest > polls.answered and (can_gain or polls.required):
            request.awaited_poll = polls.latest
            self._set_state(request, POLLING)
        else:
            self._start_waiting(request, match)

    def _start_waiting(self, request: Request, match: Match) -> None:
        self._set_state(request, WAITING)
        spans = match.spans
        if len(self._engine.groups) > 1:
            # Matching full-attention blocks past the hit count as used too. This request will
            # save the window or state that they lack.
            spans = [span for span in spans if not span.extent.group.full_attention]
            for group in self._engine.groups:
                stop = match.full_attention_tokens // group.block_tokens * group.full_attention
                spans += self.cache.index.spans(request, group, 0, stop)
        self.cache.on_new_request(request, (span.extent for span in spans))
        if request.may_load:
            self.prefetcher.add(request, match.spans)

    def _match_prompt(self, request: Request) -> Match:
        match = self._lookup.match(request, 0, self._engine.longest_hit(request.prompt_tokens))
        request.stored_tokens = match.tokens
        return match

    def _start_load(self, request: Request, offer: Offer, external: int) -> dict[str, int]:
        if external != offer.tokens:
            match = self._lookup.match(request, offer.local_tokens, request.computed_tokens, True)
            assert match.tokens == request.computed_tokens, "vLLM cut a hit where none can end"
            offer = offer._replace(match=match)
        spans = offer.match.spans
        if self._engine.has_other_connectors:
            request.borrowed = any(span.extent.borrowed for span in spans)
        job = self._loads.start(request, offer, self._clock())
        if offer.layerwise:
            self.save_queue.defer_until(job.id)
        from_disk = external * sum(span.disk_blocks for span in spans) // total_blocks(spans)
        hits = {"dram": external - from_disk, "disk": from_disk}
        for tier, tokens in hits.items():
            self.counts["hit_tokens", tier] += tokens
        return hits

    def _lacks_gpu_blocks(self) -> bool:
        """Whether the first waiting request needs more blocks than are free."""
        if not (request := next(iter(self.requests[WAITING]), None)):
            return False
        blocks = sum(request.hashed_blocks(group) + 1 for group in self._engine.groups)
        return blocks > self._gpu.num_free_blocks()

    def _on_job_end(self, ended: EndedJob) -> None:
        job, record, ok = ended
        self.save_queue.on_verified(job.id)
        match record:
            case PendingLoad():
                if self._loads.complete(record, ok) and not ok:
                    self.on_preempted(record.request)
            case PendingSave():
                self.save_queue.complete(record, ok)
            case DramFill():
                self.prefetcher.complete(record, ok)
            case FileWrite():
                self.cache.complete(record, ok)
            case None if isinstance(job, PollWorkers):
                self.polls.on_answer(job.id)
                for request in list(self.requests[POLLING]):
                    if request.awaited_poll <= job.id:
                        self._start_waiting(request, self._match_prompt(request))

    def _on_file_events(self, events: list[FileEvent]) -> None:
        now = self._clock()
        for event in events:
            if isinstance(event, ErasureSeen):
                # A request that woke the engine came after the erasure that its poll has found.
                earlier = (r for r in self.requests if not (r.state is POLLING and r.woke_engine))
                self._erase(event.before, earlier)
                self.save_queue.on_erasure(event)
            else:
                self.cache.on_file_event(event, now)

    def _erase(self, before: float, requests: Iterable[Request]) -> None:
        """Requests that arrived before then keep running, but nothing of theirs is kept."""
        if before == math.inf:
            self.save_queue.drop_deferred("reset")
        self.cache.erase(before)
        self._gpu.evict_all()
        for request in requests:
            if request.arrived_at < before:
                self.isolate(request)

    def _protect_from_stale_hits(self, queued: Iterable[Request]) -> None:
        """A request that may not load cannot wait for a check, yet it can hit on the GPU."""
        if not all(request.may_load for request in queued):
            self._gpu.evict_all()

    def _take_digest(self, request: Request) -> None:
        request.weights_digest = self._digests.digest(request.lora_id)
        request.revisions = self._digests.revisions

    def _update_digests(self, reported: list[RankWeights]) -> None:
        if changed := self._digests.update(reported):
            self._gpu.evict_all()
            self.save_queue.drop_deferred("new_weights")
            self.on_new_weights()
        for request in self.requests:
            digest = request.weights_digest
            # A running request has no digest until its first step has loaded its adapter.
            adapter_is_new = digest is None and request.revisions == self._digests.revisions
            if adapter_is_new or not request.has_blocks:
                self._take_digest(request)
            elif changed and (digest is None or digest != self._digests.digest(request.lora_id)):
                # Its next blocks rest on the old weights, yet would get the usual hashes.
                self.isolate(request)


def _ask_for_fork(wait: WaitForPrefill) -> None:
    """Has the leader keep a window or state at the shared prefix's end, if none is still due."""
    if wait.leader.fork_tokens <= wait.leader.computed_tokens:
        wait.leader.fork_tokens = wait.shared_tokens


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Garbage collection would rescan the growing index, and take a third of its build time."""
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        resume()
