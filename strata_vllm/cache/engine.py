"""What the scheduler half knows of vLLM's engine: its KV cache groups and its block hashes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strata_vllm.cache.extent import EvictionGroup


@dataclass(slots=True, eq=False)
class CacheGroup:
    """One of vLLM's KV cache groups."""

    id: int
    block_tokens: int
    hashes_per_block: int = 1
    # For sliding windows and recurrent states: the leading tokens that a hit of n does not need.
    skipped_tokens: Callable[[int], int] | None = None
    # A recurrent state is overwritten in place, so only vLLM can say which block holds one.
    recurrent: bool = False
    full_attention: bool = field(init=False)

    # From the handshake. `block_bytes` is one rank's, and the other sizes cover all shards.
    block_bytes: int = 0
    slot_bytes: int = 0
    disk_block_bytes: int = 0
    disk_extent_bytes: int = 0
    extent_blocks: int = 1

    def __post_init__(self) -> None:
        self.full_attention = self.skipped_tokens is None

    def first_needed(self, tokens: int) -> int:
        """The first block that a hit of `tokens` needs."""
        return self.skipped_tokens(tokens) // self.block_tokens if self.skipped_tokens else 0


@dataclass(slots=True)
class EngineConfig:
    groups: list[CacheGroup]
    # Hits end on a multiple of this.
    alignment_tokens: int
    gpu_blocks: int
    # vLLM's `max_num_batched_tokens`.
    step_tokens: int
    max_num_seqs: int = 1 << 30
    prefix_caching: bool = True
    can_layerwise: bool = True
    # Under MultiConnector, other connectors supply KV too.
    has_other_connectors: bool = False
    # Trailing tokens that are never restored: the one that gives logits, or a drafter's lookahead.
    reserved_tokens: int = 1

    @property
    def is_hybrid(self) -> bool:
        """Whether some group keeps a sliding window or a recurrent state."""
        return not all(group.full_attention for group in self.groups)

    def align(self, tokens: int) -> int:
        return max(tokens, 0) // self.alignment_tokens * self.alignment_tokens

    def longest_hit(self, tokens: int) -> int:
        return self.align(tokens - self.reserved_tokens)


@dataclass(slots=True, eq=False)
class HashedRequest:
    """What the cache needs of a request. `hashes` is vLLM's own list, which grows as it decodes."""

    hashes: list[bytes]
    prompt_tokens: int
    # Follows each hash in a key, to tell weights apart. None until the workers have reported it.
    weights_digest: bytes | None = None
    arrived_at: float = 0.0
    # Some of its KV comes from another connector, so none of it may reach the disk.
    borrowed: bool = False
    # Set by the cache manager on arrival.
    eviction_group: EvictionGroup = field(init=False)

    def block_hash(self, group: CacheGroup, block: int) -> bytes:
        return self.hashes[(block + 1) * group.hashes_per_block - 1]

    def key(self, group: CacheGroup, block: int) -> bytes:
        return self.block_hash(group, block) + (self.weights_digest or b"")

    def hashed_blocks(self, group: CacheGroup) -> int:
        return len(self.hashes) // group.hashes_per_block
