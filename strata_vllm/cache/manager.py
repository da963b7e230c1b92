"""The one owner of every extent's state, and of the bytes that DRAM and the disk hold."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from strata_vllm.cache.engine import CacheGroup, EngineConfig, HashedRequest
from strata_vllm.cache.extent import (
    ABSENT,
    DISK,
    DRAM,
    READABLE,
    EvictionGroup,
    Extent,
    FileState,
    Tier,
    Usage,
)
from strata_vllm.cache.files import FileTable
from strata_vllm.cache.index import Index
from strata_vllm.cache.policies.lru import LruPolicy, Placement
from strata_vllm.cache.unreachable import unreachable_extents
from strata_vllm.protocol import (
    MTIME_ROUNDING_S,
    Counts,
    DriveStatus,
    FileAdded,
    FileCorrupt,
    FileDeleted,
)

# A block counts as used this much earlier for each token before it. Whatever sorts by time, the
# folder's own eviction included, then takes tails first.
_DEPTH_S = 1e-7


class DramFill(NamedTuple):
    """Slots for the extent's next blocks. `request` is their source, or None for a prefetch."""

    extent: Extent
    slots: list[int]
    request: HashedRequest | None


class FileWrite(NamedTuple):
    """Room on disk for the extent's file."""

    extent: Extent
    from_gpu: bool


# It pins its extent, and its holder must pass it to `complete`.
Reservation = DramFill | FileWrite


class CacheManager:
    """Asks the policy for victims, evicts them, and reserves the room. It starts no job itself."""

    def __init__(
        self,
        engine: EngineConfig,
        policy: type[LruPolicy],
        usage: Usage,
        shards: int,
        counts: Counts,
    ) -> None:
        self._engine, self.usage, self._counts = engine, usage, counts
        self.policy = policy(usage, engine)
        self.index = Index(engine)
        self.extents: dict[str, Extent] = {}
        # For the next plan. See `Plan` for their meaning.
        self.deletes: dict[str, float] = {}
        self._touches: dict[str, float] = {}
        # Set to be told of each extent whose tiers have changed, for KV events.
        self.on_change: Callable[[Extent], None] = lambda extent: None
        self._groups = {group.id: group for group in engine.groups}
        self._files = FileTable(shards)
        slots = usage.capacity[DRAM] // engine.groups[0].slot_bytes
        self._free_slots = list(reversed(range(slots)))
        # Extents that wait for a write, each with the request that has just computed it, if any.
        self._write_queue: dict[Extent, HashedRequest | None] = {}
        # The extents that are being written, each with any loss that may have made it unreachable.
        self._writing: dict[Extent, Extent | None] = {}

    # Uses

    def on_new_request(self, request: HashedRequest, extents: Iterable[Extent]) -> None:
        """`extents` hold the start of its prompt."""
        request.eviction_group = self.policy.on_new_request()
        self.touch(request, extents)

    def on_admitted(self, request: HashedRequest) -> None:
        """Under load this is long after its arrival, so its extents count as used again."""
        queued = request.eviction_group
        if queued.queued:  # not after a preemption
            request.eviction_group = self.policy.order.on_admitted(request)
            for extent in queued.members[DRAM] | queued.members[DISK]:
                self._move(extent, _group_for(extent, request))
                self._write_if_due(extent, request)

    def touch(self, request: HashedRequest, extents: Iterable[Extent]) -> None:
        """Counts a use of each extent, unless a later request has used it already."""
        for extent in extents:
            if extent.eviction_group.number < request.eviction_group.number:
                self._move(extent, _group_for(extent, request))
                extent.hits += 1
                extent.used_at = _used_at(extent, request)
                if extent.file is READABLE:
                    self._touches[extent.name] = extent.used_at

    def pin(self, extent: Extent) -> None:
        extent.pins += 1

    def unpin(self, extent: Extent) -> None:
        extent.pins -= 1
        self._update(extent)

    # Reservations

    def reserve(
        self, request: HashedRequest, group: CacheGroup, first: int, stop: int
    ) -> Reservation | None:
        """Room for blocks that are not in the index, or None if they are not worth any."""
        extent = Extent(group, first, [request.key(group, block) for block in range(first, stop)])
        if offline := self.extents.get(extent.name):
            if offline.pins:
                return None
            self._move(extent := offline, _group_for(offline, request))
        else:
            extent.eviction_group = _group_for(extent, request)
        extent.used_at = _used_at(extent, request)
        if request.borrowed:
            placement = self.policy.place_in_dram(extent, extent.dram_bytes, request)
        else:
            placement = self.policy.place(extent, request)
        if not placement:
            return None
        self.extents[extent.name], extent.borrowed = extent, request.borrowed
        if placement.tier is DRAM:
            return self._start_fill(extent, len(extent.keys), placement, request)
        return self._start_write(extent, placement, from_gpu=True)

    def reserve_dram(
        self, extent: Extent, blocks: int, request: HashedRequest | None
    ) -> DramFill | None:
        """Room for a second copy of the extent's next blocks."""
        placement = self.policy.place_in_dram(extent, blocks * extent.group.slot_bytes, request)
        return placement and self._start_fill(extent, blocks, placement, request)

    def reserve_writes(self) -> Iterator[FileWrite]:
        """The writes from DRAM that are due. They pin at most half of it."""
        queue = self._write_queue
        for extent in self.policy.demotions():
            queue.setdefault(extent)
        while queue and self.usage.writing_from_dram <= self.usage.capacity[DRAM] // 2:
            request = queue.pop(extent := next(iter(queue)))
            if self._can_write(extent) and (place := self.policy.place_on_disk(extent, request)):
                yield self._start_write(extent, place, from_gpu=False)

    def complete(self, reservation: Reservation, ok: bool) -> None:
        """The job that filled the reservation has ended."""
        if isinstance(reservation, DramFill):
            self._end_fill(reservation, ok)
        else:
            self._end_write(reservation, ok)

    def on_shutdown(self) -> None:
        self._write_queue = dict.fromkeys(self.policy.on_shutdown()) | self._write_queue

    # Files

    def take_file_changes(self) -> tuple[dict[str, float], dict[str, float]]:
        """The deletes and the touches since the last call."""
        changes, self.deletes, self._touches = (self.deletes, self._touches), {}, {}
        return changes

    def on_handshake(self) -> None:
        """The workers may be new, and the events that follow name each drive that is offline."""
        if self._files.any_drive_offline:
            self._files.assume_drives_online()
            self._update_all_files()

    def on_file_event(
        self, event: FileAdded | FileDeleted | FileCorrupt | DriveStatus, now: float
    ) -> None:
        if isinstance(event, FileCorrupt):
            self._files.forget(event.name)
            self.deletes[event.name] = math.inf
        else:
            self._files.update(event)
        if isinstance(event, DriveStatus):
            self._update_all_files()
        elif isinstance(event, FileAdded):
            self._on_file_added(event, now)
        elif extent := self.extents.get(event.name):
            self._update_file(extent)
            # Keep what follows a lost full-attention extent: the next request recomputes the
            # gap, and the later extents can then be hit again.
            if not extent.group.full_attention:
                self._evict_unreachable(extent)

    # Removal without eviction

    def drop_from_dram(self, extents: Iterable[Extent]) -> None:
        """A copy of a file stays for as long as a job or a queued request relies on it."""
        for extent in list(extents):
            if extent.file is ABSENT and not extent.writing:
                self._forget(extent)
            elif not extent.pins:
                self._free_dram(extent)
                self._update(extent)

    def erase(self, before: float) -> None:
        """Drops what was last used before then. The workers have reported its files deleted."""
        erased = [extent for extent in self.extents.values() if extent.used_at < before]
        for extent in erased:
            if extent.file is ABSENT:
                self._forget(extent)
        self.drop_from_dram(erased)

    def clear(self) -> None:
        """Forgets everything, and leaves the files to the workers."""
        self._files.clear()
        self._update_all_files()
        self.erase(math.inf)

    def holds(self, extent: Extent) -> bool:
        """False for one that was dropped while a job still had it pinned."""
        return self.extents.get(extent.name) is extent

    def _start_fill(
        self, extent: Extent, blocks: int, placement: Placement, request: HashedRequest | None
    ) -> DramFill:
        extent.incoming = blocks
        self._make_room(extent, placement)
        self.usage.used[DRAM] += blocks * extent.group.slot_bytes
        return DramFill(extent, [self._free_slots.pop() for _ in range(blocks)], request)

    def _end_fill(self, fill: DramFill, ok: bool) -> None:
        extent, slots, request = fill
        extent.incoming = 0
        if ok and extent.indexed:
            self.policy.order.add(extent, DRAM)
            extent.slots += slots
            self.on_change(extent)
            self._write_if_due(extent, request)
        else:
            self._release_slots(extent, slots)
        self.unpin(extent)

    def _start_write(self, extent: Extent, placement: Placement, from_gpu: bool) -> FileWrite:
        self._set_disk_state(extent, extent.file, writing=True)
        self._writing[extent] = None
        self._make_room(extent, placement)
        self._count_writing(write := FileWrite(extent, from_gpu), +1)
        return write

    def _end_write(self, write: FileWrite, ok: bool) -> None:
        extent = write.extent
        self._count_writing(write, -1)
        self.usage.last_write_failed = not ok
        self._set_disk_state(extent, extent.file, writing=False)
        if not self.holds(extent):
            # It was erased during the write. Its file was reported, but is about to go too.
            self._files.forget(extent.name)
            if reported := self.extents.get(extent.name):
                self._update_file(reported)
        self.unpin(extent)
        if lost := self._writing.pop(extent):
            self._evict_unreachable(lost)

    def _count_writing(self, write: FileWrite, sign: int) -> None:
        if write.from_gpu:
            self.usage.writing_from_gpu += sign * write.extent.dram_bytes
        else:
            self.usage.writing_from_dram += sign * write.extent.dram_bytes

    def _can_write(self, extent: Extent) -> bool:
        whole = extent.indexed and len(extent.slots) == len(extent.keys)
        return whole and extent.needs_file and not extent.writing

    def _write_if_due(self, extent: Extent, request: HashedRequest | None) -> None:
        if self._can_write(extent) and self.policy.writes_through(extent):
            self._write_queue[extent] = request

    def _make_room(self, extent: Extent, placement: Placement) -> None:
        """Pins and indexes the extent first, so that it is not evicted as unreachable."""
        extent.pins += 1
        self._update(extent)
        for tier, victim in placement.victims:
            if victim.held_bytes(tier):  # unless an earlier victim made it unreachable
                self._evict(victim, tier)

    def _evict(self, extent: Extent, tier: Tier) -> None:
        if tier is DISK:
            self._counts["evicted_blocks", "disk"] += len(extent.keys)
            self._delete_file(extent)
            self._evict_unreachable(extent)
            return
        self._counts["evicted_blocks", "dram"] += len(extent.slots)
        unwritten = extent.needs_file and self.usage.capacity[DISK] and self.policy.demotes
        if unwritten:
            cause = "disk_behind" if extent.awaits_write else "write_gate"
            self._counts["dropped_blocks", cause] += len(extent.slots)
        self._free_dram(extent)
        self._update(extent)
        # If the disk had room, it was only slow or failing. That must not cost the later files.
        if not (unwritten and extent.awaits_write and extent.disk_bytes <= self.usage.free(DISK)):
            self._evict_unreachable(extent)

    def _evict_unreachable(self, lost: Extent) -> None:
        # What lies on an offline drive is out of the index, and would look lost too.
        if lost.indexed or self._files.any_drive_offline:
            return
        # An extent is pinned while it is written, and one from the GPU is in no tier yet.
        for extent in self._writing:
            if extent.eviction_group is lost.eviction_group:
                self._writing[extent] = lost
        for extent in unreachable_extents(lost, self.index, self._engine):
            # A request that holds a pin needs the earlier blocks too, and will store a new window.
            if extent.pins:
                return
            self._counts["dropped_blocks", "stranded"] += len(extent.keys)
            if extent.file is not ABSENT:
                self._delete_file(extent)
            self._forget(extent)

    def _delete_file(self, extent: Extent) -> None:
        self.deletes[extent.name] = extent.used_at
        self._files.forget(extent.name)
        self._update_file(extent)

    def _on_file_added(self, event: FileAdded, now: float) -> None:
        if self._files.state(event.name) is ABSENT:
            return  # other shards are still missing
        used_at = min(event.used_at, now)
        if not (extent := self.extents.get(event.name)):
            size = event.key_bytes
            keys = [event.keys[at : at + size] for at in range(0, len(event.keys), size)]
            extent = Extent(self._groups[event.group], event.start, keys, event.name)
            extent.used_at, extent.eviction_group = used_at, self.policy.order.found_group()
            self.extents[extent.name] = extent
        elif used_at > extent.used_at + MTIME_ROUNDING_S:  # a replica has used it
            extent.used_at = used_at
            self._move(extent, self.policy.order.found_group())
        self._update_file(extent)

    def _update_all_files(self) -> None:
        for extent in list(self.extents.values()):
            self._update_file(extent)

    def _update_file(self, extent: Extent) -> None:
        if (state := self._files.state(extent.name)) is extent.file:
            return
        if extent.file is ABSENT:
            self.policy.order.add(extent, DISK)
        elif state is ABSENT:
            self.policy.order.remove(extent, DISK)
        self._set_disk_state(extent, state, extent.writing)
        self._update(extent)
        self.on_change(extent)

    def _set_disk_state(self, extent: Extent, file: FileState, writing: bool) -> None:
        """An extent takes room on disk from the start of its write until its file is gone."""
        took_room = extent.writing or extent.file is not ABSENT
        extent.file, extent.writing = file, writing
        self.usage.used[DISK] += ((writing or file is not ABSENT) - took_room) * extent.disk_bytes

    def _update(self, extent: Extent) -> None:
        """Lookups find an extent while a tier can serve all of it, or soon will."""
        if not self.holds(extent):
            self._hide(extent)
        elif (
            extent.file is READABLE
            or extent.writing
            or len(extent.slots) + extent.incoming == len(extent.keys)
        ):
            if not extent.indexed:
                extent.indexed = True
                self.index.add(extent)
        elif extent.file is ABSENT:
            self._forget(extent)
        else:
            self._hide(extent)

    def _forget(self, extent: Extent) -> None:
        if self.holds(extent):
            del self.extents[extent.name]
        self._hide(extent)

    def _hide(self, extent: Extent) -> None:
        """Takes it out of the index at once. Its slots are freed when its last pin goes."""
        if extent.indexed:
            extent.indexed = False
            self.index.remove(extent)
            self._write_queue.pop(extent, None)
            self.on_change(extent)
        if not extent.pins:
            self._free_dram(extent)

    def _free_dram(self, extent: Extent) -> None:
        if extent.slots:
            self.policy.order.remove(extent, DRAM)
            self._release_slots(extent, extent.slots)
            extent.slots, extent.borrowed = [], False
            self.on_change(extent)

    def _release_slots(self, extent: Extent, slots: list[int]) -> None:
        self._free_slots += slots
        self.usage.used[DRAM] -= len(slots) * extent.group.slot_bytes

    def _move(self, extent: Extent, group: EvictionGroup) -> None:
        order, members = self.policy.order, extent.eviction_group.members
        tiers = [tier for tier in (DRAM, DISK) if extent in members[tier]]
        for tier in tiers:
            order.remove(extent, tier)
        extent.eviction_group = group
        for tier in tiers:
            order.add(extent, tier)


def _used_at(extent: Extent, request: HashedRequest) -> float:
    return request.arrived_at - extent.depth_tokens * _DEPTH_S


def _group_for(extent: Extent, request: HashedRequest) -> EvictionGroup:
    group = request.eviction_group
    return group.shared if group.shared and extent.depth_tokens < group.shared_tokens else group
