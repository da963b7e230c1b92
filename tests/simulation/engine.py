"""vLLM's engine loop around its real scheduler, with two steps in flight."""

import copy
import functools
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from strata_vllm.device.pages import round_up
from strata_vllm.metrics import METRICS
from strata_vllm.storage.dram import anonymous_file
from tests.simulation import internals
from tests.simulation.late_device import LateDevice
from tests.simulation.model import BLOCK, SHAPES, Truth
from tests.simulation.model_runner import ModelRunner
from tests.simulation.runtime import enter_process

MAX_TOKENS = 512
_WRONG_TOKEN = 5
_COUNTERS = {name for name, metric in METRICS.items() if metric.kind.__name__ == "Counter"}


@dataclass
class Setup:
    shape: str = "full"
    ranks: int = 1
    identical_ranks: bool = False
    gpu_blocks: int = 64
    slots: int = 64
    disk_bytes: int = 0
    drives: int = 1
    max_requests: int = 8
    step_tokens: int = 512
    chunk_tokens: int = 0
    prefix_caching: bool = True
    overlap: bool = True
    policy: str = "fcfs"
    placement: str = "tiered"
    layerwise: str = "auto"
    coalesce: bool = True
    split_loads: bool = True
    # Helpers compute random chunks, whatever the cost model says.
    splits_at_random: bool = False
    token_s: float = 0.001
    fault_tolerance: bool = False
    running_resets: bool = False
    # Engines on the one folder.
    replicas: int = 1
    # Whether random schedules damage and erase files, beside the faults that pass.
    destroys_files: bool = True

    @property
    def shards(self):
        return 1 if self.identical_ranks else self.ranks

    @functools.cached_property
    def slot_bytes(self):
        groups = (group.kv_cache_specs.values() for group in SHAPES[self.shape])
        return round_up(max(sum(spec.page_size_bytes for spec in specs) for specs in groups))


@functools.cache
def _base_config(model):
    init_none_hash(sha256)
    args = EngineArgs(
        model=str(model), skip_tokenizer_init=True, max_model_len=MAX_TOKENS, block_size=BLOCK
    )
    config = args.create_engine_config()
    return config, StructuredOutputManager(config)


def _changed(original, **values):
    changed = copy.copy(original)
    vars(changed).update(values)
    return changed


def _config(setup, model, root):
    base, _ = _base_config(model)
    extra = {
        key: getattr(setup, key) for key in ("placement", "layerwise", "coalesce", "split_loads")
    }
    extra["dram_size"] = setup.slots * setup.slot_bytes * setup.shards
    extra["disk_size"] = setup.disk_bytes
    if setup.disk_bytes:
        extra["disk_path"] = [root / str(drive) for drive in range(setup.drives)]
        extra |= {"chunk_size": "1MiB", "staging_size": f"{4 * setup.drives}MiB", "io": "posix"}
    return _changed(
        base,
        kv_transfer_config=KVTransferConfig(
            kv_connector="StrataConnector", kv_role="kv_both", kv_connector_extra_config=extra
        ),
        cache_config=_changed(
            base.cache_config,
            num_gpu_blocks=setup.gpu_blocks,
            enable_prefix_caching=setup.prefix_caching,
        ),
        parallel_config=_changed(
            base.parallel_config,
            tensor_parallel_size=setup.ranks,
            world_size=setup.ranks,
            enable_fault_tolerance=setup.fault_tolerance,
        ),
        scheduler_config=_changed(
            base.scheduler_config,
            max_num_seqs=setup.max_requests,
            max_num_batched_tokens=setup.step_tokens,
            max_num_scheduled_tokens=setup.step_tokens,
            long_prefill_token_threshold=setup.chunk_tokens,
            async_scheduling=setup.overlap,
            policy=setup.policy,
        ),
    )


class Engine:
    """Strata knows vLLM's engine by `wake_up`, and vLLM's fault handler needs the rest of these."""

    wake_up = batch_queue = None
    engine_index = 0
    model_executor = SimpleNamespace(is_sleeping=False, collective_rpc=lambda *_, **__: [])
    output_queue = SimpleNamespace(put_nowait=lambda message: None)

    def __init__(self, setup, runtime, model, root, after_step):
        enter_process(self)
        self.setup, self._runtime, self._after_step = setup, runtime, after_step
        self.weights, self.metrics = 0, Counter()
        config = _config(setup, model, root)
        cache = KVCacheConfig(setup.gpu_blocks, [], SHAPES[setup.shape], 0)
        cache.kv_tp_replicas = setup.ranks // setup.shards
        kind = AsyncScheduler if setup.overlap else Scheduler
        self.scheduler = kind(config, cache, _base_config(model)[1], BLOCK, BLOCK)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.connector = self.scheduler.connector
        # Metrics are taken only when a test reads them.
        self._take_stats = self.connector.get_kv_connector_stats
        self.connector.get_kv_connector_stats = lambda: None
        if setup.fault_tolerance:
            self.ft_sentinel = EngineCoreSentinel(self, self.scheduler.parallel_config)
        # Ranks wait for each other in every layer, so one stream stands for all their compute.
        self._device = LateDevice(runtime)
        with open(anonymous_file("slots"), "r+b", 0) as shared:
            self.runners = [
                ModelRunner(self, config, cache, self._device, rank, shared.fileno())
                for rank in range(setup.ranks)
            ]
        self.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): r.connector.get_handshake_metadata() for rank, r in enumerate(self.runners)}
        )
        self._aggregator = KVOutputAggregator(setup.ranks)
        self._hasher = get_request_block_hasher(BLOCK, sha256)
        self._in_flight, self._failed_in_step, self._steps = deque(), -9, 0
        self._active_at = runtime.now
        self.truths, self.answers, self.computed_tokens = {}, {}, 0
        self.aborted, self.taken_back = set(), 0
        # GPU blocks that a test holds.
        self.taken_blocks = []
        # Set to a list, to collect the workers' reports.
        self.reports = None

    def ask(self, prompt, new_tokens=1, priority=0, **params):
        request_id = str(len(self.truths))
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **params)
        request = Request(
            request_id,
            prompt,
            sampling,
            None,
            arrival_time=self._runtime.now,
            priority=priority,
            block_hasher=self._hasher,
        )
        self.truths[request_id] = Truth(prompt, new_tokens, self.weights)
        self.answers[request_id] = []
        self.scheduler.add_request(request)
        return request

    def answered(self, request):
        return self.answers[request.request_id] == self.truths[request.request_id].answer

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        self.aborted.add(request)

    def serve(self, prompt, new_tokens=1):
        """Serves one request on an empty GPU cache, and returns the tokens loaded by tier."""
        assert self.scheduler.reset_prefix_cache()
        before = {tier: self.count("hit_tokens", tier) for tier in ("dram", "disk")}
        request = self.ask(prompt, new_tokens)
        self.run()
        assert self.answered(request)
        self.check_idle()
        hits = {tier: self.count("hit_tokens", tier) - was for tier, was in before.items()}
        return {} if request.has_failed_kv_load else {t: n for t, n in hits.items() if n}

    def wait_for(self, request):
        """Steps until it is answered, and returns the seconds since it arrived."""
        self.step_until(request.is_finished)
        assert self.answered(request)
        return self._runtime.now - request.arrival_time

    def count(self, name, label=""):
        """A metric, as `/metrics` would show it."""
        stats = self._take_stats()
        for metric, values in stats.data.items() if stats else ():
            for key, value in values.items():
                assert key in METRICS[metric].values, f"{metric} has no label {key}"
                self.metrics[metric, key] = (
                    value + (metric in _COUNTERS) * self.metrics[metric, key]
                )
        return self.metrics[name, label]

    def check_idle(self):
        assert self.pool.get_num_free_blocks() == self.setup.gpu_blocks - 1, "GPU blocks leak"
        assert not self.count("errors", "device"), "a thread raised"
        internals.check_idle(self)

    def begin_shutdown(self):
        """As SIGTERM does: vLLM asks the connector for work, and steps while there is any."""
        self.run_busy_loop, self.is_running = None, lambda: False
        self.connector.has_pending_push_work()

    @property
    def busy(self):
        return bool(self._in_flight) or self.scheduler.has_requests()

    def step(self):
        enter_process(self)
        has_work = self.scheduler.has_requests()
        if has_work:
            self._in_flight.append(self._execute(self._schedule()))
        if len(self._in_flight) > (has_work and self.setup.overlap):
            self._finish(*self._in_flight.popleft())
        internals.check_conservation(self)
        self._after_step()

    def step_until(self, condition):
        began = self._runtime.now
        while not condition():
            assert self.busy, "the engine has nothing more to do"
            self.step()
            assert self._runtime.now - began < 600, "a request or a job never ends"

    def run(self):
        self.step_until(lambda: not self.busy)

    def fail_step(self):
        """A peer dies, so the next step computes garbage. vLLM's own handler recovers."""
        self._in_flight.append(self._execute(self._schedule(), spoilt=True))
        self.ft_sentinel.on_fault(RuntimeError("a peer has died"))
        self.batch_queue = deque()
        while self._in_flight:
            _, _, results, computed = self._in_flight.popleft()
            computed.complete()
            future = Future()
            future.set_result(self._merge([], [], results))
            self.batch_queue.appendleft((future, None, None))
        self.ft_sentinel._drain_batch_queue()

    def reset_running_requests(self):
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)
        assert not len(self.pool.cached_block_hash_to_block)
        assert not any(request.num_computed_tokens for request in self.scheduler.requests.values())

    def _send_abort_outputs(self, requests):
        self.aborted.update(requests)

    def _schedule(self):
        """Counts the requests that get blocks for a step and are then left out of it."""
        manager, allocated = self.scheduler.kv_cache_manager, set()

        def allocate(request, *args, **kwargs):
            blocks = type(manager).allocate_slots(manager, request, *args, **kwargs)
            if blocks is not None:
                allocated.add(request.request_id)
            return blocks

        manager.allocate_slots = allocate
        output = self.scheduler.schedule()
        self.taken_back += len(
            allocated & output.preempted_req_ids - {*output.num_scheduled_tokens}
        )
        return output

    def _execute(self, output, spoilt=False):
        batch = []
        self.computed_tokens += output.total_num_scheduled_tokens
        for request_id, count in output.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            batch.append(
                SimpleNamespace(
                    id=request_id,
                    truth=self.truths[internals.client_request_id(self, request_id)],
                    tables=[np.array(table) for table in tables],
                    start=request.num_computed_tokens - count,
                    stop=request.num_computed_tokens,
                    samples=not request.is_prefill_chunk,
                    spoilt=spoilt,
                )
            )
        # A full CUDA graph has no attention metadata, and calls no layer hooks.
        decodes = output.total_num_scheduled_tokens == len(batch)
        is_graph = decodes and self._runtime.rng.random() < 0.5
        context = SimpleNamespace(attn_metadata=None if is_graph else {})
        for runner in self.runners:
            runner.pre_forward(output, context)
        for number, layer in enumerate(self.runners[0].pages.layers) if batch else ():
            for runner in () if is_graph else self.runners:
                runner.connector.wait_for_layer_load(layer.name)
            self._device.compute.enqueue(functools.partial(self._layer, number, batch))
        if batch or output.kv_connector_metadata.jobs:
            self._active_at = self._runtime.now
        # An engine that only waits is polled less and less often, to keep hangs cheap.
        idle_s = min(0.004 + (self._runtime.now - self._active_at) / 2, 1)
        busy_s = 0.002 + output.total_num_scheduled_tokens * self.setup.token_s
        self._runtime.sleep(busy_s if batch else idle_s)
        results = [runner.post_forward(output, context) for runner in self.runners]
        if self.reports is not None:
            self.reports += [result.kv_connector_worker_meta for result in results]
        return output, batch, results, self._device.mark()

    def _layer(self, layer, batch):
        for work in batch:
            for runner in self.runners:
                runner.pages.attend(layer, work)

    def _finish(self, output, batch, results, computed):
        computed.complete()
        self._steps += 1
        if any(result.invalid_block_ids for result in results):
            self._failed_in_step = self._steps
        # A failed layer-wise load's step, and the one queued behind it, are thrown away.
        thrown_away = self._steps - self._failed_in_step <= 1
        assert thrown_away or not any(work.spoilt for work in batch), "wrong KV reached attention"
        tokens = [
            [_WRONG_TOKEN if work.spoilt else work.truth.tokens[work.stop]] if work.samples else []
            for work in batch
        ]
        merged = self._merge([work.id for work in batch], tokens, results)
        for client in self.scheduler.update_from_output(output, merged).values():
            for reply in client.outputs:
                answer = self.answers[reply.request_id]
                answer += reply.new_token_ids
                assert answer == self.truths[reply.request_id].answer[: len(answer)], "wrong answer"

    def _merge(self, ids, tokens, results):
        outputs = [
            ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens, kv_connector_output=result)
            for result in results
        ]
        return self._aggregator.aggregate(outputs) if len(outputs) > 1 else outputs[0]
