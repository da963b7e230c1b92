"""The `flat` placement, after FlatCake: a block stays in the tier that first took it."""

import heapq
from itertools import repeat

from strata_vllm.cache.engine import HashedRequest
from strata_vllm.cache.extent import DISK, DRAM, Extent, Tier
from strata_vllm.cache.policies.lru import LruPolicy, Placement


class FlatPolicy(LruPolicy):
    """DRAM if it has room, else the disk. With both full, the longest-idle conversation leaves."""

    prefetches = demotes = False

    def place(self, extent: Extent, request: HashedRequest) -> Placement | None:
        # A conversation at a time and tail first, whichever tiers it lies in.
        victims = heapq.merge(
            *(zip(repeat(tier), self.order.victims(tier)) for tier in Tier),
            key=lambda victim: (victim[1].eviction_group.number, victim[1].used_at),
        )
        sizes = {DRAM: extent.dram_bytes, DISK: extent.disk_bytes}
        return self._choose(sizes, iter(victims), extent, request)

    def promotes(self, extent: Extent) -> bool:
        return False

    def writes_through(self, extent: Extent) -> bool:
        return False
