"""Jobs between the plan that carries them and the last rank's answer."""

from collections.abc import Callable
from dataclasses import dataclass, field

from strata_vllm.protocol import Job, JobResult, Plan

# Called once, with whether every rank succeeded.
OnEnd = Callable[[bool], None]


@dataclass(slots=True)
class _Open:
    on_end: OnEnd
    ranks_left: int
    ok: bool = True


@dataclass
class Jobs:
    ranks: int = 1
    plan: Plan = field(default_factory=Plan)
    last_id: int = 0
    _open: dict[int, _Open] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._open)

    def send(self, job: Job, on_end: OnEnd) -> int:
        job.id = self.last_id = self.last_id + 1
        self._open[job.id] = _Open(on_end, self.ranks)
        self.plan.jobs.append(job)
        return job.id

    def take_plan(self) -> Plan:
        plan, self.plan = self.plan, Plan()
        return plan

    def answer(self, done: JobResult) -> None:
        job = self._open[done.job]
        job.ok &= not done.failed
        job.ranks_left -= 1
        if not job.ranks_left:
            del self._open[done.job]
            job.on_end(job.ok)
