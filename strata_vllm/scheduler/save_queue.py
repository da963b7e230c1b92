"""Saves and writes in flight, and the GPU blocks that they pin."""

from collections import deque
from dataclasses import dataclass

from strata_vllm.cache.manager import CacheManager, DramFill, FileWrite, Reservation
from strata_vllm.protocol import Copy, Counts, ErasureSeen, Save, Write
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.jobs import JobTracker
from strata_vllm.scheduler.request import Request

# Long enough for a slow drive to take half of a large DRAM.
_WRITE_TIMEOUT_S = 300.0
# A write from the GPU keeps blocks from a waiting request for at most this long.
_DIRECT_WRITE_S = 1.0


@dataclass(slots=True, eq=False)
class PendingSave:
    """GPU blocks on their way to DRAM, or straight to the disk."""

    request: Request
    blocks: list[int]
    reservation: Reservation
    job: Save | Write
    # The last job id when it was queued. It is sent once no job up to that id is unverified.
    after_job: int
    sent_at: float | None = None


class SaveQueue:
    """Holds a save back until the KV that its blocks were computed from has been verified."""

    def __init__(self, gpu: GpuPool, cache: CacheManager, jobs: JobTracker, counts: Counts) -> None:
        self._gpu, self._cache, self._jobs, self._counts = gpu, cache, jobs, counts
        self._deferred: deque[PendingSave] = deque()
        # The jobs that saves wait for, oldest first: layer-wise loads, and polls of whole steps.
        self.unverified: dict[int, None] = {}
        self._direct_writes: dict[PendingSave, None] = {}
        # Pinned for saves to DRAM, which end within milliseconds.
        self.blocks_bound_for_dram = 0
        # Replaced and never changed, since each write keeps the one that it was made under.
        self._erasures_obeyed: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._deferred)

    def blocks_pinned_by_others(self, request: Request) -> int:
        """For writes to the disk. A request's own writes pin only blocks that it holds anyway."""
        return sum(len(save.blocks) for save in self._direct_writes if save.request is not request)

    def add(self, request: Request, blocks: list[int], reservation: Reservation) -> None:
        job: Save | Write
        if isinstance(reservation, DramFill):
            job = Save(Copy(reservation.extent.group.id, reservation.slots, blocks))
        else:
            job = self._write_job(reservation, blocks)
        job.revisions = request.revisions
        self._deferred.append(
            save := PendingSave(request, blocks, reservation, job, self._jobs.last_id)
        )
        self._gpu.pin(blocks)
        if isinstance(job, Save):
            self.blocks_bound_for_dram += len(blocks)
        else:
            self._direct_writes[save] = None

    def defer_until(self, job_id: int) -> None:
        self.unverified[job_id] = None

    def on_verified(self, job_id: int) -> None:
        self.unverified.pop(job_id, None)

    def send_verified(self, now: float) -> None:
        oldest = next(iter(self.unverified), self._jobs.last_id + 1)
        while self._deferred and self._deferred[0].after_job < oldest:
            save = self._deferred.popleft()
            save.sent_at = now
            self._jobs.send(save.job, save)

    def send_writes_from_dram(self) -> None:
        for write in self._cache.reserve_writes():
            self._jobs.send(self._write_job(write, list(write.extent.slots)), write)

    def complete(self, save: PendingSave, ok: bool) -> None:
        self._gpu.unpin(save.blocks)
        if isinstance(save.job, Save):
            self.blocks_bound_for_dram -= len(save.blocks)
        else:
            del self._direct_writes[save]
        self._cache.complete(save.reservation, ok)

    def drop_deferred(self, cause: str) -> None:
        while self._deferred:
            save = self._deferred.popleft()
            self._counts["dropped_blocks", cause] += len(save.blocks)
            self.complete(save, ok=False)

    def cancel_slow_direct_writes(self, now: float) -> None:
        """Gives their blocks to a waiting request. A lost save costs only a later miss."""
        for save in self._direct_writes:
            overdue = save.sent_at is not None and now - save.sent_at > _DIRECT_WRITE_S
            if overdue and not save.request.has_blocks:
                self._counts["dropped_blocks", "gpu_pins"] += len(save.blocks)
                self._jobs.cancel(save.job.id)
                save.sent_at = None  # so that it is cancelled once

    def on_erasure(self, erasure: ErasureSeen) -> None:
        self._erasures_obeyed = self._erasures_obeyed | {erasure.source: erasure.number}

    def _write_job(self, write: FileWrite, sources: list[int]) -> Write:
        extent = write.extent
        return Write(
            extent.name,
            extent.group.id,
            extent.start,
            extent.keys,
            sources,
            write.from_gpu,
            extent.used_at,
            self._erasures_obeyed,
            timeout_s=_WRITE_TIMEOUT_S,
        )
