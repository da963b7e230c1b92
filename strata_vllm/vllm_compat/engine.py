"""vLLM's EngineCore, Scheduler and model runner, which the connector interface does not pass in."""

import time
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.request import RequestStatus

from strata_vllm.vllm_compat import backports
from strata_vllm.vllm_compat.patching import call_after, call_before, callers, find_caller


def recompute_failed_loads(vllm_config: Any) -> None:
    """Has vLLM recompute a request whose load fails. By default it would fail the request.

    MultiConnector gives its children a copy of the config, so the scheduler's is changed too.
    """
    scheduler = find_caller("pause_state")
    for config in (vllm_config, scheduler.vllm_config) if scheduler else (vllm_config,):
        config.kv_transfer_config.kv_load_failure_policy = "recompute"


def model_runner() -> Any:
    """Finds the model runner of the worker that is calling a hook, and backports fixes to it."""
    for caller in callers():
        if runner := getattr(caller, "model_runner", None):
            backports.patch_model_runner(runner)
            return runner
    raise RuntimeError("Strata was not started by a vLLM worker")


class EngineState:
    """The EngineCore and the Scheduler that are building the connector. Either may be None."""

    def __init__(self) -> None:
        self.engine, self.scheduler = find_caller("wake_up"), find_caller("pause_state")
        if self.engine:
            backports.patch_engine(self.engine)
        if self.scheduler:
            backports.patch_scheduler(self.scheduler)

    @property
    def has_loop(self) -> bool:
        """False for an engine in its client's process, which steps only when the client does."""
        return hasattr(self.engine, "run_busy_loop")

    @property
    def stopping(self) -> bool:
        return self.has_loop and not self.engine.is_running()

    @property
    def paused(self) -> bool:
        """New requests are queued and not scheduled. A sleeping engine is paused too."""
        return self.scheduler is not None and self.scheduler.pause_state.name != "UNPAUSED"

    @property
    def asleep(self) -> bool:
        """The weights or the KV cache are unmapped."""
        return self.engine is not None and self.engine.model_executor.is_sleeping

    @property
    def clearing_for_pause(self) -> bool:
        """Whether the cache reset in progress comes from a pause or a sleep, not an operator."""
        return any(callers("_reset_caches"))

    def wake(self) -> None:
        """Makes an idle engine's loop ask the connector for work. Any thread may call this."""
        if self.engine.input_queue.empty():
            self.engine.input_queue.put((EngineCoreRequestType.WAKEUP, None))

    def step_while(self, busy: Callable[[], bool]) -> None:
        """Steps an idle engine that has no loop. It would not step before its next request."""
        if hasattr(self.engine, "step_fn") and not self.has_loop:
            while busy() and not self.scheduler.has_unfinished_requests():
                self.engine.step_fn()
                time.sleep(0.001)

    def has_computed_tokens(self, request_id: str) -> bool:
        """Also works for a finished request whose blocks vLLM still holds for a connector."""
        return self.scheduler.requests[request_id].num_computed_tokens > 0

    def fail_load(self, request: Any) -> None:
        """Has vLLM discard an async load once it has ended, and recompute the request."""
        if request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            # The load has ended, but the request has not run yet. Put it back into that state.
            request.status = RequestStatus.WAITING_FOR_REMOTE_KVS
            self.scheduler.finished_recving_kv_req_ids.add(request.request_id)
        self.scheduler._handle_failed_recving({request.request_id})

    def requeue_failed_load(self) -> None:
        """Moves a request whose load has failed back to the ordinary waiting queue.

        vLLM frees its blocks but leaves it at the head of the queue of requests that hold blocks.
        If it needs the blocks of those behind it, none of them would ever run.
        """
        scheduler, holders = self.scheduler, self.scheduler.kv_holding_waiting
        if len(holders) > 1 and not scheduler._holds_kv_blocks(holders.peek_request()):
            scheduler.waiting.prepend_request(holders.pop_request())

    def before_running_reset(self, then: Callable[[], None]) -> None:
        """Calls `then` before a reset of the prefix cache that preempts all running requests."""

        def check(reset_running_requests: bool = False, reset_connector: bool = False) -> None:
            if reset_running_requests:
                then()

        call_before(self.scheduler, "reset_prefix_cache", check)

    def before_arrival(self, then: Callable[[Any], None]) -> None:
        """Calls `then` with each new request, on the input thread and before any connector."""

        def prepare(request_and_wave: tuple[Any, int]) -> tuple[Any, int]:
            then(request_and_wave[0])
            return request_and_wave

        if hasattr(self.engine, "preprocess_add_request"):
            call_after(self.engine, "preprocess_add_request", prepare)

    def after_fault(self, then: Callable[[], None]) -> None:
        """Calls `then` once vLLM's fault tolerance has rolled back the steps in flight."""

        def recover(_: None) -> None:
            # With a connector, vLLM frees a block only after its last step. These never end.
            self.scheduler.processed_step_seq = self.scheduler.sched_step_seq
            self.scheduler._drain_deferred_frees()
            then()

        if hasattr(self.engine, "ft_sentinel"):  # an engine in its client's process has none
            call_after(self.engine.ft_sentinel, "on_fault", recover)
