"""Turns the ranks' handshakes into the cache's capacity and the size of its extents."""

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.cache.extent import Usage
from strata_vllm.config import MIB
from strata_vllm.protocol import Handshake

_EXTENT_BYTES = 256 * MIB
# A tier holds at least this many extents, so that one eviction takes little of it.
_EXTENTS_PER_TIER = 16


def size_cache(engine: EngineConfig, handshakes: list[Handshake]) -> Usage:
    """Fills in the cache groups' sizes, and returns the tiers that every rank has room for."""
    slots = min(handshake.slots for handshake in handshakes)
    disk_bytes = min(handshake.disk_bytes for handshake in handshakes)
    shards = [handshake for handshake in handshakes if handshake.shard is not None]
    slot_bytes = sum(shard.slot_bytes for shard in shards)
    for group in engine.groups:
        sizes = [shard.groups[group.id] for shard in shards]
        group.slot_bytes = slot_bytes
        group.block_bytes = max(size.block_bytes for size in sizes)
        group.disk_block_bytes = sum(size.disk_block_bytes for size in sizes)
        group.disk_extent_bytes = sum(size.disk_extent_bytes for size in sizes)
        tier_blocks = slots, disk_bytes // group.disk_block_bytes
        limits = [_EXTENT_BYTES // group.block_bytes, *(size.max_extent_blocks for size in sizes)]
        limits += [blocks // _EXTENTS_PER_TIER for blocks in tier_blocks if blocks]
        group.extent_blocks = max(1, min(limits))
    return Usage((slots * slot_bytes, disk_bytes))
