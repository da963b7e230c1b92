"""What Strata needs of vLLM that the connector interface does not hand over.

Everything here leans on vLLM's internals, and is why the tested version is checked at start.
"""

import functools
import inspect
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from strata_vllm.vllm_compat.support import check_arguments, uses_strata

_LOCAL_ENGINES = "STRATA_LOCAL_ENGINES"
_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
# Within the 10 s that Docker allows.
_SHUTDOWN_S = 5


def _callers() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_locals


def recompute_failed_loads(vllm_config: Any) -> None:
    """vLLM's default is to fail the request.

    MultiConnector hands its children a copy of the config, so the caller's is changed too.
    """
    configs = [vllm_config, *(names.get("vllm_config") for names in _callers())]
    for config in configs:
        if transfer := getattr(config, "kv_transfer_config", None):
            transfer.kv_load_failure_policy = "recompute"


def model_runner() -> Any:
    """The runner of the worker that is calling a hook. Only it knows the weights in use."""
    for names in _callers():
        if runner := getattr(names.get("self"), "model_runner", None):
            return runner
    raise RuntimeError("Strata was not started by a vLLM worker")


def _caller_with(attribute: str) -> Any:
    owners = (names.get("self") for names in _callers())
    return next((owner for owner in owners if hasattr(type(owner), attribute)), None)


class EngineState:
    """Follows the engine and the scheduler that are building the connector."""

    def __init__(self) -> None:
        self.engine, self.scheduler = _caller_with("wake_up"), _caller_with("pause_state")

    @property
    def has_loop(self) -> bool:
        """An engine in its client's own process has none, and gets no notice of a stop."""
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
        """The caches are being reset by a pause or a sleep, and not by an operator's call."""
        return any(frame.function == "_reset_caches" for frame in inspect.stack(0))

    def wake(self) -> None:
        """Has an idle engine's loop ask the connector for work. Any thread may call it."""
        from vllm.v1.engine import EngineCoreRequestType

        if self.engine.input_queue.empty():
            self.engine.input_queue.put((EngineCoreRequestType.WAKEUP, None))

    def step_while(self, busy: Callable[[], bool]) -> None:
        """For an idle engine with no loop, which would not step again before its next request."""
        if hasattr(self.engine, "step_fn") and not self.has_loop:
            while busy() and not self.scheduler.has_unfinished_requests():
                self.engine.step_fn()
                time.sleep(0.001)

    def has_computed_tokens(self, request_id: str) -> bool:
        """Also of a finished request whose blocks vLLM still holds for a connector."""
        return self.scheduler.requests[request_id].num_computed_tokens > 0

    def fail_load(self, request: Any) -> None:
        """Has vLLM discard a background load once it has ended, and compute the request."""
        waiting = type(request.status).WAITING_FOR_REMOTE_KVS
        if request.status != waiting:  # it has ended, and the request has found no room to run
            request.status = waiting
            self.scheduler.finished_recving_kv_req_ids.add(request.request_id)
        self.scheduler._handle_failed_recving({request.request_id})

    def requeue_failed_load(self) -> None:
        """vLLM keeps its request first among those that hold blocks, though it holds none.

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
        """Calls `then` once vLLM has taken back the steps that a fault left in flight."""

        def recover(_: None) -> None:
            # Under a connector vLLM frees a block after its last step, and would wait for these.
            self.scheduler.processed_step_seq = self.scheduler.sched_step_seq
            self.scheduler._drain_deferred_frees()
            then()

        if hasattr(self.engine, "ft_sentinel"):  # an engine in its client's process has none
            call_after(self.engine.ft_sentinel, "on_fault", recover)


def call_after(owner: Any, method: str, then: Callable[[Any], Any]) -> None:
    """Passes each result of the method through `then`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return then(original(*args, **kwargs))

    setattr(owner, method, wrapper)


def call_before(owner: Any, method: str, first: Callable[..., None]) -> None:
    """Calls `first` with the arguments of each call of the method."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, wrapper)


def prepare_servers() -> None:
    """Sees each server's config before its engines start, which no connector hook does."""
    from vllm.engine.arg_utils import EngineArgs

    call_before(EngineArgs, "create_engine_config", lambda args, *_, **__: check_arguments(args))
    call_after(EngineArgs, "create_engine_config", _prepare)


def _prepare(config: Any) -> Any:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    if uses_strata(transfer):
        from strata_vllm.vllm_compat.media import mark_hashed_ids

        mark_hashed_ids()
        # The engines of a dense model are each told that they are alone, yet share one budget.
        os.environ[_LOCAL_ENGINES] = str(parallel.data_parallel_size_local)
        os.environ[_COPIED_TO_RAY] = f"{os.environ.get(_COPIED_TO_RAY, '')},{_LOCAL_ENGINES}"
        # By default SIGTERM kills the engine at once, and the last answers' blocks with it.
        if "disk" in str(transfer.kv_connector_extra_config).lower():
            config.shutdown_timeout = config.shutdown_timeout or _SHUTDOWN_S
    return config


def most_engines(parallel: Any) -> int:
    """vLLM keeps this count for every server, even in an engine that is told that it is alone."""
    return parallel.elastic_ep_max_dp_size


def most_local_ranks(parallel: Any) -> int:
    """Those that can come to share this machine's memory, over all the server's engines."""
    from vllm import envs

    engines = int(os.environ.get(_LOCAL_ENGINES, parallel.data_parallel_size_local))
    if parallel.data_parallel_backend == "ray" and (
        parallel.enable_elastic_ep or envs.VLLM_RAY_DP_PACK_STRATEGY == "fill"
    ):
        engines = most_engines(parallel)
    ranks = max(engines, 1) * parallel.local_world_size
    if parallel.use_ray:  # vLLM counts all of an engine's ranks as local, wherever Ray puts them
        return min(ranks, int(_ray_node_gpus() / envs.VLLM_RAY_PER_WORKER_GPUS))
    return ranks


def _ray_node_gpus() -> float:
    import ray

    own = ray.get_runtime_context().get_node_id()
    return next(node["Resources"]["GPU"] for node in ray.nodes() if node["NodeID"] == own)
