"""The messages between scheduler and workers: a plan down and a report up, each step.

Every rank gets the same plan and answers every job in it with exactly one `JobResult`.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

# Counters by metric name and label, such as ("errors", "bad_checksum").
Counts = defaultdict[tuple[str, str], float]

BASE_MODEL = 0  # the LoRA id that stands for the model's own weights
# File systems round modification times, so a file must be this much newer to count as used since.
MTIME_ROUNDING_S = 1e-3


def new_counts() -> Counts:
    return defaultdict(float)


def extent_name(group: int, start: int, count: int, last_key: bytes) -> str:
    """Names a run of blocks. Keys are chained, so the last one identifies them all."""
    return hashlib.blake2b(b"%d %d %d " % (group, start, count) + last_key).hexdigest()[:32]


def response_ratio(waited_s: float, size: int) -> float:
    """Orders reads as (wait + read time) / read time does, in which the disk's rate cancels."""
    return (waited_s + 1e-3) / size


# From the scheduler to the workers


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
    # Each rank's weight revision as the scheduler knew it. A rank with newer weights refuses.
    revisions: tuple[int, ...] | None = None
    # The worker fails the job if it has not ended this long after its start.
    timeout_s: float | None = None


@dataclass(slots=True)
class Load(Job):
    """DRAM and disk to GPU blocks. A layer-wise load is part of its step's forward pass."""

    request_id: str
    layerwise: bool
    copies: list[Copy]
    reads: list[Read]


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
    """DRAM slots or GPU blocks to a new file. Success is also reported as a `FileAdded`."""

    name: str
    group: int
    start: int
    keys: list[bytes]
    sources: list[int]
    from_gpu: bool
    used_at: float
    # By `ErasureSeen.source`, the last erasure that the scheduler had obeyed. If the worker has
    # seen a later one that covers this extent, it does not publish the file.
    erasures_obeyed: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Erase(Job):
    """Erases this server's namespace, for its replicas too. It ends once the record is written."""

    token: bytes


@dataclass(slots=True)
class PollWorkers(Job):
    """Does nothing. Its result shows that the scheduler has every report up to this step."""


@dataclass(slots=True)
class CheckWeights(PollWorkers):
    """A poll before which each rank digests the model's weights again."""


def reads_gpu(job: Job) -> bool:
    """Whether it takes blocks from the GPU, and so has to wait for its step's forward pass."""
    return isinstance(job, Save) or (isinstance(job, Write) and job.from_gpu)


class StepSize(NamedTuple):
    """What a forward pass computes: tokens, and pairs of a query and a key in attention."""

    tokens: int = 0
    pairs: int = 0

    @classmethod
    def of(cls, chunks: Iterable[tuple[int, int]], beside: StepSize | None = None) -> StepSize:
        """Each chunk is the start and the stop of a request's new tokens."""
        tokens, pairs = beside or (0, 0)
        for start, stop in chunks:
            tokens, pairs = tokens + stop - start, pairs + (stop * stop - start * start) // 2
        return cls(tokens, pairs)


@dataclass(slots=True)
class Plan:
    jobs: list[Job] = field(default_factory=list)
    cancels: list[int] = field(default_factory=list)
    # By load, how many of its first reads are still needed. The GPU computes the others' blocks.
    trims: dict[int, int] = field(default_factory=dict)
    # Extents whose files are to go, each with the last use that the scheduler knows of. A file
    # that a replica has used since then stays, and is reported again as a `FileAdded`.
    deletes: dict[str, float] = field(default_factory=dict)
    # Extents with the time of their last use, which becomes their files' modification time.
    touches: dict[str, float] = field(default_factory=dict)
    # If set, the worker times the step's forward pass for the cost model.
    timed_step: StepSize | None = None
    # vLLM has unmapped the weights or the KV cache, and still steps, as it does after an abort.
    asleep: bool = False
    # vLLM's LoRA requests of the loads among the jobs.
    adapters: list[object] = field(default_factory=list)


# From the workers to the scheduler


@dataclass(slots=True)
class JobResult:
    job: int
    failed: bool = False


@dataclass(slots=True)
class FileAdded:
    """One shard of an extent is on a drive. A drive is known by its place in `disk_path`."""

    name: str
    shard: int
    drive: int
    group: int
    start: int
    key_bytes: int
    keys: bytes
    used_at: float


@dataclass(slots=True)
class FileDeleted:
    """One shard of an extent has been evicted, erased or removed by hand."""

    name: str
    shard: int
    drive: int


@dataclass(slots=True)
class FileCorrupt:
    """A file of the extent has failed a check. The scheduler then deletes all its shards."""

    name: str


@dataclass(slots=True)
class DriveStatus:
    """A drive has hung or keeps failing, or works again. Its files are not lost meanwhile."""

    shard: int
    drive: int
    online: bool


@dataclass(slots=True)
class ErasureSeen:
    """Somebody has erased what was last used before a time. It follows its files' events."""

    # The shard and the folder that saw the record.
    source: str
    number: int
    before: float


FileEvent = FileAdded | FileDeleted | FileCorrupt | DriveStatus | ErasureSeen


@dataclass(slots=True)
class RankWeights:
    """A rank's weights: a digest by LoRA id, empty for the model as it was loaded."""

    rank: int
    # Rises when weights change under a name that KV was already computed for.
    revision: int
    digests: dict[int, bytes]


class Direction(StrEnum):
    """The values are also the metrics' `route` label."""

    DRAM_READ = "dram_read"
    DRAM_WRITE = "dram_write"
    DISK_READ = "disk_read"
    DISK_WRITE = "disk_write"


class TransferTime(NamedTuple):
    """The bytes that a rank has moved since its last report, and how long it was moving any."""

    direction: Direction
    size: int
    seconds: float


class StepTime(NamedTuple):
    size: StepSize
    seconds: float


@dataclass(slots=True)
class Report:
    results: list[JobResult] = field(default_factory=list)
    file_events: list[FileEvent] = field(default_factory=list)
    weights: list[RankWeights] = field(default_factory=list)
    transfers: list[TransferTime] = field(default_factory=list)
    steps: list[StepTime] = field(default_factory=list)
    counts: Counts = field(default_factory=new_counts)
    # By open background load, the bytes that the slowest rank has read from disk so far.
    read_bytes: dict[int, int] = field(default_factory=dict)

    def aggregate(self, other: Report) -> Report:
        self.results += other.results
        self.file_events += other.file_events
        self.weights += other.weights
        self.transfers += other.transfers
        self.steps += other.steps
        for key, value in other.counts.items():
            self.counts[key] += value
        for job, size in other.read_bytes.items():
            self.read_bytes[job] = min(size, self.read_bytes.get(job, size))
        return self

    def __bool__(self) -> bool:
        parts = self.results, self.file_events, self.weights, self.transfers, self.steps
        return bool(self.counts or self.read_bytes) or any(parts)


@dataclass(slots=True)
class GroupSizes:
    """What a cache group's blocks take on one rank."""

    block_bytes: int
    # An extent of n blocks takes at most n * disk_block_bytes + disk_extent_bytes.
    disk_block_bytes: int
    disk_extent_bytes: int
    max_extent_blocks: int


@dataclass(slots=True)
class Handshake:
    """A rank's capacity, and what it already holds on disk."""

    rank: int
    # None for a rank that reads the shard of an identical rank.
    shard: int | None
    slots: int
    slot_bytes: int
    disk_bytes: int
    groups: dict[int, GroupSizes]
    # At most one event for each file, in any order, and one for each drive that is offline.
    file_events: list[FileEvent] = field(default_factory=list)
    # For the log: how each folder is reached, and why.
    io_paths: str = ""
