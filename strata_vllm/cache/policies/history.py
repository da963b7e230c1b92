"""The prompts seen lately, cached or not, as a radix tree of sampled block hashes."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, replace

from strata_vllm.cache.extent import EvictionGroup

# A segment with its entry in the table and the group that it keeps alive, by tracemalloc.
_SEGMENT_BYTES = 700


@dataclass(slots=True, eq=False)
class Segment:
    """Part of a prompt in which no other prompt has ended or forked."""

    samples: array
    uses: int
    # How many requests led up to the one that first had it.
    turn: int
    # The request that last had it.
    group: EvictionGroup

    @property
    def size(self) -> int:
        return _SEGMENT_BYTES + len(self.samples) * self.samples.itemsize


class History:
    def __init__(self, budget_bytes: int) -> None:
        # By first sample. Hashes are chained, so that one names the whole path.
        self._segments: OrderedDict[int, Segment] = OrderedDict()
        self._spare_bytes = budget_bytes

    def walk(self, samples: array) -> list[Segment]:
        """The known start of a prompt, split so that it ends with a segment."""
        path, at = [], 0
        while at < len(samples) and (segment := self._segments.get(samples[at])):
            ours = samples[at : at + len(segment.samples)]
            if ours != segment.samples:
                self._split(segment, ours)
            path.append(segment)
            at += len(segment.samples)
        # Heads are forgotten last, since a tail cannot be reached without them.
        for segment in reversed(path):
            self._segments.move_to_end(segment.samples[0])
        return path

    def add(self, segment: Segment) -> None:
        self._segments[segment.samples[0]] = segment
        self._spare_bytes -= segment.size

    def trim(self) -> list[Segment]:
        """Forgets the oldest segments that exceed the budget, and returns them."""
        forgotten = []
        while self._spare_bytes < 0:
            forgotten.append(self._segments.popitem(last=False)[1])
            self._spare_bytes += forgotten[-1].size
        return forgotten

    def _split(self, segment: Segment, ours: array) -> None:
        theirs = segment.samples
        fork = bisect_left(range(len(ours)), True, key=lambda i: ours[i] != theirs[i])
        self._spare_bytes += segment.size
        segment.samples = theirs[:fork]
        self._spare_bytes -= segment.size
        self.add(replace(segment, samples=theirs[fork:]))
