"""The baseline policy, and the questions that every policy answers."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple

from strata_vllm.cache.engine import EngineConfig, HashedRequest
from strata_vllm.cache.extent import ABSENT, DISK, DRAM, EvictionGroup, Extent, Tier, Usage
from strata_vllm.cache.policies.order import LruOrder

Victim = tuple[Tier, Extent]


class Placement(NamedTuple):
    """An extent fits in `tier` once the victims have been evicted."""

    tier: Tier
    victims: list[Victim]


class LruPolicy:
    """A write-through LRU cache. `request` is the one that has just computed the blocks, if any."""

    prefetches = True
    # Whether what leaves DRAM is meant to be on disk by then.
    demotes = True

    def __init__(self, usage: Usage, engine: EngineConfig) -> None:
        self._usage = usage
        self.order = LruOrder()

    def on_new_request(self) -> EvictionGroup:
        return self.order.on_new_request()

    def on_shutdown(self) -> Iterable[Extent]:
        """Returns what should be written before DRAM is lost, most valuable first."""
        return ()

    def place(self, extent: Extent, request: HashedRequest) -> Placement | None:
        """Where a new extent goes, or None if it is not worth any room."""
        in_dram = self.place_in_dram(extent, extent.dram_bytes, request)
        return in_dram or self.place_on_disk(extent, request)

    def place_in_dram(
        self, extent: Extent, size: int, request: HashedRequest | None
    ) -> Placement | None:
        victims = zip(repeat(DRAM), self._dram_victims(extent))
        placement = self._choose({DRAM: size}, victims, extent, request)
        # A second copy displaces neither an only copy nor the rest of its own prompt.
        for _, victim in placement.victims if placement and extent.file is not ABSENT else ():
            if victim.awaits_write or victim.eviction_group is extent.eviction_group:
                return None
        return placement

    def place_on_disk(self, extent: Extent, request: HashedRequest | None) -> Placement | None:
        victims = zip(repeat(DISK), self._disk_victims())
        return self._choose({DISK: extent.disk_bytes}, victims, extent, request)

    def promotes(self, extent: Extent) -> bool:
        """Whether a disk hit is copied to DRAM."""
        return True

    def writes_through(self, extent: Extent) -> bool:
        """Whether an extent that only DRAM holds is written now."""
        return True

    def demotions(self) -> Iterable[Extent]:
        """Extents to write now, because they are about to leave DRAM."""
        return ()

    def _dram_victims(self, incoming: Extent) -> Iterator[Extent]:
        return self.order.victims(DRAM)

    def _disk_victims(self) -> Iterator[Extent]:
        return self.order.victims(DISK)

    def _choose(
        self,
        sizes: dict[Tier, int],
        candidates: Iterator[Victim],
        extent: Extent,
        request: HashedRequest | None,
    ) -> Placement | None:
        """Takes candidates in turn until one of the tiers has room for its size."""
        missing = {tier: size - self._usage.free(tier) for tier, size in sizes.items()}
        victims = []
        while min(missing.values()) > 0:
            if (candidate := next(candidates, None)) is None:
                return None
            tier, victim = candidate
            if tier is DISK and self._usage.writes_may_fail:
                return None
            if not (victim.pins or victim is extent or _precedes(victim, extent, request)):
                victims.append(candidate)
                missing[tier] -= victim.held_bytes(tier)
        return Placement(next(tier for tier in missing if missing[tier] <= 0), victims)


def _precedes(head: Extent, tail: Extent, request: HashedRequest | None) -> bool:
    """Whether `tail` would be useless without `head`."""
    if head.depth_tokens > tail.depth_tokens:
        return False
    if head.eviction_group is tail.eviction_group:
        return not tail.eviction_group.found
    if not request:
        return False
    # A later request on the same prompt may have taken the head into its own group.
    group, start = head.group, head.start
    return start < request.hashed_blocks(group) and head.keys[0] == request.key(group, start)
