"""Runs the helper of a split load as a request in vLLM's scheduler.

It has the prompt of the request that is loading, and is aborted before it reaches that prompt's
end, so it samples nothing.
"""

from collections.abc import Callable
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.scheduler.split import Helper
from strata_vllm.vllm_compat import backports
from strata_vllm.vllm_compat.patching import call_after, call_before

# vLLM passes each request's new tokens for a step through this method of its scheduler.
_CLIP = "_reserve_prefill_lookahead" if backports.NEEDED else "_clip_prefill_chunk_end"


def supports_helpers(scheduler: Any, engine: EngineConfig) -> bool:
    return (
        type(scheduler) in (Scheduler, AsyncScheduler)
        and any(group.full_attention for group in engine.groups)
        and scheduler.scheduler_config.enable_chunked_prefill
        # Other connectors would take the helper for a client's request.
        and not hasattr(scheduler.connector, "sub_connectors")
        and scheduler.aux_output_connector is None
        and scheduler.ec_connector is None
        # There, a step that was scheduled may never be computed.
        and not scheduler.parallel_config.enable_fault_tolerance
    )


def can_have_helper(request: Any) -> bool:
    """Only a prompt of plain tokens is repeated."""
    is_text = not request.mm_features and request.prompt_embeds is None
    return is_text and request.sampling_params is not None


class HelperRunner:
    def __init__(
        self,
        scheduler: Any,
        engine: EngineConfig,
        plan: Callable[[], Helper | None],
        on_lost: Callable[[], None],
    ) -> None:
        """`plan` gives the helper for each step. `on_lost` is called if vLLM takes it away."""
        self._scheduler, self._engine, self._plan, self._on_lost = scheduler, engine, plan, on_lost
        self.request: Any = None
        self._parent: Any = None
        # Whether vLLM has set out to give it tokens.
        self._was_offered_tokens = False
        self._finish_requests = scheduler.finish_requests
        call_before(scheduler, "schedule", self._before_step)
        call_after(scheduler, "finish_requests", self._after_abort)

    @property
    def is_running(self) -> bool:
        return self.request is not None and self.request.status == RequestStatus.RUNNING

    def _before_step(self, *_: Any, **__: Any) -> None:
        # It was preempted, or found no blocks and would hold up the queue behind it.
        if self._was_offered_tokens and not self.is_running:
            self._on_lost()
        helper = self._plan()
        if self.request and not (helper and helper.id == self.request.request_id):
            self._end()
        if helper and not self.request:
            self._start(helper)
        if helper and helper.goes_last and self.is_running:
            # vLLM hands out a step's tokens in this order, and preempts from its end.
            self._scheduler.running.remove(self.request)
            self._scheduler.running.append(self.request)

    def _after_abort(self, aborted: list[Any]) -> list[Any]:
        """Ends the helper with its parent. vLLM would tell a frontend of each that is returned."""
        others = [request for request in aborted if request is not self.request]
        if self.request and self._parent.is_finished():
            self._on_lost()
            self._end()
        return others

    def _end(self) -> None:
        self._finish_requests(self.request.request_id, RequestStatus.FINISHED_ABORTED)
        delattr(self._scheduler, _CLIP)
        self.request, self._parent, self._was_offered_tokens = None, None, False

    def _start(self, helper: Helper) -> None:
        scheduler, engine = self._scheduler, self._engine
        parent = self._parent = scheduler.requests[helper.load.request.id]
        # The tokens past its last chunk keep it from sampling, and are a drafter's lookahead.
        tokens = parent.all_token_ids[: helper.max_tokens + engine.alignment_tokens]
        self.request = Request(
            helper.id,
            list(tokens),
            SamplingParams(max_tokens=1, temperature=0),
            None,
            arrival_time=parent.arrival_time,
            lora_request=parent.lora_request,
            cache_salt=parent.cache_salt,
            priority=parent.priority,
            session_id=parent.session_id,
            block_hashes=list(parent.block_hashes),
        )
        # vLLM then leaves its lookup out of the hit rates.
        self.request.num_preemptions = 1
        clip = getattr(scheduler, _CLIP)

        def clip_helper(request: Any, computed: int, new_tokens: int) -> int:
            if request is self.request:
                new_tokens = min(new_tokens, helper.stop_tokens(computed, engine) - computed)
                self._was_offered_tokens |= new_tokens > 0
            return clip(request, computed, new_tokens)

        setattr(scheduler, _CLIP, clip_helper)
        scheduler.add_request(self.request)
