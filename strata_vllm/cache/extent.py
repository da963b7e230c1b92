"""Extents, the groups that they are evicted in, and the bytes that they take."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from strata_vllm.cache.engine import CacheGroup
from strata_vllm.protocol import extent_name


class Tier(IntEnum):
    DRAM = 0
    DISK = 1


DRAM, DISK = Tier


class FileState(Enum):
    # At least one shard has no file.
    ABSENT = auto()
    READABLE = auto()
    # Every shard has a file, but one is on a drive that has hung or keeps failing.
    OFFLINE = auto()


ABSENT, READABLE, OFFLINE = FileState


@dataclass(slots=True)
class Usage:
    """Bytes by tier. `used` includes what is reserved for jobs in flight."""

    capacity: tuple[int, int]
    used: list[int] = field(default_factory=lambda: [0, 0])
    # The size in DRAM of what is being written, by where the writes read it from.
    writing_from_dram: int = 0
    writing_from_gpu: int = 0
    # Also if it was cancelled.
    last_write_failed: bool = False

    @property
    def writes_may_fail(self) -> bool:
        """No file is evicted meanwhile, since the writes in flight may yet leave their room."""
        return self.last_write_failed and self.writing_from_dram + self.writing_from_gpu > 0

    def free(self, tier: Tier) -> int:
        return self.capacity[tier] - self.used[tier]


@dataclass(slots=True, eq=False)
class EvictionGroup:
    """The extents that one request was the last to use. Policies rank groups, not extents."""

    # Rises with each new group.
    number: int
    # Its request has not been admitted yet.
    queued: bool = False
    # It holds extents that were found on disk, which can be of any number of prefixes.
    found: bool = False
    members: tuple[dict[Extent, None], ...] = field(default_factory=lambda: ({}, {}))
    # The first `shared_tokens` are common to many conversations, and go in the group `shared`.
    # That group's `tail` is this one.
    shared: EvictionGroup | None = None
    shared_tokens: int = 0
    tail: EvictionGroup | None = None
    # The write gate decides once for the whole group, so that no tail is written without its head.
    worth_writing: bool | None = None
    # For `LearnedOrder`: its index in the table by class and age bucket, its tokens that no later
    # request has reused, and whether it is in the queues that advance its age.
    cell: int = 0
    tokens: int = 0
    aging: bool = False


@dataclass(slots=True, eq=False)
class Extent:
    """Consecutive blocks of one prefix and one cache group: the unit of placement and of a file.

    Only `CacheManager` changes one.
    """

    group: CacheGroup
    start: int
    keys: list[bytes]
    name: str = ""
    # DRAM holds the first len(slots) blocks. The disk holds all or none.
    slots: list[int] = field(default_factory=list)
    file: FileState = ABSENT
    # Blocks that a job in flight will add to `slots`, and whether one is writing the file.
    incoming: int = 0
    writing: bool = False
    # Whether lookups can find it.
    indexed: bool = False
    # What DRAM holds comes from another connector's KV, and is never written.
    borrowed: bool = False
    # Jobs and queued requests that rely on it. It is evicted from neither tier meanwhile.
    pins: int = 0
    used_at: float = 0.0
    # How many later requests have had it in their prompts.
    hits: int = 0
    eviction_group: EvictionGroup = field(init=False)
    # Its place in the prefix: the first token for full attention. For a window or a state it is
    # the last, since those are useless without all the full-attention blocks before them.
    depth_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        group = self.group
        self.name = self.name or extent_name(group.id, self.start, len(self.keys), self.keys[-1])
        self.depth_tokens = (self.start if group.full_attention else self.stop) * group.block_tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.keys)

    @property
    def dram_stop(self) -> int:
        return self.start + len(self.slots)

    @property
    def on_disk(self) -> bool:
        return self.file is READABLE

    @property
    def needs_file(self) -> bool:
        return self.file is ABSENT and not self.borrowed

    @property
    def awaits_write(self) -> bool:
        """Whether it needs a file, and the write gate has not turned it down."""
        return self.needs_file and (self.hits > 0 or self.eviction_group.worth_writing is not False)

    @property
    def dram_bytes(self) -> int:
        """What the whole extent takes in DRAM."""
        return len(self.keys) * self.group.slot_bytes

    @property
    def disk_bytes(self) -> int:
        return len(self.keys) * self.group.disk_block_bytes + self.group.disk_extent_bytes

    def held_bytes(self, tier: Tier) -> int:
        """What evicting it from the tier would free."""
        if tier is DRAM:
            return len(self.slots) * self.group.slot_bytes
        return 0 if self.file is ABSENT else self.disk_bytes


class Span(NamedTuple):
    """The blocks [first, stop) of a request, all in one extent."""

    extent: Extent
    first: int
    stop: int

    @property
    def disk_blocks(self) -> int:
        """How many of them DRAM lacks."""
        extent, first, stop = self
        warm = extent.start + len(extent.slots)
        return 0 if stop <= warm else stop - (first if first > warm else warm)

    @property
    def pending(self) -> bool:
        """Whether a job in flight is still bringing some of them to a tier."""
        extent = self.extent
        if self.stop <= extent.start + len(extent.slots):
            return False
        arriving = extent.incoming and self.first < extent.dram_stop + extent.incoming
        return bool(arriving) or extent.file is not READABLE


def total_blocks(spans: list[Span]) -> int:
    return sum(stop - first for _, first, stop in spans)


def disk_bytes(spans: list[Span]) -> int:
    """What one rank has to read from disk."""
    return sum(span.disk_blocks * span.extent.group.block_bytes for span in spans)
