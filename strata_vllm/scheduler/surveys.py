"""Requests that wait for the workers' news before they are looked up."""

from collections.abc import Callable

from strata_vllm.protocol import PollWorkers
from strata_vllm.scheduler.jobs import Jobs
from strata_vllm.scheduler.shape import Sequence


class Surveys:
    """A survey is known by its job's id, and an answer settles all earlier ones too."""

    def __init__(self, jobs: Jobs, on_news: Callable[[Sequence], None]) -> None:
        self._jobs, self._on_news = jobs, on_news
        self.waiting: dict[Sequence, int] = {}
        self._answered = self._for_all = self._of_weights = 0
        self._weights_in_doubt = self._model_in_doubt = False

    def send(self, check_weights: bool = False) -> int:
        def end(ok: bool) -> None:
            self._answered = max(self._answered, job.id)
            for sequence in [s for s, needs in self.waiting.items() if needs <= self._answered]:
                del self.waiting[sequence]
                self._on_news(sequence)

        job = PollWorkers(check_weights)
        return self._jobs.send(job, end)

    def send_for_all(self, check_weights: bool = False) -> None:
        """Its answer can take stored blocks away, so even a request that has them all waits."""
        self._for_all = self.send(check_weights)

    def doubt_weights(self, model: bool) -> None:
        """An adapter may have changed, or the `model` too: check before any reuse."""
        self._model_in_doubt |= model
        self._weights_in_doubt = True

    def check_doubted_weights(self) -> bool:
        """Returns whether the answer is still out."""
        if self._weights_in_doubt:
            self.send_for_all(check_weights=self._model_in_doubt)
            self._weights_in_doubt = self._model_in_doubt = False
            self._of_weights = self._for_all
        return self._of_weights > self._answered

    def awaits_weights(self, sequence: Sequence) -> bool:
        """It waits for one check at a time, so that a stream of them cannot starve it."""
        if self.check_doubted_weights() and sequence.may_load:
            sequence.awaited_check = sequence.awaited_check or self._of_weights
        if sequence.awaited_check <= self._answered:
            sequence.awaited_check = 0
        return sequence.awaited_check > 0

    def hold(self, sequence: Sequence, survey: int, incomplete: bool) -> bool:
        """Has a new request wait for the survey, or an open one, if that could change its match."""
        survey = max(survey, self._for_all, next(reversed(self.waiting.values()), 0))
        # With the whole prompt at hand, news from the folder can add nothing.
        needs_news = incomplete or self._for_all > self._answered
        # vLLM lets no request wait that may not load.
        if survey > self._answered and needs_news and sequence.may_load:
            self.waiting[sequence] = survey
        return sequence in self.waiting
