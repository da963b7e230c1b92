"""Which extent leaves a tier first."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from strata_vllm.scheduler.index import Extent
from strata_vllm.scheduler.shape import Sequence


class Tier(IntEnum):
    DRAM = 0
    DISK = 1


@dataclass(slots=True, eq=False)
class Run:
    """The extents that one request was the last to use, by tier."""

    order: int
    members: tuple[dict[Extent, None], ...] = field(default_factory=lambda: ({}, {}))


class Lru:
    """The longest-idle run leaves first, tail first."""

    def __init__(self) -> None:
        self._runs: tuple[dict[Run, None], ...] = ({}, {})
        self._count = 0

    def visit(self, sequence: Sequence, used: list[Extent], now: float) -> None:
        """A request arrived, and `used` holds the start of its prompt."""
        sequence.visit = self._new_run()
        for extent in used:
            tiers = [tier for tier in Tier if extent in extent.rank.members[tier]]
            for tier in tiers:
                self.leave(extent, tier)
            extent.rank = sequence.visit
            for tier in tiers:
                self.enter(extent, tier)

    def born(self, extent: Extent, sequence: Sequence | None) -> None:
        """Ranks an extent that a request computed, or that was found on disk."""
        extent.rank = sequence.visit if sequence else self._new_run()

    def enter(self, extent: Extent, tier: Tier) -> None:
        extent.rank.members[tier][extent] = None
        self._runs[tier][extent.rank] = None

    def leave(self, extent: Extent, tier: Tier) -> None:
        members = extent.rank.members[tier]
        del members[extent]
        if not members:
            del self._runs[tier][extent.rank]

    def victims(self, tier: Tier, incoming: Extent) -> Iterator[Extent]:
        """What may make way for `incoming`, worst first. Not to be resumed after a change."""
        for run in self._runs[tier]:
            for extent in sorted(run.members[tier], key=_tail_first):
                if run is not incoming.rank or extent.start >= incoming.stop:
                    yield extent

    def _new_run(self) -> Run:
        self._count += 1
        return Run(self._count)


def _tail_first(extent: Extent) -> int:
    return -extent.end_tokens
