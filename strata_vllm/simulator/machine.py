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
    TransferTime,
    Write,
    reads_gpu,
)

_HEADER_BYTES = 4096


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

    def evict_all(self) -> None:
        self._cache.clear()

    def isolate(self, request_id: str) -> None:
        raise NotImplementedError("a trace has no erasures")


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
        self._running: list[tuple[float, int, Job, dict[Direction, int]]] = []
        # When the jobs that a request waits for will end.
        self.awaited: dict[int, float] = {}

    @property
    def next_answer_at(self) -> float:
        return self._running[0][0] if self._running else inf

    def run(self, plan: Plan, now: float, compute_s: float) -> float:
        """Starts the plan's jobs. Returns when its step ends, which layer-wise loads delay."""
        step_end = now + compute_s
        for job in plan.jobs:
            routes = _routes(job)
            # Loads are planned first, and what the step computes can be saved only after it.
            done = start = step_end if reads_gpu(job) else now
            for route, blocks in routes.items():
                seconds = blocks * self._block_bytes / self._rates[route]
                self._free_at[route] = max(self._free_at[route], start) + seconds
                done = max(done, self._free_at[route])
            if isinstance(job, Load) and job.layerwise:
                step_end = max(step_end, done)
            if isinstance(job, Load | PollWorkers):
                self.awaited[job.id] = done
            heapq.heappush(self._running, (done, job.id, job, routes))
        return step_end

    def report(self, now: float) -> tuple[Report, list[str]]:
        """The jobs that have ended by now, and the requests whose background loads they are."""
        report, loaded = Report(), []
        while self.next_answer_at <= now:
            _, _, job, routes = heapq.heappop(self._running)
            report.results.append(JobResult(job.id))
            self.awaited.pop(job.id, None)
            for route, blocks in routes.items():
                size = blocks * self._block_bytes
                report.transfers.append(TransferTime(route, size, size / self._rates[route]))
            if isinstance(job, Write):
                keys, size = b"".join(job.keys), len(job.keys[0])
                report.file_events.append(
                    FileAdded(job.name, 0, 0, 0, job.start, size, keys, job.used_at)
                )
            elif isinstance(job, Load) and not job.layerwise:
                loaded.append(job.request_id)
        return report, loaded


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
