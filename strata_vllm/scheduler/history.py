"""The prompts seen lately, cached or not, as a radix tree of sampled block hashes."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, replace

from strata_vllm.scheduler.policy import Run

# A stretch with its entry in the table and the run that it keeps alive, by tracemalloc.
_STRETCH_BYTES = 700


@dataclass(slots=True, eq=False)
class Stretch:
    """Part of a prompt in which no other prompt has ended or forked."""

    samples: array
    uses: int
    # How many requests led up to the one that first had it.
    turn: int
    # The request that last had it.
    run: Run

    @property
    def size(self) -> int:
        return _STRETCH_BYTES + len(self.samples) * self.samples.itemsize


class History:
    def __init__(self, budget_bytes: int) -> None:
        # By first sample. Hashes are chained, so that one names the whole path.
        self._stretches: OrderedDict[int, Stretch] = OrderedDict()
        self._spare_bytes = budget_bytes

    def walk(self, samples: array) -> list[Stretch]:
        """The known start of a prompt, split so that it ends with a stretch."""
        path, at = [], 0
        while at < len(samples) and (stretch := self._stretches.get(samples[at])):
            ours = samples[at : at + len(stretch.samples)]
            if ours != stretch.samples:
                self._split(stretch, ours)
            path.append(stretch)
            at += len(stretch.samples)
        # Heads are forgotten last, since a tail cannot be reached without them.
        for stretch in reversed(path):
            self._stretches.move_to_end(stretch.samples[0])
        return path

    def add(self, stretch: Stretch) -> None:
        self._stretches[stretch.samples[0]] = stretch
        self._spare_bytes -= stretch.size

    def trim(self) -> list[Stretch]:
        """Forgets the oldest stretches that exceed the budget, and returns them."""
        forgotten = []
        while self._spare_bytes < 0:
            forgotten.append(self._stretches.popitem(last=False)[1])
            self._spare_bytes += forgotten[-1].size
        return forgotten

    def _split(self, stretch: Stretch, ours: array) -> None:
        theirs = stretch.samples
        fork = bisect_left(range(len(ours)), True, key=lambda i: ours[i] != theirs[i])
        self._spare_bytes += stretch.size
        stretch.samples = theirs[:fork]
        self._spare_bytes -= stretch.size
        self.add(replace(stretch, samples=theirs[fork:]))
