"""The `tiered` placement: a learned order, and a second copy only where it is worth the space."""

from collections.abc import Iterable, Iterator

from strata_vllm.cache.engine import EngineConfig, HashedRequest
from strata_vllm.cache.extent import DISK, DRAM, EvictionGroup, Extent, Usage
from strata_vllm.cache.policies.learned import LearnedOrder
from strata_vllm.cache.policies.lru import LruPolicy, Placement

# The write gate: a full disk takes an extent only if it is worth this many times what it evicts.
_GATE = 1.5
# An extent is kept in both tiers if it is worth this many times what the disk is evicting.
_SECOND_COPY = 64
# An extent is hot once it has this many times the uses of what the disk is evicting. It then gets
# a file in any case, so that replicas can hit it and a crash does not lose it.
_HOT_HITS = 2
# Some DRAM is kept free or already written to disk, so that no save waits for a write: this share
# of DRAM or two steps' blocks, whichever is more. It is capped at half of DRAM, and at this share
# of both tiers together, since written blocks take room in both.
_READY_SHARE = 1 / 64
_HISTORY_BYTES_PER_BLOCK = 40
_LEAST_HISTORY_BYTES = 16 << 20


class TieredPolicy(LruPolicy):
    order: LearnedOrder

    def __init__(self, usage: Usage, engine: EngineConfig) -> None:
        super().__init__(usage, engine)
        groups = engine.groups
        group = min(groups, key=lambda group: (not group.full_attention, group.block_tokens))
        slots = usage.capacity[DRAM] // group.slot_bytes
        blocks = slots + usage.capacity[DISK] // group.disk_block_bytes
        self.order = LearnedOrder(
            group.block_tokens // group.hashes_per_block,
            blocks * group.block_tokens // max(1, sum(group.full_attention for group in groups)),
            max(_LEAST_HISTORY_BYTES, blocks * _HISTORY_BYTES_PER_BLOCK),
        )
        # The value of what the disk evicts, averaged over the last eighth of its size in writes.
        self._price = 0.0
        # The hits that it had had, averaged likewise.
        self._evicted_hits = 0.0
        two_steps = 2 * sum(engine.step_tokens // group.block_tokens + 1 for group in groups)
        self._direct_write_bytes = min(two_steps, engine.gpu_blocks // 2) * group.slot_bytes
        ready = min(max(two_steps, slots * _READY_SHARE), slots // 2, blocks * _READY_SHARE)
        self._ready_bytes = max(1, int(ready)) * group.slot_bytes
        self._demotions_due = self._stopping = False
        # The group that asked for DRAM last. Its next blocks cannot evict its earlier ones.
        self._growing: EvictionGroup | None = None

    def on_new_request(self) -> EvictionGroup:
        # The price changes only on eviction, so it would stay high after the disk was emptied.
        if self._usage.used[DISK] < self._usage.capacity[DISK] / 2:
            self._price = 0.0
        # Behind a long queue, a prefetched copy would leave DRAM again before its request runs.
        affordable = self.order.typical_value >= _SECOND_COPY * self._price
        self.prefetches = affordable and not self.order.backlogged
        return super().on_new_request()

    def on_shutdown(self) -> Iterable[Extent]:
        if self._stopping:
            return ()
        self._stopping = True
        return reversed([extent for extent in self.order.victims(DRAM) if extent.awaits_write])

    def place_on_disk(self, extent: Extent, request: HashedRequest | None) -> Placement | None:
        placement = super().place_on_disk(extent, request)
        if placement and placement.victims and not self._passes_gate(extent, placement):
            return None
        return placement

    def promotes(self, extent: Extent) -> bool:
        value = self.order.value(extent.eviction_group)
        return self._stopping or value >= _SECOND_COPY * self._price

    def writes_through(self, extent: Extent) -> bool:
        fits = extent.disk_bytes <= self._usage.free(DISK)
        hot = extent.hits >= _HOT_HITS * (self._evicted_hits + 1)
        return fits or hot or self.promotes(extent)

    def demotions(self) -> Iterator[Extent]:
        if not self._demotions_due:
            return
        self._demotions_due, ready = False, self._usage.free(DRAM)
        for extent in self.order.victims(DRAM):
            if ready >= self._ready_bytes:
                return
            if extent.writing or not extent.pins:
                ready += 0 if extent.eviction_group is self._growing else extent.held_bytes(DRAM)
                if extent.awaits_write and not extent.writing:
                    yield extent

    def _dram_victims(self, incoming: Extent) -> Iterator[Extent]:
        """The order shifts after demotions are chosen, so a few unwritten extents are skipped."""
        usage = self._usage
        self._demotions_due, self._growing = bool(usage.capacity[DISK]), incoming.eviction_group
        victims, skipped, skipped_bytes = self.order.victims(DRAM), [], 0
        while usage.capacity[DISK] and skipped_bytes < 4 * self._ready_bytes:
            if (victim := next(victims, None)) is None:
                break
            if not victim.awaits_write:
                yield victim
                continue
            skipped.append(victim)
            if victim.eviction_group is not incoming.eviction_group:
                skipped_bytes += victim.held_bytes(DRAM)
        # A disk that keeps up can take the new blocks straight from the GPU, and nothing is lost.
        keeps_up = not usage.last_write_failed and usage.writing_from_gpu < self._direct_write_bytes
        if not (self._price and keeps_up):
            yield from skipped
            yield from victims

    def _disk_victims(self) -> Iterator[Extent]:
        """Whatever its value, the newest prompt stays whole until the next one comes."""
        return (e for e in self.order.victims(DISK) if e.eviction_group is not self._growing)

    def _passes_gate(self, extent: Extent, placement: Placement) -> bool:
        """Keeps blocks that may never be used from evicting better ones. Updates the price."""
        evicted = max(self.order.value(victim.eviction_group) for _, victim in placement.victims)
        weight = min(1, 8 * extent.disk_bytes / self._usage.capacity[DISK])
        self._price += (evicted - self._price) * weight
        self._evicted_hits += (placement.victims[0][1].hits - self._evicted_hits) * weight
        group = extent.eviction_group
        if not extent.slots:  # DRAM had no room, so it has had no chance to be reused
            group.worth_writing = True
        elif group.worth_writing is None:
            # The whole group follows, and will evict more than these few victims.
            least = evicted if self._stopping else _GATE * max(evicted, self._price)
            group.worth_writing = self.order.value(group) >= least
        return group.worth_writing or extent.hits > 0
