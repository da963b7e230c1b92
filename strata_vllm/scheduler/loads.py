"""Loads in flight, the GPU blocks that they hold, and whether there is room or time for another."""

from dataclasses import dataclass, field
from itertools import pairwise

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import Extent, Span, total_blocks
from strata_vllm.cache.index import Match
from strata_vllm.cache.manager import CacheManager
from strata_vllm.protocol import Copy, Load, Read, StepSize, response_ratio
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
# A split load drops whole reads, so it is cut into ones that take the drive about this long.
_SPLIT_READ_S = 0.02
# On a slow drive, a read still has at least this share of the tokens that one step may compute.
_READS_PER_STEP = 16
# A disk that is this many times slower than prefill adds too little to a split load.
SPLIT_SLOWNESS = 4


@dataclass(slots=True, eq=False)
class PendingLoad:
    request: Request
    offer: Offer
    job: Load
    started_at: float
    # Until its job has ended or been cancelled.
    in_flight: bool = True
    # What one rank needs from disk, and has read so far.
    needed_bytes: int = 0
    read_bytes: int = 0
    # The job's last reads, which a helper can replace: the token at which each ends, and its bytes.
    needed_reads: list[tuple[int, int]] = field(default_factory=list)
    trimmed_reads: int = 0
    # By cache group, the helper's blocks that the request gets, from its hit on the GPU onwards.
    head: dict[int, list[int]] = field(default_factory=dict)
    had_helper: bool = False

    @property
    def unread_bytes(self) -> int:
        return max(0, self.needed_bytes - self.read_bytes) if self.in_flight else 0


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
        self._step_load_s, self._step_size = 0.0, StepSize()
        # The best of the disk loads that found no room in the last step, with its blocks. Room is
        # kept for it, or smaller loads could overtake it for ever.
        self._next_in_line: tuple[Request, int] | None = None

    def leader_of(self, span: Span) -> Request | None:
        """A request that is already bringing some of these blocks to the GPU."""
        for leader, other in self._spans.get(span.extent, {}).items():
            if other.first < span.stop and span.first < other.stop:
                return leader
        return None

    def reading(self) -> list[PendingLoad]:
        """The background loads that still need the disk, oldest first."""
        return [load for load in self._background.values() if load.unread_bytes]

    def can_split(self, load: PendingLoad) -> bool:
        return load.in_flight and load.request.may_split and not load.had_helper

    def fits_in_step(self, match: Match, tokens: int, alone: bool) -> bool:
        """Whether this step's compute, with the request's own, would hide a layer-wise load."""
        if (seconds := self._costs.load_seconds(match.spans)) is None:
            return False
        compute_s = self._costs.step_seconds(self._step_with(match.tokens, tokens))
        stall = self._step_load_s + seconds - compute_s
        return stall <= (_LONE_STALL_S if alone else _SHARED_STALL_S)

    def has_room(self, request: Request, blocks: int, from_disk: bool) -> bool:
        """For a background load. Any size fits if no blocks are held, or reserved for another."""
        held = self._held_blocks[from_disk]
        if from_disk and self._next_in_line and self._next_in_line[0] is not request:
            held += self._next_in_line[1]
        return not held or held + blocks <= self._engine.gpu_blocks * _BACKGROUND_SHARE

    def start(self, request: Request, offer: Offer, now: float) -> Load:
        spans = offer.match.spans
        job = Load(request.id, offer.layerwise, [], [], revisions=request.revisions)
        job.timeout_s = self._costs.read_timeout_s(offer.local_tokens, offer.match.tokens)
        self._add_sources(load := PendingLoad(request, offer, job, now))
        self._jobs.send(job, load)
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

    def on_progress(self, read_bytes: dict[int, int]) -> None:
        for load in self._background.values() if read_bytes else ():
            load.read_bytes = read_bytes.get(load.job.id, load.read_bytes)

    def trim(self, load: PendingLoad, helper_id: str, tokens: int) -> int:
        """Drops the reads within the helper's first `tokens`. Returns the tokens that they had."""
        dropped = []
        while load.needed_reads and load.needed_reads[-1][0] <= tokens:
            dropped.append(load.needed_reads.pop())
        if not dropped:
            return 0
        size = sum(size for _, size in dropped)
        load.needed_bytes -= size
        load.trimmed_reads += len(dropped)
        self._jobs.trim(load.job.id, len(load.job.reads) - load.trimmed_reads)
        groups = [group for group in self._engine.groups if group.full_attention]
        for group in groups:
            head = load.head.setdefault(group.id, [])
            first = load.offer.local_tokens // group.block_tokens + len(head)
            blocks = self._gpu.blocks(helper_id, group.id, first, tokens // group.block_tokens)
            self._gpu.pin(blocks)
            head += blocks
        return round(size / sum(group.block_bytes / group.block_tokens for group in groups))

    def complete(self, load: PendingLoad, ok: bool) -> bool:
        """Returns whether its request is still waiting for it."""
        load.in_flight, awaited = False, self._background.get(load.request) is load
        for group in self._engine.groups:
            if head := load.head.pop(group.id, None):
                if ok and awaited:
                    first = load.offer.local_tokens // group.block_tokens
                    self._gpu.replace(load.request.id, group.id, first, head)
                self._gpu.unpin(head)
        for span in load.offer.match.spans:
            self._cache.unpin(span.extent)
        return awaited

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
                seconds = self._costs.disk_seconds(load.needed_bytes) or 0
                left_s = seconds - (now - load.started_at)
                offer, slowness = load.offer, SPLIT_SLOWNESS if self.can_split(load) else 1
                miss_s = self._costs.recompute_seconds(offer.local_tokens, offer.match.tokens)
                if left_s > slowness * miss_s:
                    self._cancel(load)

    def add_compute(self, start: int, stop: int) -> None:
        """This step computes these tokens of a request too. Layer-wise loads can hide behind it."""
        self._step_size = self._step_with(start, stop)

    def end_step(self, refused: dict[Request, WaitForRoom], now: float) -> None:
        """`refused` has the disk loads that found no room in this step."""
        self._step_load_s, self._step_size, self._next_in_line = 0.0, StepSize(), None
        if refused:
            best = max(
                refused, key=lambda r: response_ratio(now - r.arrived_at, refused[r].disk_bytes)
            )
            self._next_in_line = best, refused[best].blocks

    def _step_with(self, start: int, stop: int) -> StepSize:
        budget = self._engine.step_tokens - self._step_size.tokens
        return StepSize.of([(start, min(stop, start + budget))], self._step_size)

    def _cancel(self, load: PendingLoad) -> None:
        if load.in_flight:
            load.in_flight = False
            self._jobs.cancel(load.job.id)

    def _add_sources(self, load: PendingLoad) -> None:
        request, job = load.request, load.job
        copies: dict[int, Copy] = {}
        # The reads that a helper can replace, each with the token at which it ends and its bytes.
        replaceable: list[tuple[int, int, Read]] = []
        for extent, first, stop in load.offer.match.spans:
            group = extent.group
            blocks = self._gpu.blocks(request.id, group.id, first, stop)
            if slots := extent.slots[first - extent.start : stop - extent.start]:
                copy = copies.setdefault(group.id, Copy(group.id, [], []))
                copy.slots += slots
                copy.blocks += blocks[: len(slots)]
            splits = request.may_split and group.full_attention and not job.layerwise
            for at, end in self._cut(group, len(slots), len(blocks), splits):
                offset, size = first - extent.start + at, (end - at) * group.block_bytes
                read = Read(extent.name, group.id, len(extent.keys), offset, blocks[at:end])
                load.needed_bytes += size
                if splits:
                    replaceable.append(((first + end) * group.block_tokens, size, read))
                else:
                    job.reads.append(read)
        replaceable.sort(key=lambda entry: -entry[0])
        job.copies += copies.values()
        job.reads += [read for _, _, read in replaceable]
        load.needed_reads = [(tokens, size) for tokens, size, _ in replaceable]

    def _cut(self, group: CacheGroup, first: int, stop: int, splits: bool) -> list[tuple[int, int]]:
        """Ranges of blocks, each for one read."""
        if (blocks := stop - first) <= 0:
            return []
        seconds = (splits and self._costs.disk_seconds(blocks * group.block_bytes)) or 0
        most = blocks * group.block_tokens * _READS_PER_STEP // self._engine.step_tokens
        count = max(1, min(round(seconds / _SPLIT_READ_S), most, blocks))
        return list(pairwise(first + blocks * part // count for part in range(count + 1)))
