"""Reads a queued request's blocks from disk to DRAM, so that its wait hides the read."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from strata_vllm.cache.extent import DRAM, Extent, Span, disk_bytes
from strata_vllm.cache.manager import CacheManager, DramFill
from strata_vllm.protocol import Prefetch, Read, response_ratio
from strata_vllm.scheduler.costs import CostModel
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.jobs import JobTracker
from strata_vllm.scheduler.request import Request

# The rest of DRAM stays a cache.
_DRAM_SHARE = 0.5
# Enough reads in flight to keep a drive busy for a step, and few enough to reorder the rest.
_IN_FLIGHT_BYTES = 2 << 30


@dataclass(slots=True)
class _Wanted:
    """The spans that a request still lacks in DRAM, and their first size on disk."""

    spans: deque[Span]
    disk_bytes: int


@dataclass(slots=True)
class _Pinned:
    """What has been prefetched for a request, and stays in DRAM until it is admitted."""

    extents: list[Extent] = field(default_factory=list)
    dram_bytes: int = 0


class Prefetcher:
    def __init__(
        self,
        gpu: GpuPool,
        cache: CacheManager,
        jobs: JobTracker,
        costs: CostModel,
        leader_of: Callable[[Span], Request | None],
    ) -> None:
        self._gpu, self._cache, self._jobs, self._costs = gpu, cache, jobs, costs
        self._leader_of = leader_of
        self.queue: dict[Request, _Wanted] = {}
        self._pinned: dict[Request, _Pinned] = {}
        self._spare_dram_bytes = int(cache.usage.capacity[DRAM] * _DRAM_SHARE)
        self._reading_bytes = 0

    def add(self, request: Request, spans: list[Span]) -> None:
        wanted = [span for span in spans if span.disk_blocks]
        if wanted and self._cache.policy.prefetches and self._cache.usage.capacity[DRAM]:
            self.queue[request] = _Wanted(deque(wanted), disk_bytes(wanted))

    def remove(self, request: Request) -> None:
        self.queue.pop(request, None)
        if pinned := self._pinned.pop(request, None):
            self._spare_dram_bytes += pinned.dram_bytes
            for extent in pinned.extents:
                self._cache.unpin(extent)

    def start_reads(self, now: float) -> None:
        """For the requests that this step left waiting."""
        if not (self.queue and self._has_room()):
            return
        for request in sorted(
            self._next_in_line(),
            key=lambda r: -response_ratio(now - r.arrived_at, self.queue[r].disk_bytes),
        ):
            spans = self.queue[request].spans
            while spans:
                if not (self._has_room() and self._start(request, spans[0])):
                    return
                spans.popleft()
            del self.queue[request]

    def complete(self, fill: DramFill, ok: bool) -> None:
        self._reading_bytes -= len(fill.slots) * fill.extent.group.block_bytes
        self._cache.complete(fill, ok)

    def _next_in_line(self) -> Iterator[Request]:
        """As many of the oldest as fit. One far back would hold DRAM for all of its wait."""
        room = self._spare_dram_bytes
        for request, wanted in self.queue.items():
            yield request
            room -= sum(span.disk_blocks * span.extent.group.slot_bytes for span in wanted.spans)
            if room <= 0:
                return

    def _has_room(self) -> bool:
        return self._reading_bytes < _IN_FLIGHT_BYTES and self._spare_dram_bytes > 0

    def _start(self, request: Request, span: Span) -> bool:
        """False if DRAM has no room for now. A span that needs no read counts as started."""
        extent, group = span.extent, span.extent.group
        blocks = span.stop - extent.dram_stop
        if (
            blocks <= 0
            or span.first > extent.dram_stop  # DRAM holds only an extent's leading blocks
            or extent.incoming
            or not extent.on_disk
            or self._leader_of(span)
            or self._gpu.is_cached(group.id, request.block_hash(group, extent.dram_stop))
        ):
            return True
        if not (fill := self._cache.reserve_dram(extent, blocks, None)):
            return False
        read = Read(extent.name, group.id, len(extent.keys), len(extent.slots), fill.slots)
        timeout_s = self._costs.read_timeout_s(request.stored_tokens)
        self._jobs.send(Prefetch(read, timeout_s=timeout_s), fill)
        self._reading_bytes += blocks * group.block_bytes
        self._cache.pin(extent)
        pinned = self._pinned.setdefault(request, _Pinned())
        pinned.extents.append(extent)
        pinned.dram_bytes += blocks * group.slot_bytes
        self._spare_dram_bytes -= blocks * group.slot_bytes
        return True
