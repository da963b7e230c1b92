"""What the two halves say to each other: a plan down and a report up, each step.

Every rank gets the same plan and answers every job in it with exactly one `JobResult`.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field

# Counters by metric name and label, such as ("bytes", "disk_read").
Counts = defaultdict[tuple[str, str], float]

BASE_MODEL = 0  # the adapter id that stands for the model's own weights


def new_counts() -> Counts:
    return defaultdict(float)


def extent_name(group: int, start: int, count: int, last_key: bytes) -> str:
    """Names a run of blocks. Keys are chained, so the last one stands for them all."""
    return hashlib.blake2b(b"%d %d %d " % (group, start, count) + last_key).hexdigest()[:32]


@dataclass(slots=True)
class Copy:
    """Blocks of one cache group that move between DRAM slots and GPU blocks."""

    group: int
    slots: list[int]
    blocks: list[int]


@dataclass(slots=True)
class Read:
    """Consecutive blocks of an extent's file, from its block `first`, into `targets`."""

    name: str
    group: int
    extent_blocks: int
    first: int
    targets: list[int]


@dataclass(slots=True, kw_only=True)
class Job:
    id: int = 0
    # Each rank's weight revision as the scheduler knew it. A rank that has moved on refuses.
    revisions: tuple[int, ...] | None = None


@dataclass(slots=True)
class Load(Job):
    """DRAM and disk to GPU blocks. A layer-wise load is part of its step's forward pass."""

    request_id: str
    layerwise: bool
    copies: list[Copy]
    reads: list[Read]
    timeout_s: float | None


@dataclass(slots=True)
class Prefetch(Job):
    """Disk to DRAM slots."""

    read: Read


@dataclass(slots=True)
class Save(Job):
    """GPU blocks to DRAM slots, once the step has computed them."""

    copy: Copy


@dataclass(slots=True)
class Write(Job):
    """DRAM slots or GPU blocks to a new file. Success also shows as a `FileAdded`."""

    name: str
    group: int
    start: int
    keys: list[bytes]
    sources: list[int]
    from_gpu: bool
    used_at: float
    # By `ErasureSeen.source`, the last erasure that the scheduler had obeyed. A later one wins.
    erasures_obeyed: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Erase(Job):
    """Erases this server's namespace, for its replicas too. It ends once that is on record."""

    token: bytes


@dataclass(slots=True)
class PollWorkers(Job):
    """Asks for a report now, so that the scheduler catches up after being idle."""

    check_weights: bool


@dataclass(slots=True)
class Plan:
    jobs: list[Job] = field(default_factory=list)
    cancels: list[int] = field(default_factory=list)
    deletes: list[str] = field(default_factory=list)
    # Extent name to the time of its last use, which becomes its file's modification time.
    touches: dict[str, float] = field(default_factory=dict)
    # When not 0, the step's size: the worker times its forward pass for the cost model.
    timed_tokens: int = 0
    # vLLM has unmapped the weights or the KV cache, and still steps, as it does after an abort.
    asleep: bool = False
    # vLLM's LoRA requests of the loads among the jobs.
    adapters: list[object] = field(default_factory=list)


@dataclass(slots=True)
class JobResult:
    job: int
    failed: bool = False
    # Extents whose files proved damaged or missing.
    bad: tuple[str, ...] = ()


@dataclass(slots=True)
class FileAdded:
    """One shard of an extent is on disk."""

    name: str
    shard: int
    group: int
    start: int
    key_bytes: int
    keys: bytes
    used_at: float


@dataclass(slots=True)
class FileRemoved:
    """One shard of an extent is no longer to be had."""

    name: str
    shard: int


@dataclass(slots=True)
class ErasureSeen:
    """Somebody has erased what was last used before a time. It follows its files' events."""

    # The shard and the folder that saw the record.
    source: str
    number: int
    before: float


FileEvent = FileAdded | FileRemoved | ErasureSeen


@dataclass(slots=True)
class RankWeights:
    """A rank's weights: a digest by adapter id, empty for the model as it was loaded."""

    rank: int
    # Rises when weights change under a name that KV was already computed for.
    revision: int
    digests: dict[int, bytes]


@dataclass(slots=True)
class Report:
    done: list[JobResult] = field(default_factory=list)
    files: list[FileEvent] = field(default_factory=list)
    weights: list[RankWeights] = field(default_factory=list)
    steps: list[tuple[int, float]] = field(default_factory=list)  # tokens, seconds
    counts: Counts = field(default_factory=new_counts)

    def aggregate(self, other: "Report") -> "Report":
        self.done += other.done
        self.files += other.files
        self.weights += other.weights
        self.steps += other.steps
        for key, value in other.counts.items():
            self.counts[key] += value
        return self

    def __bool__(self) -> bool:
        return bool(self.done or self.files or self.weights or self.steps or self.counts)


@dataclass(slots=True)
class GroupCost:
    """What a cache group's blocks take on one rank."""

    block_bytes: int
    # An extent of n blocks takes at most n * disk_block_bytes + disk_extent_bytes.
    disk_block_bytes: int
    disk_extent_bytes: int
    max_extent_blocks: int


@dataclass(slots=True)
class Handshake:
    """A rank's handshake: its room, and what it already holds on disk."""

    rank: int
    # None for a rank that reads the shard of an identical rank.
    shard: int | None
    slots: int
    slot_bytes: int
    disk_bytes: int
    groups: dict[int, GroupCost]
    files: list[FileEvent] = field(default_factory=list)
    # For the log: how each folder is reached, and why.
    io_paths: str = ""
