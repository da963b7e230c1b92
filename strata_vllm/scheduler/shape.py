"""What the scheduler half knows of the engine: its cache groups, its requests and its GPU pool."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from strata_vllm.protocol import BASE_MODEL

# Whether what a request waits for has yet to happen.
Wait = Callable[[], bool]


@dataclass(slots=True, eq=False)
class Group:
    """One of vLLM's cache groups."""

    id: int
    block_tokens: int
    hashes_per_block: int = 1
    # For windows and recurrent states: the leading tokens that a resume at n does not need.
    skipped_tokens: Callable[[int], int] | None = None
    # A recurrent state is overwritten in place, so only vLLM can say which block holds one.
    offered_only: bool = False

    # From the handshake: one rank's bytes, the disk bytes of all shards, and an extent's limit.
    block_bytes: int = 0
    disk_block_bytes: int = 0
    disk_extent_bytes: int = 0
    extent_blocks: int = 1

    @property
    def dense(self) -> bool:
        return self.skipped_tokens is None

    def first_needed(self, tokens: int) -> int:
        """The first block that a resume at `tokens` reads."""
        return self.skipped_tokens(tokens) // self.block_tokens if self.skipped_tokens else 0


@dataclass(slots=True)
class Engine:
    groups: list[Group]
    # Hits end on a multiple of this.
    alignment_tokens: int
    gpu_blocks: int
    step_tokens: int
    prefix_caching: bool = True
    can_layerwise: bool = True
    # Other connectors supply KV too.
    has_neighbours: bool = False
    # Trailing tokens that are never restored: the one that gives logits, or a drafter's lookahead.
    reserved_tokens: int = 1

    def align(self, tokens: int) -> int:
        return max(tokens, 0) // self.alignment_tokens * self.alignment_tokens


class GpuPool(Protocol):
    """vLLM's block pool and block tables."""

    def blocks(self, request_id: str, group: int, first: int, stop: int) -> list[int]:
        """Part of a request's block table, with 0 where it has no block."""

    def holds(self, group: int, block_hash: bytes) -> bool:
        """Whether the GPU's prefix cache has the block."""

    def pin(self, blocks: list[int]) -> None: ...

    def unpin(self, blocks: list[int]) -> None: ...

    def forget_all(self) -> None:
        """Empties the GPU's prefix cache. Running requests keep their blocks."""

    def isolate(self, request_id: str) -> None:
        """Keeps other requests from ever hitting the blocks that this one goes on to cache."""


@dataclass(slots=True, eq=False)
class Sequence:
    """A request. `hashes` is vLLM's own list, which grows as tokens are generated."""

    id: str
    hashes: list[bytes]
    prompt_tokens: int
    adapter: int = BASE_MODEL
    may_load: bool = True
    # Only this many leading tokens are stored.
    store_tokens: int = 1 << 62
    # A shared prefix ends here: window and state groups keep what a resume there needs.
    junction_tokens: int = 0
    # Some of its KV goes back to another connector's, so none of it may reach the disk.
    borrowed: bool = False

    arrived_at: float = 0.0
    # The engine had not stepped for a while, so its news of the folder was old.
    woke_engine: bool = False
    # Follows each hash in a key, to tell weights apart. None until the workers have said.
    salt: bytes | None = None
    revisions: tuple[int, ...] = ()
    # The placement policy's handle on this request.
    visit: Any = None
    # Tokens that were on the GPU already, and that are computed or scheduled.
    local_tokens: int = 0
    computed_tokens: int = 0
    # By group, the first block that has not been considered for storing.
    cursors: dict[int, int] = field(default_factory=dict)
    stored_at: float = 0.0
    waiting_since: float | None = None
    # vLLM asks about every waiting request each step. This answers without a lookup.
    still_waits: Wait | None = None
    joined_cohort: bool = False
    awaited_check: int = 0

    def block_hash(self, group: Group, block: int) -> bytes:
        return self.hashes[(block + 1) * group.hashes_per_block - 1]

    def key(self, group: Group, block: int) -> bytes:
        return self.block_hash(group, block) + (self.salt or b"")

    def hashed_blocks(self, group: Group) -> int:
        return len(self.hashes) // group.hashes_per_block
