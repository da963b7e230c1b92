"""vLLM's engine loop around its real scheduler, with two steps in flight."""

import copy
import functools
import os
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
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
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from strata_vllm.config import parse_settings
from strata_vllm.protocol import BASE_MODEL, RankWeights
from strata_vllm.worker.disk import ShardInfo
from strata_vllm.worker.worker import Worker, slot_bytes
from tests.simulation.late_device import LateDevice
from tests.simulation.model import BLOCK, SHAPES, Pages, Truth

MAX_TOKENS = 512
_WRONG_TOKEN = 5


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
    token_s: float = 0.001
    fault_tolerance: bool = False
    running_resets: bool = False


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


class _Watch:
    def __init__(self, engine, rank):
        self._engine, self._rank, self._seen, self.revision = engine, rank, 0, 0

    def changes(self, check_model):
        if not check_model or self._seen == self._engine.weights:
            return None
        self._seen, self.revision = self._engine.weights, self.revision + 1
        return RankWeights(self._rank, self.revision, {BASE_MODEL: bytes(self._seen)})


class Engine:
    """Strata knows vLLM's engine by `wake_up`, and vLLM's fault handler needs the rest of these."""

    wake_up = batch_queue = None
    engine_index = 0
    model_executor = SimpleNamespace(is_sleeping=False, collective_rpc=lambda *_, **__: [])
    output_queue = SimpleNamespace(put_nowait=lambda message: None)

    def __init__(self, setup, runtime, model, root):
        self.setup, self._runtime, self.weights = setup, runtime, 0
        extra = {key: getattr(setup, key) for key in ("placement", "layerwise", "coalesce")}
        self.scheduler = self._scheduler(model, extra)
        self.connector = self.scheduler.connector
        if setup.fault_tolerance:
            self.ft_sentinel = EngineCoreSentinel(self, self.scheduler.parallel_config)
        if setup.disk_bytes:
            extra["disk_path"] = [root / str(drive) for drive in range(setup.drives)]
            extra |= {"chunk_size": "1MiB", "staging_size": f"{4 * setup.drives}MiB", "io": "posix"}
        # Smaller than an operator may ask for, so that a few tiny extents fill it.
        settings = msgspec.structs.replace(parse_settings(extra), disk_size=setup.disk_bytes)
        # Ranks wait for each other in every layer, so one stream stands for all their compute.
        self._device = LateDevice(runtime)
        self._pages, self.workers = [], []
        shared = os.memfd_create("slots") if setup.identical_ranks and setup.slots else -1
        for rank in range(setup.ranks):
            shard, shards = (0, 1) if setup.identical_ranks else (rank, setup.ranks)
            pages = Pages(SHAPES[setup.shape], setup.gpu_blocks, shard)
            blocks = dict.fromkeys(pages.maps, BLOCK)
            shelf = ShardInfo("1" * 32, "model", shard, shards, shard == rank, blocks)
            if shared >= 0:
                os.ftruncate(shared, setup.slots * slot_bytes(pages.maps))
            watch = _Watch(self, rank)
            self._pages.append(pages)
            self.workers.append(
                Worker(settings, self._device, pages.maps, rank, shelf, watch, setup.slots, shared)
            )
        if shared >= 0:
            os.close(shared)
        hellos = {(0, rank): worker.handshake() for rank, worker in enumerate(self.workers)}
        self.connector.set_xfer_handshake_metadata_pp_aware(hellos)
        self.planner = self.connector._scheduler.planner
        self.connector._collector = None  # so that the planner's counts add up
        self._aggregator = KVOutputAggregator(setup.ranks)
        self._hasher = get_request_block_hasher(BLOCK, sha256)
        self._in_flight, self._failed_in_step, self._steps = deque(), -9, 0
        self.truths, self.answers, self.computed_tokens = {}, {}, 0
        self.aborted, self.taken_back = set(), 0

    def add(self, request_id, prompt, new_tokens, priority=0, **params):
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

    @property
    def busy(self):
        return bool(self._in_flight) or self.scheduler.has_requests()

    def step(self):
        if self.scheduler.has_requests():
            self._in_flight.append(self._execute(self._schedule()))
            if self.setup.overlap and len(self._in_flight) < 2:
                return
        if self._in_flight:
            self._finish(*self._in_flight.popleft())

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
        assert not len(self.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)
        assert not any(request.num_computed_tokens for request in self.scheduler.requests.values())

    def _send_abort_outputs(self, requests):
        self.aborted.update(requests)

    def run(self):
        began = self._runtime.now
        while self.busy:
            self.step()
            assert self._runtime.now - began < 600, "a request or a job never ends"

    def _scheduler(self, model, extra):
        setup, (base, structured_outputs) = self.setup, _base_config(model)
        config = _changed(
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
                base.parallel_config, enable_fault_tolerance=setup.fault_tolerance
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
        cache = KVCacheConfig(setup.gpu_blocks, [], SHAPES[setup.shape], 0)
        kind = AsyncScheduler if setup.overlap else Scheduler
        return kind(config, cache, structured_outputs, BLOCK, BLOCK)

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
                    truth=self.truths[request_id],
                    tables=[np.array(table) for table in tables],
                    start=request.num_computed_tokens - count,
                    stop=request.num_computed_tokens,
                    samples=not request.is_prefill_chunk,
                    spoilt=spoilt,
                )
            )
        for worker in self.workers:
            worker.begin(output.kv_connector_metadata)
        for layer in range(len(self._pages[0].layers)) if batch else ():
            for worker in self.workers:
                if worker.loading_layerwise:
                    worker.fence(layer)
            self._device.compute.enqueue(functools.partial(self._layer, layer, batch))
        # An engine that only waits is polled less and less often, to keep hangs cheap.
        oldest = min((t.started_at for w in self.workers for t in w._open.values()), default=None)
        idle_s = 0.004 + (self._runtime.now - (oldest or self._runtime.now)) / 2
        busy_s = 0.002 + output.total_num_scheduled_tokens * self.setup.token_s
        self._runtime.sleep(busy_s if batch else idle_s)
        results = []
        for worker in self.workers:
            worker.end_forward()
            worker.start_saves()
            received = worker.collect()
            results.append(
                KVConnectorOutput(
                    finished_recving=received.finished,
                    failed_recving=received.failed,
                    invalid_block_ids=received.invalid_blocks,
                    kv_connector_worker_meta=worker.report() or None,
                )
            )
        return output, batch, results, self._device.mark()

    def _layer(self, layer, batch):
        for work in batch:
            for pages in self._pages:
                pages.attend(layer, work)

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
