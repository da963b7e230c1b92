"""Loads in flight, the GPU blocks that they hold, and whether there is room or time for another."""

from dataclasses import dataclass

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.cache.extent import Extent, Span, total_blocks
from strata_vllm.cache.manager import CacheManager
from strata_vllm.protocol import Copy, Load, Read, response_ratio
from strata_vllm.scheduler.costs import CostModel
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.jobs import JobTracker
from strata_vllm.scheduler.request import Offer, Request, WaitForRoom

# How much longer than its own compute a step may take for layer-wise loads: about what the
# background path costs in extra steps, or, with no other request to delay, a little more.
_SHARED_STALL_S = 0.002
_LONE_STALL_S = 0.05
# The share of the GPU's blocks that background loads from disk may hold, and that those from DRAM
# may hold besides. vLLM cannot preempt a loading request.
_BACKGROUND_SHARE = 0.4


@dataclass(slots=True, eq=False)
class PendingLoad:
    request: Request
    offer: Offer
    job: Load
    started_at: float
    # Until its job has ended or been cancelled.
    in_flight: bool = True


class Loads:
    def __init__(
        self,
        engine: EngineConfig,
        gpu: GpuPool,
        cache: CacheManager,
        jobs: JobTracker,
        costs: CostModel,
    ) -> None:
        self._engine, self._gpu, self._cache = engine, gpu, cache
        self._jobs, self._costs = jobs, costs
        # The loads of the requests that are LOADING, and their spans by extent.
        self._background: dict[Request, PendingLoad] = {}
        self._spans: dict[Extent, dict[Request, Span]] = {}
        # The GPU blocks that those hold, by whether they need the disk.
        self._held_blocks = {False: 0, True: 0}
        # What this step has taken on so far.
        self._step_load_s, self._step_tokens = 0.0, 0
        # The best of the disk loads that found no room in the last step, with its blocks. Room is
        # kept for it, or smaller loads could overtake it for ever.
        self._next_in_line: tuple[Request, int] | None = None

    def leader_of(self, span: Span) -> Request | None:
        """A request that is already bringing some of these blocks to the GPU."""
        for leader, other in self._spans.get(span.extent, {}).items():
            if other.first < span.stop and span.first < other.stop:
                return leader
        return None

    def fits_in_step(self, spans: list[Span], new_tokens: int, alone: bool) -> bool:
        """Whether this step's compute would hide a layer-wise load."""
        if (seconds := self._costs.load_seconds(spans)) is None:
            return False
        tokens = min(self._step_tokens + new_tokens, self._engine.step_tokens)
        stall = self._step_load_s + seconds - self._costs.step_seconds(tokens)
        return stall <= (_LONE_STALL_S if alone else _SHARED_STALL_S)

    def has_room(self, request: Request, blocks: int, from_disk: bool) -> bool:
        """For a background load. Any size fits if no blocks are held, or reserved for another."""
        held = self._held_blocks[from_disk]
        if from_disk and self._next_in_line and self._next_in_line[0] is not request:
            held += self._next_in_line[1]
        return not held or held + blocks <= self._engine.gpu_blocks * _BACKGROUND_SHARE

    def start(self, request: Request, offer: Offer, now: float) -> Load:
        spans = offer.match.spans
        job = Load(request.id, offer.layerwise, *self._sources(request, spans))
        job.revisions, job.timeout_s = request.revisions, self._costs.read_timeout_s(offer.tokens)
        self._jobs.send(job, load := PendingLoad(request, offer, job, now))
        for span in spans:
            self._cache.pin(span.extent)
        if offer.layerwise:
            self._step_load_s += self._costs.load_seconds(spans) or 0
            return job
        self._background[request] = load
        self._held_blocks[bool(job.reads)] += total_blocks(spans)
        if self._next_in_line and self._next_in_line[0] is request:
            self._next_in_line = None
        for span in spans:
            # With no prefix cache on the GPU, a follower gains only if this load fills DRAM.
            if self._engine.prefix_caching or span.disk_blocks:
                self._spans.setdefault(span.extent, {})[request] = span
        return job

    def complete(self, load: PendingLoad) -> bool:
        """Returns whether its request is still waiting for it."""
        load.in_flight = False
        for span in load.offer.match.spans:
            self._cache.unpin(span.extent)
        return self._background.get(load.request) is load

    def release(self, request: Request) -> None:
        """The request is no longer LOADING: it runs, has been sent back to the queue or is gone."""
        load = self._background.pop(request)
        self._cancel(load)
        self._held_blocks[bool(load.job.reads)] -= total_blocks(load.offer.match.spans)
        for extent, _, _ in load.offer.match.spans:
            if (spans := self._spans.get(extent)) is not None:
                spans.pop(request, None)
                if not spans:
                    del self._spans[extent]

    def cancel_slow(self, now: float) -> None:
        """Cancels loads that would, at the disk's measured rate, end later than a recompute."""
        for load in self._background.values():
            if load.job.reads:
                seconds = self._costs.load_seconds(load.offer.match.spans) or 0
                left_s = seconds - (now - load.started_at)
                if left_s > self._costs.recompute_seconds(load.offer.tokens):
                    self._cancel(load)

    def add_compute(self, tokens: int) -> None:
        """This step computes that many more tokens, which layer-wise loads can hide behind."""
        self._step_tokens += tokens

    def end_step(self, refused: dict[Request, WaitForRoom], now: float) -> None:
        """`refused` has the disk loads that found no room in this step."""
        self._step_load_s, self._step_tokens, self._next_in_line = 0.0, 0, None
        if refused:
            best = max(
                refused, key=lambda r: response_ratio(now - r.arrived_at, refused[r].disk_bytes)
            )
            self._next_in_line = best, refused[best].blocks

    def _cancel(self, load: PendingLoad) -> None:
        if load.in_flight:
            load.in_flight = False
            self._jobs.cancel(load.job.id)

    def _sources(self, request: Request, spans: list[Span]) -> tuple[list[Copy], list[Read]]:
        copies: dict[int, Copy] = {}
        reads = []
        for extent, first, stop in spans:
            group = extent.group.id
            blocks = self._gpu.blocks(request.id, group, first, stop)
            if slots := extent.slots[first - extent.start : stop - extent.start]:
                copy = copies.setdefault(group, Copy(group, [], []))
                copy.slots += slots
                copy.blocks += blocks[: len(slots)]
            if rest := blocks[len(slots) :]:
                offset = first - extent.start + len(slots)
                reads.append(Read(extent.name, group, len(extent.keys), offset, rest))
        return list(copies.values()), reads
