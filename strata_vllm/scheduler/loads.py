"""Restores: whether, how and when one starts, and who waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from strata_vllm.config import Settings
from strata_vllm.protocol import Copy, Load, Read
from strata_vllm.scheduler.costs import Costs, disk_bytes
from strata_vllm.scheduler.index import Extent, Match, Span
from strata_vllm.scheduler.prefetch import response_ratio
from strata_vllm.scheduler.shape import Engine, GpuPool, Sequence, Wait
from strata_vllm.scheduler.tiers import Tiers

# How much longer than its own compute a step may take for layer-wise loads: about what the
# background path costs in extra steps, or, with no other request to delay, a little more.
_SHARED_STALL_S = 0.002
_LONE_STALL_S = 0.05
# A load is given up once it has taken this much longer than twice the recompute.
_GRACE_S = 10.0
# Of the GPU's blocks, for each of the two queues. Parked requests cannot be preempted.
_PARKED_SHARE = 0.4


class Offer(NamedTuple):
    tokens: int
    layerwise: bool


@dataclass(slots=True, eq=False)
class _Parked:
    """A background load, from its start until its request runs. It holds GPU blocks so long."""

    job: int
    spans: list[Span]
    blocks: int
    from_disk: bool
    tokens: int
    started_at: float
    running: bool = True


class Loads:
    def __init__(
        self, settings: Settings, engine: Engine, gpu: GpuPool, tiers: Tiers, costs: Costs
    ) -> None:
        self._settings, self._engine, self._gpu = settings, engine, gpu
        self._tiers, self._costs = tiers, costs
        self.parked: dict[Sequence, _Parked] = {}
        self._claims: dict[Extent, dict[Sequence, Span]] = {}
        # Parked blocks by whether they wait for the disk: the two queues never share a limit.
        self._parked_blocks = {False: 0, True: 0}
        # Layer-wise jobs that not every rank has answered, oldest first.
        self.unverified: dict[int, None] = {}
        self._step_load_s = 0.0
        self._step_tokens = 0
        # Disk loads that found no room in this step, with their blocks and bytes, and the best
        # of the last step's, for which room is kept.
        self._refused: dict[Sequence, tuple[int, int]] = {}
        self._next: tuple[Sequence, int] | None = None

    def follow(self, span: Span) -> Wait | None:
        """Finds a request that is already bringing some of these blocks to the GPU."""
        for leader, other in self._claims.get(span.extent, {}).items():
            if other.first < span.stop and span.first < other.stop:
                return partial(self.parked.__contains__, leader)
        return None

    def offer(self, sequence: Sequence, match: Match, tokens: int, alone: bool) -> Offer | None:
        """How the match would be loaded, or None if it has to wait for room."""
        local, spans = sequence.local_tokens, match.spans
        if self._goes_layerwise(spans, tokens - match.tokens, alone):
            return Offer(match.tokens - local, layerwise=True)
        blocks, size = sum(span.stop - span.first for span in spans), disk_bytes(spans)
        if self._has_room(sequence, blocks, size):
            return Offer(match.tokens - local, layerwise=False)
        if size:
            # Prefetch moves it to the other queue, and another request may bring its blocks.
            last = next(span for span in reversed(spans) if span.disk_blocks)
            sequence.still_waits = lambda: (
                sequence.local_tokens == local
                and last.stop > last.extent.dram_stop
                and not self._has_room(sequence, blocks, size)
            )
        return None

    def start(
        self,
        sequence: Sequence,
        spans: list[Span],
        offer: Offer,
        now: float,
        on_failure: Callable[[Sequence], None],
    ) -> None:
        copies, reads = self._sources(sequence, spans)
        recompute = self._costs.recompute_seconds(offer.tokens)
        timeout = None if recompute is None else _GRACE_S + 2 * recompute
        job = Load(sequence.id, offer.layerwise, copies, reads, timeout)
        job.revisions = sequence.revisions
        for span in spans:
            span.extent.pins += 1

        def end(ok: bool) -> None:
            for span in spans:
                self._tiers.unpin(span.extent)
            self.unverified.pop(job.id, None)
            if (parked := self.parked.get(sequence)) and parked.job == job.id:
                parked.running = False
                if not ok:
                    on_failure(sequence)

        self._tiers.jobs.send(job, end)
        if offer.layerwise:
            self.unverified[job.id] = None
            self._step_load_s += self._costs.load_seconds(spans) or 0
        else:
            blocks = sum(span.stop - span.first for span in spans)
            self._park(sequence, _Parked(job.id, spans, blocks, bool(reads), offer.tokens, now))

    def release(self, sequence: Sequence) -> None:
        """The request runs, has failed or is gone. Those who waited for it ask again."""
        if not (parked := self.parked.pop(sequence, None)):
            return
        if parked.running:
            self._tiers.jobs.plan.cancels.append(parked.job)
        self._parked_blocks[parked.from_disk] -= parked.blocks
        for span in parked.spans:
            if (claims := self._claims.get(span.extent)) is not None:
                claims.pop(sequence, None)
                if not claims:
                    del self._claims[span.extent]

    def abandon_slow(self, now: float) -> None:
        """Cancels loads that the disk, now that it has been measured, cannot finish in time."""
        for parked in self.parked.values():
            if parked.from_disk and parked.running:
                left_s = (self._costs.load_seconds(parked.spans) or 0) - (now - parked.started_at)
                if left_s > (self._costs.recompute_seconds(parked.tokens) or left_s):
                    self._tiers.jobs.plan.cancels.append(parked.job)
                    parked.running = False

    def add_compute(self, tokens: int) -> None:
        """This step computes that many more tokens, which layer-wise loads can hide behind."""
        self._step_tokens += tokens

    def end_step(self, now: float) -> None:
        self._step_load_s, self._step_tokens, self._next = 0.0, 0, None
        if refused := self._refused:
            best = max(refused, key=lambda s: response_ratio(now - s.arrived_at, refused[s][1]))
            self._next = best, refused[best][0]
            refused.clear()

    def _has_room(self, sequence: Sequence, blocks: int, disk_size: int) -> bool:
        parked = self._parked_blocks[disk_size > 0]
        if disk_size and self._next and self._next[0] is not sequence:
            parked += self._next[1]
        if not parked or parked + blocks <= self._engine.gpu_blocks * _PARKED_SHARE:
            return True
        if disk_size:
            self._refused[sequence] = blocks, disk_size
        return False

    def _goes_layerwise(self, spans: list[Span], new_tokens: int, alone: bool) -> bool:
        if not self._engine.can_layerwise or self._settings.layerwise != "auto":
            return self._engine.can_layerwise and self._settings.layerwise == "always"
        if (seconds := self._costs.load_seconds(spans)) is None:
            return False
        tokens = min(self._step_tokens + new_tokens, self._engine.step_tokens)
        stall = self._step_load_s + seconds - self._costs.step_seconds(tokens)
        return stall <= (_LONE_STALL_S if alone else _SHARED_STALL_S)

    def _sources(self, sequence: Sequence, spans: list[Span]) -> tuple[list[Copy], list[Read]]:
        copies: dict[int, Copy] = {}
        reads = []
        for extent, first, stop in spans:
            group = extent.group.id
            blocks = self._gpu.blocks(sequence.id, group, first, stop)
            if slots := extent.slots[first - extent.start : stop - extent.start]:
                copy = copies.setdefault(group, Copy(group, [], []))
                copy.slots += slots
                copy.blocks += blocks[: len(slots)]
            if rest := blocks[len(slots) :]:
                offset = first - extent.start + len(slots)
                reads.append(Read(extent.name, group, len(extent.keys), offset, rest))
        return list(copies.values()), reads

    def _park(self, sequence: Sequence, parked: _Parked) -> None:
        self.parked[sequence] = parked
        self._parked_blocks[parked.from_disk] += parked.blocks
        if self._next and self._next[0] is sequence:
            self._next = None
        for span in parked.spans:
            # Without a prefix cache followers gain only from DRAM's copy of what was on disk.
            if self._engine.prefix_caching or span.disk_blocks:
                self._claims.setdefault(span.extent, {})[sequence] = span
