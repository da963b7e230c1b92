"""The order in which eviction groups leave a tier."""

from collections.abc import Iterable, Iterator
from itertools import count
from operator import attrgetter

from strata_vllm.cache.engine import HashedRequest
from strata_vllm.cache.extent import DISK, EvictionGroup, Extent, Tier

# Extents found on disk share groups of this size: few groups to keep, and little to sort.
_FOUND_GROUP_EXTENTS = 64


class LruOrder:
    """The least recently used group leaves first, tail first."""

    def __init__(self) -> None:
        self._groups: tuple[dict[EvictionGroup, None], ...] = ({}, {})
        self._numbers = count()
        self._found: EvictionGroup | None = None

    def on_new_request(self) -> EvictionGroup:
        """Returns the group for the request's extents while it queues."""
        self._found = None
        return EvictionGroup(next(self._numbers), queued=True)

    def on_admitted(self, request: HashedRequest) -> EvictionGroup:
        """Returns the group for its extents from now on."""
        self._found = None
        return EvictionGroup(next(self._numbers))

    def found_group(self) -> EvictionGroup:
        """The group for an extent that an earlier run or a replica has written or used."""
        if not self._found or len(self._found.members[DISK]) >= _FOUND_GROUP_EXTENTS:
            self._found = self._new_found_group()
        return self._found

    def add(self, extent: Extent, tier: Tier) -> None:
        if not (members := extent.eviction_group.members[tier]):
            self._list(extent.eviction_group, tier)
        members[extent] = None

    def remove(self, extent: Extent, tier: Tier) -> None:
        members = extent.eviction_group.members[tier]
        del members[extent]
        if not members:
            self._unlist(extent.eviction_group, tier)

    def groups(self, tier: Tier) -> Iterable[EvictionGroup]:
        """Worst first. The iteration must end before the next change."""
        return self._groups[tier]

    def victims(self, tier: Tier) -> Iterator[Extent]:
        for group in self.groups(tier):
            yield from sorted(group.members[tier], key=attrgetter("used_at"))

    def _new_found_group(self) -> EvictionGroup:
        return EvictionGroup(next(self._numbers), found=True)

    def _list(self, group: EvictionGroup, tier: Tier) -> None:
        groups = self._groups[tier]
        groups[group] = None
        if group.shared in groups:  # a shared head has to leave after its tail
            groups[group.shared] = groups.pop(group.shared)

    def _unlist(self, group: EvictionGroup, tier: Tier) -> None:
        del self._groups[tier][group]
        # An emptied dict keeps its memory, and the history can keep the group for long.
        group.members[tier].clear()
