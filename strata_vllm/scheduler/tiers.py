"""The books of DRAM and the disk: what lies where, what enters and what makes way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from strata_vllm.protocol import Copy, Counts, FileAdded, FileRemoved, Prefetch, Read, Save, Write
from strata_vllm.scheduler.index import Extent, Index
from strata_vllm.scheduler.jobs import Jobs, OnEnd
from strata_vllm.scheduler.policy import DISK, DRAM, Lru, Tier
from strata_vllm.scheduler.shape import Engine, Sequence
from strata_vllm.scheduler.stranded import stranded_by

# A later block counts as used this much earlier for each token before it, so that whatever
# sorts by time, the folder's own eviction included, takes tails first.
_DEPTH_S = 1e-7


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
    """By itself a write-through LRU cache: the baseline that `Tiered` and `Flat` refine."""

    prefetches = True

    def __init__(
        self, index: Index, jobs: Jobs, counts: Counts, room: Room, engine: Engine
    ) -> None:
        self.index, self.jobs, self.counts, self.room = index, jobs, counts, room
        self.policy = Lru()
        self.free_slots = list(reversed(range(room.slots)))
        # Files on disk and files being written.
        self.disk_used = 0
        # Set to hear of every change, for KV events.
        self.on_change: Callable[[Change], None] | None = None
        self._engine = engine
        self._groups = {group.id: group for group in engine.groups}
        self._shards: dict[str, int] = {}
        # Waiting for a write, each with the request that computed it if that was just now.
        self._unwritten: dict[Extent, Sequence | None] = {}
        self._writing_slots = 0
        # Replaced and never changed, since jobs keep the one that they were made under.
        self.erasures_obeyed: dict[str, int] = {}

    def visit(self, sequence: Sequence, used: list[Extent]) -> None:
        """A request arrived, and `used` holds the start of its prompt."""
        self.policy.arrive(sequence)
        self.use(sequence, used)

    def admit(self, sequence: Sequence) -> None:
        """The request's wait is over, which under load is long after its arrival."""
        queued = sequence.visit
        if not queued.queued:
            return  # back after a preemption, which is no new use
        self.policy.admit(sequence)
        self.use(sequence, list(queued.members[DRAM] | queued.members[DISK]))

    def use(self, sequence: Sequence, extents: list[Extent]) -> None:
        """Ranks the extents with this request, unless a later one has them."""
        run, touches = sequence.visit, self.jobs.plan.touches
        for extent in extents:
            if extent.rank.order < run.order:
                self.policy.assign(extent, run)
                extent.reused = True
                extent.used_at = sequence.arrived_at - extent.depth_tokens * _DEPTH_S
                if extent.on_disk:
                    touches[extent.name] = extent.used_at

    def create(self, extent: Extent, sequence: Sequence, blocks: list[int]) -> Intake | None:
        """Takes in newly computed blocks, or returns None if they are not worth any room."""
        extent.used_at = sequence.arrived_at - extent.depth_tokens * _DEPTH_S
        self.policy.assign(extent, sequence.visit)
        extent.borrowed = sequence.borrowed
        if extent.borrowed:
            intake = self._save(extent, blocks, sequence)
        else:
            intake = self._place(extent, sequence, blocks)
        if intake:
            self.index.add(extent)
        return intake

    def promote(self, extent: Extent, blocks: list[int], sequence: Sequence) -> Intake | None:
        """Keeps in DRAM the next blocks of an extent, which a disk hit has brought to the GPU."""
        return self._save(extent, blocks, sequence)

    def prefetch(self, extent: Extent, count: int, on_end: OnEnd) -> bool:
        """Starts the extent's next `count` blocks from disk to DRAM, if there is room."""
        if (slots := self._take_slots(extent, count, None)) is None:
            return False

        def end(ok: bool) -> None:
            self._filled(extent, slots, ok, None)
            on_end(ok)

        read = Read(extent.name, extent.group.id, len(extent.keys), len(extent.slots), slots)
        self.jobs.send(Prefetch(read), end)
        return True

    def tick(self) -> None:
        """Starts the writes that are due. At most half of DRAM is pinned by them."""
        while self._unwritten and self._writing_slots <= self.room.slots // 2:
            extent = next(iter(self._unwritten))
            sequence = self._unwritten.pop(extent)
            # One that lost its file while it was being copied to DRAM comes up again once whole.
            due = len(extent.slots) == len(extent.keys) and not (extent.on_disk or extent.writing)
            if due and self._make_disk_room(extent, sequence):
                self.jobs.send(*self._write(extent, list(extent.slots), from_gpu=False))

    def prepare_to_stop(self) -> None:
        """The server is stopping, and DRAM with it. Called every step from then on."""

    def unpin(self, extent: Extent) -> None:
        extent.pins -= 1
        self._settle(extent)

    def hear(self, news: FileAdded | FileRemoved, now: float) -> None:
        """Follows the folder. An extent counts while every one of its shards is there."""
        shards = self._shards.pop(news.name, 0) & ~(1 << news.shard)
        extent = self.index.by_name.get(news.name)
        if isinstance(news, FileAdded):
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
        """Forgets everything. The files are the workers' to erase."""
        self._shards.clear()
        for extent in list(self.index.by_name.values()):
            self.index.remove(extent)
            if extent.on_disk:
                self._leave_disk(extent)
            self._drop(extent)

    def erase(self, before: float) -> None:
        """Drops what was last used before then. Erased files have been reported lost already."""
        for extent in [e for e in self.index.by_name.values() if e.used_at < before]:
            self.drop_from_dram(extent)

    def drop_from_dram(self, extent: Extent) -> None:
        if not extent.on_disk:
            self._drop(extent)
        elif not extent.pins:
            self._free_dram(extent)

    def clear_dram(self) -> None:
        """Copies of files stay for as long as a job or a queued request relies on them."""
        for extent in list(self.index.by_name.values()):
            if not (extent.on_disk or extent.writing):
                self._drop(extent)
            elif not extent.pins:
                self._free_dram(extent)

    def _place(self, extent: Extent, sequence: Sequence, blocks: list[int]) -> Intake | None:
        intake = self._save(extent, blocks, sequence)
        if not intake and self._make_disk_room(extent, sequence):
            intake = Intake(*self._write(extent, blocks, from_gpu=True))
        return intake

    def _writes_behind(self, extent: Extent) -> bool:
        """Whether an extent that has just reached DRAM goes on to the disk at once."""
        return True

    def _dram_victims(self, incoming: Extent) -> Iterator[Extent]:
        return self.policy.victims(DRAM)

    def _disk_victims(self) -> Iterator[Extent]:
        return self.policy.victims(DISK)

    def _admits(self, extent: Extent, victims: list[Extent]) -> bool:
        """Whether an extent is worth the files that it would evict."""
        return True

    def _save(self, extent: Extent, blocks: list[int], sequence: Sequence) -> Intake | None:
        if (slots := self._take_slots(extent, len(blocks), sequence)) is None:
            return None
        copy = Copy(extent.group.id, slots, blocks)
        return Intake(Save(copy), lambda ok: self._filled(extent, slots, ok, sequence))

    def _take_slots(
        self, extent: Extent, count: int, sequence: Sequence | None
    ) -> list[int] | None:
        """New blocks evict even what a slow disk has not taken yet. A second copy does not."""
        short, victims = count - len(self.free_slots), []
        candidates = self._dram_victims(extent)
        while short > 0:
            if (victim := next(candidates, None)) is None:
                return None
            if victim.pins or victim is extent or is_head(victim, extent, sequence):
                continue
            if extent.on_disk and (victim.rank is extent.rank or awaits_write(victim)):
                return None
            victims.append(victim)
            short -= len(victim.slots)
        extent.incoming = count
        extent.pins += 1
        for victim in victims:
            if victim.slots and self.room.disk_bytes and _lacks_file(victim):
                cause = "disk_behind" if awaits_write(victim) else "write_gate"
                self.counts["dropped_blocks", cause] += len(victim.slots)
            self._evict(victim, DRAM)
        return [self.free_slots.pop() for _ in range(count)]

    def _filled(
        self, extent: Extent, slots: list[int], ok: bool, sequence: Sequence | None
    ) -> None:
        extent.incoming = 0
        if ok and self.index.holds(extent):
            if not extent.slots:
                self.policy.enter(extent, DRAM)
            first = len(extent.slots)
            extent.slots += slots
            self._changed(extent, DRAM, first, len(extent.slots), True)
            if self.room.disk_bytes and _lacks_file(extent) and self._writes_behind(extent):
                self._unwritten[extent] = sequence
        else:
            self.free_slots += slots
        self.unpin(extent)

    def _make_disk_room(self, extent: Extent, sequence: Sequence | None) -> bool:
        short, victims = self.disk_used + extent.disk_bytes - self.room.disk_bytes, []
        candidates = self._disk_victims()
        while short > 0:
            if (victim := next(candidates, None)) is None:
                return False
            if not (victim.pins or is_head(victim, extent, sequence)):
                victims.append(victim)
                short -= victim.disk_bytes
        if victims and not self._admits(extent, victims):
            return False
        extent.pins += 1  # so that no cut takes it too
        for victim in victims:
            self._evict(victim, DISK)
        extent.pins -= 1
        return True

    def _evict(self, extent: Extent, tier: Tier) -> None:
        if not self.index.holds(extent):
            return  # an earlier victim stranded it
        if tier is DRAM:
            self.counts["evicted_blocks", "dram"] += len(extent.slots)
            self._free_dram(extent)
            self._settle(extent)
        else:
            self.counts["evicted_blocks", "disk"] += len(extent.keys)
            self.discard_file(extent.name)
        if extent.group.dense and not self.index.holds(extent):
            self._cut_back(extent)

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

        place = extent.name, extent.group.id, extent.start, extent.keys
        return Write(*place, sources, from_gpu, extent.used_at, self.erasures_obeyed), end

    def _adopt(self, found: FileAdded, now: float) -> Extent:
        size = found.key_bytes
        keys = [found.keys[at : at + size] for at in range(0, len(found.keys), size)]
        extent = Extent(self._groups[found.group], found.start, keys, found.name)
        extent.used_at = min(found.used_at, now)
        self.policy.adopt(extent)
        self.index.add(extent)
        return extent

    def _enter_disk(self, extent: Extent) -> None:
        if not extent.on_disk:
            extent.on_disk = True
            self.disk_used += 0 if extent.writing else extent.disk_bytes
            self.policy.enter(extent, DISK)
            self._changed(extent, DISK, 0, len(extent.keys), True)

    def _leave_disk(self, extent: Extent) -> None:
        extent.on_disk = False
        self.disk_used -= 0 if extent.writing else extent.disk_bytes
        self.policy.leave(extent, DISK)
        self._changed(extent, DISK, 0, len(extent.keys), False)
        self._settle(extent)

    def _free_dram(self, extent: Extent) -> None:
        if extent.slots:
            self.policy.leave(extent, DRAM)
            self._changed(extent, DRAM, 0, len(extent.slots), False)
            self.free_slots += extent.slots
            extent.slots, extent.borrowed = [], False

    def _settle(self, extent: Extent) -> None:
        """Drops an extent that no tier holds whole, nor is about to."""
        listed = self.index.holds(extent)
        whole = len(extent.slots) + extent.incoming == len(extent.keys)
        if not (listed and (whole or extent.on_disk or extent.writing)):
            self._drop(extent)
            if listed and not extent.group.dense:
                self._cut_back(extent)

    def _cut_back(self, lost: Extent) -> None:
        for extent in stranded_by(lost, self.index, self._engine):
            self.counts["dropped_blocks", "stranded"] += len(extent.keys)
            self._drop(extent)
            if extent.on_disk:
                self.jobs.plan.deletes.append(extent.name)
                self._shards.pop(extent.name, None)
                self._leave_disk(extent)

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


def _lacks_file(extent: Extent) -> bool:
    return not (extent.on_disk or extent.borrowed)


def awaits_write(extent: Extent) -> bool:
    return _lacks_file(extent) and (extent.reused or extent.rank.worth_writing is not False)


def is_head(extent: Extent, tail: Extent, sequence: Sequence | None) -> bool:
    """Whether `tail`, of the request `sequence` if that is known, is useless without `extent`."""
    if extent.depth_tokens > tail.depth_tokens:
        return False
    if extent.rank is tail.rank or not sequence:
        return extent.rank is tail.rank and not tail.rank.found
    # A later request on the same prompt may have taken the head into its own run.
    group, start = extent.group, extent.start
    return start < sequence.hashed_blocks(group) and extent.keys[0] == sequence.key(group, start)
