"""The books of DRAM and the disk: what lies where, what enters and what makes way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from strata_vllm.protocol import Copy, Counts, Found, Lost, Prefetch, Read, Save, Write
from strata_vllm.scheduler.index import Extent, Index
from strata_vllm.scheduler.jobs import Jobs, OnEnd
from strata_vllm.scheduler.policy import Lru, Tier
from strata_vllm.scheduler.shape import Group, Sequence


@dataclass(slots=True)
class Room:
    slots: int
    disk_bytes: int
    shards: int = 1


class Change(NamedTuple):
    """The extent's blocks [first, stop), counted from its start, entered or left a tier."""

    extent: Extent
    tier: Tier
    first: int
    stop: int
    stored: bool


class Intake(NamedTuple):
    """A job that reads GPU blocks, with room already reserved. `on_end` settles the books."""

    job: Save | Write
    on_end: OnEnd


class Tiers:
    """The `tiered` placement: new blocks go to DRAM, and the disk is written behind it."""

    prefetches = True

    def __init__(
        self, index: Index, jobs: Jobs, counts: Counts, room: Room, groups: Iterable[Group]
    ) -> None:
        self.index, self.jobs, self.counts, self.room = index, jobs, counts, room
        self.policy = Lru()
        self.free_slots = list(reversed(range(room.slots)))
        # Files on disk and files being written.
        self.disk_used = 0
        # Set to hear of every change, for KV events.
        self.on_change: Callable[[Change], None] | None = None
        self._groups = {group.id: group for group in groups}
        self._shards: dict[str, int] = {}
        self._unwritten: dict[Extent, None] = {}
        self._writing_slots = 0

    def visit(self, sequence: Sequence, used: list[Extent], now: float) -> None:
        self.policy.visit(sequence, used, now)
        for extent in used:
            extent.used_at = now
            if extent.on_disk:
                self.jobs.plan.touches[extent.name] = _file_time(extent)

    def create(self, extent: Extent, sequence: Sequence, blocks: list[int]) -> Intake | None:
        """Takes in newly computed blocks, or returns None if they are not worth any room."""
        extent.used_at = sequence.arrived_at
        self.policy.born(extent, sequence)
        intake = self._save(extent, blocks)
        if not intake and self._make_disk_room(extent):
            intake = Intake(*self._write(extent, blocks, from_gpu=True))
        if intake:
            self.index.add(extent)
        return intake

    def promote(self, extent: Extent, blocks: list[int]) -> Intake | None:
        """Keeps in DRAM the next blocks of an extent, which a disk hit has brought to the GPU."""
        return self._save(extent, blocks)

    def prefetch(self, extent: Extent, count: int, on_end: OnEnd) -> bool:
        """Starts the extent's next `count` blocks from disk to DRAM, if there is room."""
        if (slots := self._take_slots(extent, count)) is None:
            return False

        def end(ok: bool) -> None:
            self._filled(extent, slots, ok)
            on_end(ok)

        read = Read(extent.name, extent.group.id, len(extent.keys), len(extent.slots), slots)
        self.jobs.send(Prefetch(read), end)
        return True

    def tick(self, now: float) -> None:
        """Starts the writes that are due. At most half of DRAM is pinned by them."""
        while self._unwritten and self._writing_slots <= self.room.slots // 2:
            extent = next(iter(self._unwritten))
            del self._unwritten[extent]
            if not (extent.on_disk or extent.writing) and self._make_disk_room(extent):
                self.jobs.send(*self._write(extent, list(extent.slots), from_gpu=False))

    def unpin(self, extent: Extent) -> None:
        extent.pins -= 1
        self._settle(extent)

    def hear(self, news: Found | Lost, now: float) -> None:
        """Follows the folder. An extent counts while every one of its shards is there."""
        shards = self._shards.pop(news.name, 0) & ~(1 << news.shard)
        extent = self.index.by_name.get(news.name)
        if isinstance(news, Found):
            shards |= 1 << news.shard
            if shards == (1 << self.room.shards) - 1:
                self._enter_disk(extent or self._adopt(news, now))
        elif extent and extent.on_disk:
            self._leave_disk(extent)
        if shards:
            self._shards[news.name] = shards

    def discard_file(self, name: str) -> None:
        self.jobs.plan.deletes.append(name)
        self._shards.pop(name, None)
        if (extent := self.index.by_name.get(name)) and extent.on_disk:
            self._leave_disk(extent)

    def clear(self) -> None:
        """Forgets everything. Files stay: other servers, and the next start, can use them."""
        self._shards.clear()
        for extent in list(self.index.by_name.values()):
            if extent.on_disk:
                self._leave_disk(extent)
            self._drop(extent)

    def _save(self, extent: Extent, blocks: list[int]) -> Intake | None:
        if (slots := self._take_slots(extent, len(blocks))) is None:
            return None
        copy = Copy(extent.group.id, slots, blocks)
        return Intake(Save(copy), lambda ok: self._filled(extent, slots, ok))

    def _take_slots(self, extent: Extent, count: int) -> list[int] | None:
        short = count - len(self.free_slots)
        victims = self._victims(Tier.DRAM, extent, short, lambda victim: len(victim.slots))
        if victims is None:
            return None
        for victim in victims:
            self._leave_dram(victim)
        extent.incoming = count
        extent.pins += 1
        return [self.free_slots.pop() for _ in range(count)]

    def _filled(self, extent: Extent, slots: list[int], ok: bool) -> None:
        extent.incoming = 0
        if ok and self.index.holds(extent):
            if not extent.slots:
                self.policy.enter(extent, Tier.DRAM)
            self._changed(extent, Tier.DRAM, len(extent.slots), len(extent.slots + slots), True)
            extent.slots += slots
            if self.room.disk_bytes and not extent.on_disk:
                self._unwritten[extent] = None
        else:
            self.free_slots += slots
        self.unpin(extent)

    def _make_disk_room(self, extent: Extent) -> bool:
        short = self.disk_used + extent.disk_bytes - self.room.disk_bytes
        victims = self._victims(Tier.DISK, extent, short, lambda victim: victim.disk_bytes)
        for victim in victims or ():
            self.discard_file(victim.name)
        return victims is not None

    def _victims(
        self, tier: Tier, incoming: Extent, short: int, size: Callable[[Extent], int]
    ) -> list[Extent] | None:
        """Extents whose leaving frees `short`, or None if there are not enough."""
        victims: list[Extent] = []
        candidates = self.policy.victims(tier, incoming)
        while short > 0:
            if (victim := next(candidates, None)) is None:
                return None
            if not (victim.pins or victim is incoming or victim in self._unwritten):
                victims.append(victim)
                short -= size(victim)
        if victims:
            self.counts["evicted_blocks", tier.name.lower()] += sum(len(v.keys) for v in victims)
        return victims

    def _write(self, extent: Extent, sources: list[int], from_gpu: bool) -> tuple[Write, OnEnd]:
        pinned_slots = 0 if from_gpu else len(sources)
        self._writing_slots += pinned_slots
        self.disk_used += extent.disk_bytes
        extent.writing = True
        extent.pins += 1

        def end(ok: bool) -> None:
            self._writing_slots -= pinned_slots
            extent.writing = False
            if not extent.on_disk:
                self.disk_used -= extent.disk_bytes
            listed = self.index.by_name.get(extent.name)
            if listed and listed is not extent and listed.on_disk:
                self._leave_disk(listed)  # cleared while it was being written
            self.unpin(extent)

        group, used_at = extent.group.id, _file_time(extent)
        return Write(extent.name, group, extent.start, extent.keys, sources, from_gpu, used_at), end

    def _adopt(self, found: Found, now: float) -> Extent:
        size = found.key_bytes
        keys = [found.keys[at : at + size] for at in range(0, len(found.keys), size)]
        extent = Extent(self._groups[found.group], found.start, keys, found.name)
        extent.used_at = min(found.used_at, now)
        self.policy.born(extent, None)
        self.index.add(extent)
        return extent

    def _enter_disk(self, extent: Extent) -> None:
        if not extent.on_disk:
            extent.on_disk = True
            self.disk_used += 0 if extent.writing else extent.disk_bytes
            self.policy.enter(extent, Tier.DISK)
            self._changed(extent, Tier.DISK, 0, len(extent.keys), True)

    def _leave_disk(self, extent: Extent) -> None:
        extent.on_disk = False
        self.disk_used -= 0 if extent.writing else extent.disk_bytes
        self.policy.leave(extent, Tier.DISK)
        self._changed(extent, Tier.DISK, 0, len(extent.keys), False)
        self._settle(extent)

    def _leave_dram(self, extent: Extent) -> None:
        self._free_dram(extent)
        self._settle(extent)

    def _free_dram(self, extent: Extent) -> None:
        if extent.slots:
            self.policy.leave(extent, Tier.DRAM)
            self._changed(extent, Tier.DRAM, 0, len(extent.slots), False)
            self.free_slots += extent.slots
            extent.slots = []

    def _settle(self, extent: Extent) -> None:
        """Drops an extent that no tier holds whole, nor is about to."""
        whole = len(extent.slots) + extent.incoming == len(extent.keys)
        if not (self.index.holds(extent) and (whole or extent.on_disk or extent.writing)):
            self._drop(extent)

    def _drop(self, extent: Extent) -> None:
        """Unlists it at once. Its slots are freed when the last job lets go of them."""
        if self.index.holds(extent):
            self.index.remove(extent)
        self._unwritten.pop(extent, None)
        if not extent.pins:
            self._free_dram(extent)

    def _changed(self, extent: Extent, tier: Tier, first: int, stop: int, stored: bool) -> None:
        if self.on_change:
            self.on_change(Change(extent, tier, first, stop, stored))


def _file_time(extent: Extent) -> float:
    """A little earlier for later blocks, so that the folder's own eviction takes tails first."""
    return extent.used_at - extent.end_tokens * 1e-7
