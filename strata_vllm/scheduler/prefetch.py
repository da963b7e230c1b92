"""Disk to DRAM for requests that have to queue, so that the wait hides the read."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from strata_vllm.scheduler.costs import disk_bytes
from strata_vllm.scheduler.index import Extent, Span
from strata_vllm.scheduler.shape import GpuPool, Sequence
from strata_vllm.scheduler.tiers import Tiers

# The rest of DRAM stays a cache.
_DRAM_SHARE = 0.5
# Enough reads in flight to keep a drive busy for a step, few enough that the order stays ours.
_IN_FLIGHT_BYTES = 2 << 30


def response_ratio(waited_s: float, size: int) -> float:
    """Orders reads as (wait + read time) / read time does, in which the disk's rate cancels."""
    return (waited_s + 1e-3) / size


@dataclass(slots=True)
class _Want:
    spans: deque[Span]
    size: int
    # Extents kept in DRAM for this request, with the slots that count against the share.
    held: list[tuple[Extent, int]] = field(default_factory=list)


class Prefetcher:
    def __init__(self, gpu: GpuPool, tiers: Tiers, in_flight: Callable[[Span], object]) -> None:
        self._gpu, self._tiers, self._in_flight = gpu, tiers, in_flight
        self._wants: dict[Sequence, _Want] = {}
        self.queue: dict[Sequence, _Want] = {}
        self.held_slots = 0
        self._reading_bytes = 0

    def add(self, sequence: Sequence, spans: list[Span]) -> None:
        wanted = [span for span in spans if span.disk_blocks]
        if wanted and self._tiers.prefetches and self._tiers.room.slots:
            self._wants[sequence] = self.queue[sequence] = _Want(deque(wanted), disk_bytes(wanted))

    def remove(self, sequence: Sequence) -> None:
        self.queue.pop(sequence, None)
        if want := self._wants.pop(sequence, None):
            for extent, slots in want.held:
                self.held_slots -= slots
                self._tiers.unpin(extent)

    def pump(self, now: float) -> None:
        """Starts reads for the requests that this step left waiting."""
        if not (self.queue and self._has_room()):
            return
        for sequence in sorted(
            self._next_in_line(),
            key=lambda s: -response_ratio(now - s.arrived_at, self.queue[s].size),
        ):
            want = self.queue[sequence]
            while want.spans:
                if not (self._has_room() and self._fetch(sequence, want, want.spans[0])):
                    return
                want.spans.popleft()
            del self.queue[sequence]

    def _next_in_line(self) -> Iterator[Sequence]:
        """As many of the oldest as fit. One far back would hold DRAM for all of its wait."""
        room = self._tiers.room.slots * _DRAM_SHARE - self.held_slots
        for sequence, want in self.queue.items():
            yield sequence
            if (room := room - sum(span.disk_blocks for span in want.spans)) <= 0:
                return

    def _has_room(self) -> bool:
        share = self._tiers.room.slots * _DRAM_SHARE
        return self._reading_bytes < _IN_FLIGHT_BYTES and self.held_slots < share

    def _fetch(self, sequence: Sequence, want: _Want, span: Span) -> bool:
        """False if DRAM has no room for now."""
        extent, group = span.extent, span.extent.group
        count = span.stop - extent.dram_stop
        if (
            count <= 0
            or span.first > extent.dram_stop  # DRAM holds heads only; reading one would be waste
            or extent.incoming
            or not extent.on_disk
            or self._in_flight(span)
            or self._gpu.holds(group.id, sequence.block_hash(group, extent.dram_stop))
        ):
            return True
        size = count * group.block_bytes

        def end(ok: bool) -> None:
            self._reading_bytes -= size

        if not self._tiers.prefetch(extent, count, end):
            return False
        self._reading_bytes += size
        self.held_slots += count
        extent.pins += 1
        want.held.append((extent, count))
        return True
