"""Jobs between the plan that carries them and the last rank's result."""

from dataclasses import dataclass
from typing import NamedTuple

from strata_vllm.protocol import Job, JobResult, Plan


class EndedJob(NamedTuple):
    job: Job
    # What its sender needs in order to finish it.
    record: object
    # Whether every rank succeeded.
    ok: bool


@dataclass(slots=True)
class _OpenJob:
    job: Job
    record: object
    ranks_left: int
    ok: bool = True


class JobTracker:
    def __init__(self, ranks: int) -> None:
        self._ranks, self._plan = ranks, Plan()
        self._open: dict[int, _OpenJob] = {}
        self.last_id = 0

    def __len__(self) -> int:
        return len(self._open)

    def send(self, job: Job, record: object = None) -> int:
        job.id = self.last_id = self.last_id + 1
        self._open[job.id] = _OpenJob(job, record, self._ranks)
        self._plan.jobs.append(job)
        return job.id

    def cancel(self, job_id: int) -> None:
        """The job still ends with a result, once no worker touches its memory."""
        self._plan.cancels.append(job_id)

    def take_plan(self) -> Plan:
        plan, self._plan = self._plan, Plan()
        return plan

    def on_result(self, result: JobResult) -> EndedJob | None:
        """Returns the job if this was its last rank."""
        entry = self._open[result.job]
        entry.ok &= not result.failed
        entry.ranks_left -= 1
        if entry.ranks_left:
            return None
        del self._open[result.job]
        return EndedJob(entry.job, entry.record, entry.ok)
