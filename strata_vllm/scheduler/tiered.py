"""The `tiered` placement: learned ranks, and a second copy only while space is cheap."""

from collections.abc import Iterator

from strata_vllm.protocol import Counts
from strata_vllm.scheduler.index import Extent, Index
from strata_vllm.scheduler.jobs import Jobs
from strata_vllm.scheduler.learned import Learned
from strata_vllm.scheduler.policy import DISK, DRAM, Run
from strata_vllm.scheduler.shape import Engine, Sequence
from strata_vllm.scheduler.tiers import Intake, Room, Tiers

# A full disk takes an extent only if it is worth this many times what it would evict.
_GATE = 1.5
# Space is cheap for an extent that is worth this many times what the disk is losing.
_CHEAP = 64
# The share of DRAM that is kept free or ready to leave, so that no save waits for a write.
_READY_SHARE = 1 / 32
_HISTORY_BYTES_PER_BLOCK = 40
_LEAST_HISTORY_BYTES = 16 << 20


class Tiered(Tiers):
    policy: Learned

    def __init__(
        self, index: Index, jobs: Jobs, counts: Counts, room: Room, engine: Engine
    ) -> None:
        super().__init__(index, jobs, counts, room, engine)
        group = min(engine.groups, key=lambda group: group.block_tokens)
        blocks = room.slots + room.disk_bytes // group.disk_block_bytes
        self.policy = Learned(
            group.block_tokens // group.hashes_per_block,
            max(_LEAST_HISTORY_BYTES, blocks * _HISTORY_BYTES_PER_BLOCK),
        )
        # The value of what the disk has lately evicted or refused.
        self._price = 0.0
        two_steps = 2 * sum(engine.step_tokens // g.block_tokens + 1 for g in engine.groups)
        self._ready_slots = min(room.slots // 2, max(two_steps, int(room.slots * _READY_SHARE)))
        self._demotion_due = False
        # Extents that the gate refused, each with its run then: a later use is a new case.
        self._refused: dict[Extent, Run] = {}

    def admit(self, sequence: Sequence) -> list[Extent]:
        used = super().admit(sequence)
        for extent in used:
            twice = extent.on_disk and len(extent.slots) == len(extent.keys)
            if twice and not (extent.pins or self._is_cheap(extent)):
                self.discard_file(extent.name)
        return used

    def promote(self, extent: Extent, blocks: list[int], sequence: Sequence) -> Intake | None:
        return super().promote(extent, blocks, sequence) if self._is_cheap(extent) else None

    def tick(self, now: float) -> None:
        if self._demotion_due:
            self._demotion_due = False
            self._demote()
        super().tick(now)

    def clear(self) -> None:
        super().clear()
        self._price = 0.0

    def _is_cheap(self, extent: Extent) -> bool:
        return self.policy.value(extent.rank) >= _CHEAP * self._price

    def _writes_behind(self, extent: Extent) -> bool:
        return self._is_cheap(extent) or self.disk_used + extent.disk_bytes <= self.room.disk_bytes

    def _demote(self) -> None:
        """Queues a write for whatever is next to leave DRAM and is nowhere else."""
        ready = len(self.free_slots)
        for extent in self.policy.victims(DRAM):
            if ready >= self._ready_slots:
                return
            if extent.writing or not extent.pins:
                ready += len(extent.slots)
                if not (extent.on_disk or extent.writing or self._is_refused(extent)):
                    self._unwritten.setdefault(extent)

    def _dram_victims(self) -> Iterator[Extent]:
        """Ranks shift, so a few that await a write are passed over for those that do not."""
        self._demotion_due = bool(self.room.disk_bytes)
        victims, passed, slots = self.policy.victims(DRAM), [], 0
        while self.room.disk_bytes and slots < 4 * self._ready_slots:
            if (victim := next(victims, None)) is None:
                break
            if self._is_unwritten(victim):
                passed.append(victim)
                slots += len(victim.slots)
            else:
                yield victim
        yield from passed
        yield from victims

    def _admits(self, extent: Extent, victims: list[Extent]) -> bool:
        """The write gate."""
        value = self.policy.value(extent.rank)
        floor = max(self.policy.value(victim.rank) for victim in victims)
        weight = min(1, 8 * extent.disk_bytes / self.room.disk_bytes)
        self._price += (min(floor, value) - self._price) * weight
        # Blocks that DRAM could not take have had no chance yet, and a tail needs its head.
        if value >= _GATE * floor or not extent.slots or _has_tail_on_disk(extent):
            return True
        self._refused[extent] = extent.rank
        return False

    def _is_refused(self, extent: Extent) -> bool:
        return self._refused.get(extent) is extent.rank

    def _drop(self, extent: Extent) -> None:
        self._refused.pop(extent, None)
        super()._drop(extent)


def _has_tail_on_disk(extent: Extent) -> bool:
    return any(other.used_at < extent.used_at for other in extent.rank.members[DISK])
