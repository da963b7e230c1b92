"""Which extent leaves a tier first."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from operator import attrgetter

from strata_vllm.scheduler.index import Extent
from strata_vllm.scheduler.shape import Sequence

# Extents found on disk share runs of this size: few runs to keep, and little to sort.
_FOUND_RUN_EXTENTS = 64


class Tier(IntEnum):
    DRAM = 0
    DISK = 1


DRAM, DISK = Tier


@dataclass(slots=True, eq=False)
class Run:
    """The extents that one request was the last to use, by tier."""

    order: int
    queued: bool = False
    # Found on disk, and so of any number of prefixes.
    found: bool = False
    members: tuple[dict[Extent, None], ...] = field(default_factory=lambda: ({}, {}))
    # Extents that start in the first `shared_tokens` belong to the run `shared` instead,
    # whose `tail` is this one.
    shared: "Run | None" = None
    shared_tokens: int = 0
    tail: "Run | None" = None
    # The write gate's answer, which holds for the whole run so that no tail goes without its head.
    worth_writing: bool | None = None
    # For the learned policy: its class and age, and the tokens that nobody has used since.
    cell: int = 0
    tokens: int = 0
    aging: bool = False

    def tail_first(self, tier: Tier) -> list[Extent]:
        return sorted(self.members[tier], key=attrgetter("used_at"))


class Lru:
    """The longest-idle run leaves first, tail first."""

    def __init__(self) -> None:
        self._runs: tuple[dict[Run, None], ...] = ({}, {})
        self._orders = count()
        self._found: Run | None = None

    def arrive(self, sequence: Sequence) -> None:
        """Opens the run that keeps the request's extents while it queues."""
        sequence.visit, self._found = Run(next(self._orders), queued=True), None

    def admit(self, sequence: Sequence) -> None:
        """Opens the run that keeps them from now on."""
        sequence.visit, self._found = Run(next(self._orders)), None

    def adopt(self, extent: Extent) -> None:
        """Ranks an extent that was found on disk."""
        if not self._found or len(self._found.members[DISK]) >= _FOUND_RUN_EXTENTS:
            self._found = self._open_found()
        extent.rank = self._found

    def assign(self, extent: Extent, run: Run) -> None:
        """Ranks a new extent with a request's run, or moves an old one there."""
        if run.shared and extent.depth_tokens < run.shared_tokens:
            run = run.shared
        old, extent.rank = extent.rank, run
        if old:
            for tier in (DRAM, DISK):
                if extent in (members := old.members[tier]):
                    del members[extent]
                    if not members:
                        self._unfile(old, tier)
                    if not (members := run.members[tier]):
                        self._file(run, tier)
                    members[extent] = None

    def enter(self, extent: Extent, tier: Tier) -> None:
        if not (members := extent.rank.members[tier]):
            self._file(extent.rank, tier)
        members[extent] = None

    def leave(self, extent: Extent, tier: Tier) -> None:
        members = extent.rank.members[tier]
        del members[extent]
        if not members:
            self._unfile(extent.rank, tier)

    def runs(self, tier: Tier) -> Iterable[Run]:
        """Worst first. Like `victims`, not to be resumed after a change."""
        return self._runs[tier]

    def victims(self, tier: Tier) -> Iterator[Extent]:
        for run in self.runs(tier):
            yield from run.tail_first(tier)

    def _open_found(self) -> Run:
        return Run(next(self._orders), found=True)

    def _file(self, run: Run, tier: Tier) -> None:
        runs = self._runs[tier]
        runs[run] = None
        if run.shared in runs:  # a head leaves after its tail
            runs[run.shared] = runs.pop(run.shared)

    def _unfile(self, run: Run, tier: Tier) -> None:
        del self._runs[tier][run]
        run.members[tier].clear()  # an emptied dict keeps its table, and history keeps the run
