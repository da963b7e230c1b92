"""The modelled hardware: a GPU's block pool, and workers that answer jobs after a delay."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from strata_vllm.protocol import (
    Direction,
    FileAdded,
    GroupSizes,
    Handshake,
    Job,
    JobResult,
    Load,
    Plan,
    PollWorkers,
    Prefetch,
    Report,
    Save,
    StepSize,
    TransferTime,
    Write,
    reads_gpu,
)

_HEADER_BYTES = 4096
# A step of fewer tokens takes as long, since it has to read the weights.
_LEAST_STEP_TOKENS = 230


@dataclass(frozen=True)
class Machine:
    token_bytes: int
    dram_size: int
    disk_size: int = 0
    gpu_size: int = 0
    # Bytes a second: a PCIe 5 link and a PCIe 5 drive.
    link_rate: float = 50e9
    disk_rate: float = 12e9
    disk_write_rate: float = 8e9
    # Tokens a second. 0 stands for the default.
    prefill_rate: float = 0

    @property
    def tokens_per_s(self) -> float:
        """By default an 8B model on a current GPU, and slower as a model's KV is larger."""
        return self.prefill_rate or 50_000 * min(1, 131_072 / self.token_bytes)

    def step_seconds(self, size: StepSize) -> float:
        return max(size.tokens, _LEAST_STEP_TOKENS) / self.tokens_per_s if size.tokens else 0


class Gpu:
    """Counts blocks without naming them, and keeps an LRU prefix cache."""

    def __init__(self, blocks: int, cache_blocks: int) -> None:
        # Blocks that running requests and saves hold.
        self.held = 0
        self._blocks, self._cache_blocks = blocks, cache_blocks
        self._cache: OrderedDict[bytes, None] = OrderedDict()

    def cached_blocks(self, hashes: list[bytes]) -> int:
        return next((i for i, key in enumerate(hashes) if key not in self._cache), len(hashes))

    def cache(self, hashes: list[bytes]) -> None:
        for key in reversed(hashes[: self._cache_blocks]):
            self._cache[key] = None
            self._cache.move_to_end(key)
        while len(self._cache) > self._cache_blocks:
            self._cache.popitem(last=False)

    def blocks(self, request_id: str, group: int, first: int, stop: int) -> list[int]:
        return [1] * (stop - first)

    def is_cached(self, group: int, block_hash: bytes) -> bool:
        return block_hash in self._cache

    def num_free_blocks(self) -> int:
        return self._blocks - self.held

    def pin(self, blocks: list[int]) -> None:
        self.held += len(blocks)

    def unpin(self, blocks: list[int]) -> None:
        self.held -= len(blocks)

    def replace(self, request_id: str, group: int, first: int, blocks: list[int]) -> None:
        """The request holds as many blocks as before."""

    def evict_all(self) -> None:
        self._cache.clear()

    def isolate(self, request_id: str) -> None:
        raise NotImplementedError("a trace has no erasures")


@dataclass(slots=True, eq=False)
class _Running:
    job: Job
    # By route, its bytes and when they will have moved.
    sizes: dict[Direction, int]
    ends: dict[Direction, float]
    # The bytes from disk that earlier reports have counted.
    reported_bytes: int = 0


class Workers:
    """One rank. Each route serves its jobs in turn at its rate, and slows no other route."""

    def __init__(self, machine: Machine, block_tokens: int) -> None:
        size = self._block_bytes = machine.token_bytes * block_tokens
        cost = GroupSizes(size, size, _HEADER_BYTES, max_extent_blocks=1 << 20)
        self.handshake = Handshake(
            0, 0, machine.dram_size // size, size, machine.disk_size, {0: cost}
        )
        self._rates = {
            Direction.DRAM_READ: machine.link_rate,
            Direction.DRAM_WRITE: machine.link_rate,
            Direction.DISK_READ: machine.disk_rate,
            Direction.DISK_WRITE: machine.disk_write_rate,
        }
        self._free_at = dict.fromkeys(self._rates, 0.0)
        self._running: dict[int, _Running] = {}
        # When each job ends, soonest first.
        self._ends: list[tuple[float, int]] = []
        # The jobs that read from disk, in the drive's order.
        self._reads: dict[int, _Running] = {}
        # When the jobs that a request waits for will end.
        self.awaited: dict[int, float] = {}

    @property
    def next_answer_at(self) -> float:
        return self._ends[0][0] if self._ends else inf

    def run(self, plan: Plan, now: float, compute_s: float) -> float:
        """Starts the plan's jobs. Returns when its step ends, which layer-wise loads delay."""
        step_end = now + compute_s
        for job_id, needed in plan.trims.items():
            self._trim(job_id, needed, now)
        for job in plan.jobs:
            sizes = {route: blocks * self._block_bytes for route, blocks in _routes(job).items()}
            running = self._running[job.id] = _Running(job, sizes, {})
            # Loads are planned first, and what the step computes can be saved only after it.
            start = step_end if reads_gpu(job) else now
            for route, size in sizes.items():
                self._free_at[route] = max(self._free_at[route], start) + size / self._rates[route]
                running.ends[route] = self._free_at[route]
            if Direction.DISK_READ in sizes:
                self._reads[job.id] = running
            done = max(running.ends.values(), default=start)
            if isinstance(job, Load) and job.layerwise:
                step_end = max(step_end, done)
            if isinstance(job, Load | PollWorkers):
                self.awaited[job.id] = done
            heapq.heappush(self._ends, (done, job.id))
        return step_end

    def report(self, now: float) -> tuple[Report, list[str]]:
        """The jobs that have ended by now, and the requests whose background loads they are."""
        report, loaded = Report(), []
        self._report_reads(report, now)
        while self.next_answer_at <= now:
            running = self._running.pop(heapq.heappop(self._ends)[1])
            job = running.job
            report.results.append(JobResult(job.id))
            self.awaited.pop(job.id, None)
            for route, size in running.sizes.items():
                if route is not Direction.DISK_READ:
                    report.transfers.append(TransferTime(route, size, size / self._rates[route]))
            if isinstance(job, Write):
                keys, size = b"".join(job.keys), len(job.keys[0])
                report.file_events.append(
                    FileAdded(job.name, 0, 0, 0, job.start, size, keys, job.used_at)
                )
            elif isinstance(job, Load) and not job.layerwise:
                loaded.append(job.request_id)
        return report, loaded

    def _report_reads(self, report: Report, now: float) -> None:
        route, rate = Direction.DISK_READ, self._rates[Direction.DISK_READ]
        while running := next(iter(self._reads.values()), None):
            left = round(max(0, running.ends[route] - now) * rate)
            if (size := running.sizes[route] - left - running.reported_bytes) > 0:
                running.reported_bytes += size
                report.transfers.append(TransferTime(route, size, size / rate))
                report.read_bytes[running.job.id] = running.reported_bytes
            if running.ends[route] > now:
                return
            del self._reads[running.job.id]

    def _trim(self, job_id: int, needed: int, now: float) -> None:
        """Shortens a load's turn on the drive, and moves up the reads behind it."""
        route, rate = Direction.DISK_READ, self._rates[Direction.DISK_READ]
        if not (load := self._reads.get(job_id)) or not isinstance(load.job, Load):
            return
        size = sum(len(read.targets) for read in load.job.reads[:needed]) * self._block_bytes
        saved_s = min((load.sizes[route] - size) / rate, max(0, load.ends[route] - now))
        load.sizes[route] -= round(saved_s * rate)
        self._free_at[route] -= saved_s
        ends = {job: done for done, job in self._ends}
        for later in (running for job, running in self._reads.items() if job >= job_id):
            later.ends[route] -= saved_s
            ends[later.job.id] = max(later.ends.values())
            if later.job.id in self.awaited:
                self.awaited[later.job.id] = ends[later.job.id]
        self._ends = sorted((done, job) for job, done in ends.items())


def _routes(job: Job) -> dict[Direction, int]:
    """The blocks that a job moves, by route."""
    match job:
        case Save():
            return {Direction.DRAM_WRITE: len(job.copy.slots)}
        case Write():
            return {Direction.DISK_WRITE: len(job.keys)}
        case Prefetch():
            return {Direction.DISK_READ: len(job.read.targets)}
        case Load():
            routes = {
                Direction.DRAM_READ: sum(len(copy.slots) for copy in job.copies),
                Direction.DISK_READ: sum(len(read.targets) for read in job.reads),
            }
            return {route: blocks for route, blocks in routes.items() if blocks}
    return {}
