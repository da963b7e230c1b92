"""What is of no use once an extent has left every tier."""

from itertools import takewhile

from strata_vllm.scheduler.index import Extent, Index
from strata_vllm.scheduler.shape import Engine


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
        resume = _deepest_resume(members, limit, lost, index, engine)
        # A full-attention extent that starts at the resume is past it; a state there is not.
        beyond = [extent for extent in members if extent.depth_tokens + extent.group.dense > resume]
    beyond.sort(key=lambda extent: -extent.depth_tokens)
    # Whoever holds a pin needs the blocks before it too, and will store a state of its own.
    return list(takewhile(lambda extent: not extent.pins, beyond))


def _deepest_resume(
    members: list[Extent], limit: int, lost: Extent, index: Index, engine: Engine
) -> int:
    sparse = [group for group in engine.groups if not group.dense]
    dense = sorted((e for e in members if e.group.dense), key=lambda extent: -extent.end_tokens)
    for extent in dense:
        size, last = extent.group.block_tokens, engine.align(min(extent.end_tokens, limit))
        for tokens in range(last, extent.depth_tokens, -engine.alignment_tokens):
            # Every group's block that ends at a boundary has the same key.
            key = extent.keys[tokens // size - 1 - extent.start]
            if all(index.has(group, key) for group in sparse) and not _needs(lost, tokens):
                return tokens
    # Anything shallower belongs to requests that came later.
    return min([limit, *(extent.depth_tokens for extent in dense)])


def _needs(extent: Extent, tokens: int) -> bool:
    """Whether a resume at `tokens` reads some of the extent."""
    group = extent.group
    return group.first_needed(tokens) < extent.stop and extent.start * group.block_tokens < tokens
