"""What is of no use once an extent has left every tier."""

from itertools import takewhile

from strata_vllm.scheduler.index import Extent, Index
from strata_vllm.scheduler.shape import Engine, Group


def stranded_by(lost: Extent, index: Index, engine: Engine) -> list[Extent]:
    """The extents last used with `lost` that lie past the deepest resume left, tail first."""
    if lost.rank.found:
        return []
    dram, disk = lost.rank.members
    members = list(dram | disk)
    limit = lost.depth_tokens if lost.group.dense else 1 << 62
    if all(group.dense for group in engine.groups):
        beyond = [extent for extent in members if extent.depth_tokens >= limit]
    else:
        resume = _deepest_resume(members, limit, index, engine)
        # A full-attention extent that starts at the resume is past it; a state there is not.
        beyond = [extent for extent in members if extent.depth_tokens + extent.group.dense > resume]
    beyond.sort(key=lambda extent: -extent.depth_tokens)
    # Whoever holds a pin needs the blocks before it too, and will store a state of its own.
    return list(takewhile(lambda extent: not extent.pins, beyond))


def _deepest_resume(members: list[Extent], limit: int, index: Index, engine: Engine) -> int:
    dense = [extent for extent in members if extent.group.dense]
    # Every group's block that ends at the same token has the same key.
    keys = {
        block * extent.group.block_tokens: key
        for extent in dense
        for block, key in enumerate(extent.keys, extent.start + 1)
    }

    def can_resume(group: Group, tokens: int) -> bool:
        first = group.first_needed(tokens) * group.block_tokens
        while tokens > first and tokens in keys:
            if not (extent := index.get(group, keys[tokens])):
                return False
            tokens = extent.start * group.block_tokens
        return True

    sparse = [group for group in engine.groups if not group.dense]
    for tokens in sorted(keys, reverse=True):
        possible = tokens <= limit and tokens == engine.align(tokens)
        if possible and all(can_resume(group, tokens) for group in sparse):
            return tokens
    # Anything shallower belongs to requests that came later.
    return min([limit, *(extent.depth_tokens for extent in dense)])
