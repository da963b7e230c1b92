"""Finds the extents that no hit can reach once another has left every tier."""

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import Extent
from strata_vllm.cache.index import Index

_NO_LIMIT = 1 << 62


def unreachable_extents(lost: Extent, index: Index, engine: EngineConfig) -> list[Extent]:
    """Those of its eviction group that lie past the longest hit that is left, tail first."""
    # An extent that overlaps it may still hold some of its blocks, or all.
    gaps = (at for at, key in enumerate(lost.keys, lost.start) if not index.get(lost.group, key))
    if lost.eviction_group.found or (gap := next(gaps, None)) is None:
        return []
    in_dram, on_disk = lost.eviction_group.members
    members = list(in_dram | on_disk)
    reach = gap * lost.group.block_tokens if lost.group.full_attention else _NO_LIMIT
    if engine.is_hybrid:
        reach = _longest_hit(members, reach, index, engine)
    # A full-attention extent that starts where the hit ends is past it. A window there is not.
    beyond = [e for e in members if e.depth_tokens + e.group.full_attention > reach]
    return sorted(beyond, key=lambda extent: -extent.depth_tokens)


def _longest_hit(members: list[Extent], limit: int, index: Index, engine: EngineConfig) -> int:
    full = [extent for extent in members if extent.group.full_attention]
    # In every cache group, the block that ends at a given token has the same key.
    keys = {
        block * extent.group.block_tokens: key
        for extent in full
        for block, key in enumerate(extent.keys, extent.start + 1)
    }

    def can_serve(group: CacheGroup, tokens: int) -> bool:
        first = group.first_needed(tokens) * group.block_tokens
        while tokens > first and tokens in keys:
            if not (extent := index.get(group, keys[tokens])):
                return False
            tokens = extent.start * group.block_tokens
        return True

    others = [group for group in engine.groups if not group.full_attention]
    for tokens in sorted(keys, reverse=True):
        possible = tokens <= limit and tokens == engine.align(tokens)
        if possible and all(can_serve(group, tokens) for group in others):
            return tokens
    # Any earlier part of the prefix is in the eviction group of a later request.
    return min([limit, *(extent.depth_tokens for extent in full)])
