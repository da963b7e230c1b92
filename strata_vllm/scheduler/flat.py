"""The `flat` placement, after FlatCake: a block is bound to one medium at birth."""

import heapq
from collections.abc import Iterator

from strata_vllm.scheduler.index import Extent
from strata_vllm.scheduler.policy import DISK, DRAM, Tier
from strata_vllm.scheduler.shape import Sequence
from strata_vllm.scheduler.tiers import Intake, Tiers, is_head


class Flat(Tiers):
    """DRAM if it has room, else the disk. With both full, the longest-idle conversation leaves."""

    prefetches = False

    def promote(self, extent: Extent, blocks: list[int], sequence: Sequence) -> Intake | None:
        return None

    def _place(self, extent: Extent, sequence: Sequence, blocks: list[int]) -> Intake | None:
        short = [
            len(blocks) - len(self.free_slots),
            self.disk_used + extent.disk_bytes - self.room.disk_bytes,
        ]
        victims, candidates = [], self._idlest()
        while min(short) > 0:
            if (candidate := next(candidates, None)) is None:
                return None
            tier, victim = candidate
            if not (victim.pins or is_head(victim, extent, sequence)):
                victims.append(candidate)
                short[tier] -= victim.disk_bytes if tier is DISK else len(victim.slots)
        for tier, victim in victims:
            self._evict(victim, tier)
        if len(blocks) <= len(self.free_slots):
            return self._save(extent, blocks, sequence)
        return Intake(*self._write(extent, blocks, from_gpu=True))

    def _writes_behind(self, extent: Extent) -> bool:
        return False

    def _idlest(self) -> Iterator[tuple[Tier, Extent]]:
        """A conversation at a time and tail first, whatever media it lies on."""

        def of(tier: Tier) -> Iterator[tuple[Tier, Extent]]:
            return ((tier, extent) for extent in self.policy.victims(tier))

        return heapq.merge(of(DRAM), of(DISK), key=lambda e: (e[1].rank.order, e[1].used_at))
