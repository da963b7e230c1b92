"""Polls of the workers. Their reports travel only with steps, so an idle engine's are stale."""

from strata_vllm.protocol import CheckWeights, PollWorkers
from strata_vllm.scheduler.jobs import JobTracker


class WorkerPolls:
    """A poll is known by its job's id. Its answer makes all earlier polls needless."""

    def __init__(self, jobs: JobTracker) -> None:
        self._jobs = jobs
        self.latest = self.answered = self.latest_of_weights = 0
        self._latest_required = 0
        # The poll to send before the next request is admitted, if weights may have changed.
        self._weights_poll_due: type[PollWorkers] | None = None

    @property
    def required(self) -> bool:
        """Whether an open poll may report an erasure or new weights, so even a full hit waits."""
        return self._latest_required > self.answered

    @property
    def weights_unknown(self) -> bool:
        return self._weights_poll_due is not None or self.latest_of_weights > self.answered

    def send(self, required: bool = False, kind: type[PollWorkers] = PollWorkers) -> None:
        self.latest = self._jobs.send(kind())
        if required:
            self._latest_required = self.latest

    def mark_weights_stale(self, model: bool) -> None:
        """A LoRA adapter may have changed, or the `model` too. Any poll reports the adapters."""
        self._weights_poll_due = CheckWeights if model else self._weights_poll_due or PollWorkers

    def check_stale_weights(self) -> None:
        if self._weights_poll_due:
            self.send(required=True, kind=self._weights_poll_due)
            self._weights_poll_due, self.latest_of_weights = None, self.latest

    def on_answer(self, poll: int) -> None:
        self.answered = max(self.answered, poll)
