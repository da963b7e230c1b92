"""What `vllm_compat/` assumes of vLLM beyond the connector interface, on the installed vLLM.

The scheduler, its block pool and its encoder cache are real. An engine or a model runner would need
a model, so their methods are called on stubs, or checked by their signatures and by what they call.
`test_boundaries.py` fails if a private name, a patched method or a write is missing from this file.
"""

import inspect
import uuid
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from PIL import Image
from vllm import _custom_ops, envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.offloader import prefetch
from vllm.multimodal import hasher, inputs
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel, fault_tolerant_wrapper
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from strata_vllm.vllm_compat import backports
from strata_vllm.vllm_compat.block_pool import VllmPool
from strata_vllm.vllm_compat.engine import EngineState, model_runner, recompute_failed_loads
from strata_vllm.vllm_compat.patching import call_after, call_before, callers, find_caller
from tests.vllm_compat.caches import attention, group

BLOCK, BLOCKS = 16, 32
ONLY_WITH_BACKPORTS = pytest.mark.skipif(not backports.NEEDED, reason="this vLLM needs no backport")


def source(*functions):
    return "".join(inspect.getsource(inspect.unwrap(function)) for function in functions)


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


class Connector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Offers `offer` to every request. It finds the scheduler as Strata's connector does."""

    offer = 0, False

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        # A copy, as MultiConnector would give it.
        recompute_failed_loads(SimpleNamespace(kv_transfer_config=SimpleNamespace()))

    def bind_kv_cache_manager(self, kv_cache_manager):
        self.state = EngineState()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return self.offer

    def may_load_async(self, request):
        return True

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def ignore(self, *args, **kwargs):
        pass

    build_connector_meta = update_state_after_alloc = start_load_kv = ignore
    wait_for_layer_load = save_kv_layer = wait_for_save = ignore


@pytest.fixture
def config(llama):
    args = EngineArgs(str(llama), skip_tokenizer_init=True, max_model_len=256, block_size=BLOCK)
    config = args.create_engine_config()
    config.kv_transfer_config = KVTransferConfig(kv_connector="Connector", kv_role="kv_both")
    config.cache_config.num_gpu_blocks = BLOCKS
    return config


@pytest.fixture
def build(config, monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "get_connector_class", lambda _: Connector)
    init_none_hash(sha256)
    cache = KVCacheConfig(BLOCKS, [], [group([attention()])], 0)
    return lambda: AsyncScheduler(config, cache, StructuredOutputManager(config), BLOCK, BLOCK)


@pytest.fixture
def scheduler(build):
    return build()


def new_request(name="a", tokens=4 * BLOCK + 1, **options):
    block_hasher = get_request_block_hasher(BLOCK, sha256)
    sampling = SamplingParams(max_tokens=8, ignore_eos=True)
    return Request(name, [ord(name)] * tokens, sampling, None, block_hasher=block_hasher, **options)


def add(scheduler, name="a"):
    scheduler.add_request(request := new_request(name))
    return request


def finish(scheduler, output, **connector_output):
    """Ends the step, and returns the tokens that reach clients."""
    ids = list(output.num_scheduled_tokens)
    result = ModelRunnerOutput(
        req_ids=ids,
        sampled_token_ids=[[1] for _ in ids],
        kv_connector_output=KVConnectorOutput(**connector_output),
    )
    clients = scheduler.update_from_output(output, result).values()
    return [token for client in clients for out in client.outputs for token in out.new_token_ids]


def block_ids(scheduler, request):
    return scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]


def cached_blocks(scheduler):
    return {b.block_id for b in scheduler.kv_cache_manager.block_pool.blocks if b.block_hash}


# The scheduler


def test_a_request_s_chunk_can_be_clipped_and_its_lookup_left_out_of_the_hit_rate(scheduler):
    name = "_reserve_prefill_lookahead" if backports.NEEDED else "_clip_prefill_chunk_end"
    request, most = add(scheduler), iter((0, BLOCK, 0, 2 * BLOCK))
    request.num_preemptions = 1
    setattr(scheduler, name, lambda request, computed, new: min(new, next(most)))
    steps = []
    call_before(scheduler, "schedule", lambda: steps.append(request.num_computed_tokens))

    for _ in range(4):
        scheduler.schedule()

    assert [*steps, request.num_computed_tokens] == [0, 0, BLOCK, BLOCK, 3 * BLOCK]
    assert len(cached_blocks(scheduler)) == 3
    assert scheduler.aux_output_connector is scheduler.ec_connector is None
    assert "request.num_preemptions > 0" in source(
        scheduler.kv_cache_manager.record_prefix_cache_stats
    )


def test_running_requests_get_tokens_in_order_and_an_abort_returns_its_requests(scheduler):
    first, second = add(scheduler), add(scheduler, "b")
    finish(scheduler, scheduler.schedule())
    scheduler.running.reverse()
    assert list(scheduler.schedule().num_scheduled_tokens) == ["b", "a"]
    call_after(scheduler, "finish_requests", lambda aborted: aborted[1:])
    assert scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED) == [second]
    assert first.is_finished()


def test_a_loading_request_runs_on_the_blocks_that_its_table_has_when_its_load_ends(scheduler):
    computed = add(scheduler)
    scheduler.schedule()
    loading = new_request("b")
    scheduler.add_request(loading)
    scheduler.connector.offer = 4 * BLOCK, True
    output = scheduler.schedule()
    head = block_ids(scheduler, computed)[:2]

    VllmPool(scheduler.kv_cache_manager, {}).replace("b", 0, 0, head)
    finish(scheduler, output, finished_recving={"b"})

    (sent,) = scheduler.schedule().scheduled_new_reqs
    assert (sent.block_ids[0][:2], sent.num_computed_tokens) == (head, 4 * BLOCK)
    assert set(sent.block_ids[0][:4]) <= cached_blocks(scheduler)


def test_the_connector_finds_its_scheduler_and_sets_the_failure_policy_in_time(scheduler):
    state = scheduler.connector.state
    assert (state.scheduler, state.engine, state.paused) == (scheduler, None, False)
    assert scheduler.vllm_config.kv_transfer_config.kv_load_failure_policy == "recompute"
    assert scheduler.recompute_kv_load_failures

    scheduler.set_pause_state(type(scheduler.pause_state).PAUSED_NEW)
    assert state.paused
    assert not hasattr(EngineCoreProc, "pause_state") and not hasattr(scheduler, "wake_up")


@pytest.mark.parametrize("limit", [0, 8])
def test_a_limit_on_loads_lets_them_start_while_the_batch_is_full(config, build, limit):
    config.scheduler_config.max_num_seqs = 1
    config.scheduler_config.max_num_inflight_kv_loads = limit
    scheduler = build()
    add(scheduler)
    scheduler.schedule()
    scheduler.connector.offer, second = (2 * BLOCK, True), add(scheduler, "b")
    scheduler.schedule()

    assert (second.status == RequestStatus.WAITING_FOR_REMOTE_KVS) == bool(limit)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_failed_async_load_is_recomputed_and_not_tried_again(scheduler, has_ended):
    scheduler.connector.offer, request = (2 * BLOCK, True), add(scheduler)
    output = scheduler.schedule()
    assert not request.has_failed_kv_load and scheduler._holds_kv_blocks(request)
    if has_ended:
        request.status = RequestStatus.WAITING
        scheduler.connector.state.fail_load(request)
    else:
        assert scheduler._handle_failed_recving({"a"}) == set()
        assert scheduler.failed_recving_kv_req_ids == {"a"}
        finish(scheduler, output, finished_recving={"a"})

    assert scheduler.schedule().num_scheduled_tokens == {"a": request.num_tokens}
    assert request.has_failed_kv_load and request.skip_reading_external_kv


def test_a_failed_sync_load_yields_no_token_and_leaves_no_bad_block(scheduler):
    scheduler.connector.offer, request = (3 * BLOCK, False), add(scheduler)
    failed, in_flight = scheduler.schedule(), scheduler.schedule()
    blocks = block_ids(scheduler, request)

    assert finish(scheduler, failed, invalid_block_ids={blocks[1]}) == []
    assert request.status == RequestStatus.PREEMPTED
    assert cached_blocks(scheduler) == {blocks[0]}
    assert finish(scheduler, in_flight) == []
    assert scheduler.schedule().num_scheduled_tokens == {"a": request.num_tokens - BLOCK}


def test_a_request_that_holds_no_blocks_can_go_back_to_the_waiting_queue(scheduler):
    scheduler.connector.offer = 2 * BLOCK, True
    first, _ = add(scheduler), add(scheduler, "b")
    scheduler.schedule()
    first.status, first.num_computed_tokens = RequestStatus.WAITING, 0
    scheduler.connector.state.requeue_failed_load()

    assert (list(scheduler.waiting), len(scheduler.kv_holding_waiting)) == ([first], 1)


def test_blocks_are_freed_only_once_their_last_step_counts_as_processed(scheduler):
    pool, request = scheduler.kv_cache_manager.block_pool, add(scheduler)
    free = pool.get_num_free_blocks()
    scheduler.schedule()
    scheduler.running.remove(request)
    scheduler._preempt_request(request, 0, drop_stale_output=True)
    scheduler._drain_deferred_frees()
    assert pool.get_num_free_blocks() < free

    scheduler.processed_step_seq = scheduler.sched_step_seq
    scheduler._drain_deferred_frees()
    assert pool.get_num_free_blocks() == free


def test_the_pool_lists_the_blocks_that_this_step_hashed(scheduler):
    pool, request = scheduler.kv_cache_manager.block_pool, add(scheduler)
    scheduler.schedule()
    assert pool._unmaterialized_block_ids == set(block_ids(scheduler, request)[:4])
    scheduler.schedule()
    assert not pool._unmaterialized_block_ids


def test_the_scheduler_calls_the_methods_that_strata_wraps(scheduler):
    manager, calls = scheduler.kv_cache_manager, []
    for method in ("reset_prefix_cache", "take_events", "new_step_starts"):
        call_before(manager, method, lambda method=method: calls.append(method))
    assert parameters(scheduler.reset_prefix_cache) == ["reset_running_requests", "reset_connector"]
    call_after(manager, "reset_prefix_cache", lambda succeeded: not succeeded)

    finish(scheduler, scheduler.schedule())
    assert not scheduler.reset_prefix_cache()
    assert calls == ["new_step_starts", "take_events", "reset_prefix_cache"]


@pytest.mark.parametrize("change", ["nothing", "salt", "limit"])
def test_a_waiting_request_can_be_kept_from_the_prefix_cache(scheduler, change):
    add(scheduler)
    scheduler.schedule()
    request = new_request()
    if change == "salt":
        request.cache_salt = "other"
        request.block_hashes.clear()
        request.update_block_hashes()
    elif change == "limit":
        request.prefix_cache_hit_limit = 0
        assert request.skip_reading_external_kv

    hit = scheduler.kv_cache_manager.get_computed_blocks(request)[1]
    assert hit == (4 * BLOCK if change == "nothing" else 0)


def test_the_scheduler_ends_a_chunk_at_a_shared_prefix_boundary():
    assert new_request().shared_prefix_boundary == 0
    assert "request.shared_prefix_boundary" in source(AsyncScheduler._mamba_block_aligned_split)


def test_mamba_names_the_state_block_that_decoding_last_completed():
    manager = MagicMock(block_size=BLOCK, scheduler_block_size=BLOCK, _mid_block_states={})
    manager.req_to_blocks = {"a": [SimpleNamespace(is_null=False)] * 4}

    assert MambaManager._decode_resume_block_idx(manager, "a", 3 * BLOCK + 1, BLOCK + 1) == 2
    assert MambaManager._decode_resume_block_idx(manager, "a", BLOCK + 2, BLOCK + 1) is None
    assert "self.keep_decode_resume_state" in source(MambaManager.__init__)


def test_multi_connector_is_told_of_every_child_s_tokens():
    expected = ["request", "blocks", "num_external_tokens"]
    assert parameters(MultiConnector.update_state_after_alloc) == expected
    assert isinstance(MultiConnector.sub_connectors, property)


# Media


def test_an_unused_encoder_output_can_be_evicted(scheduler):
    cache = scheduler.encoder_cache_manager
    assert isinstance(cache, EncoderCacheManager)
    cache.num_free_slots = cache.num_freeable_slots = cache.cache_size = 10
    item = inputs.MultiModalFeatureSpec(None, "image", "x", inputs.PlaceholderRange(0, 4))
    request = new_request(mm_features=[item])
    cache.allocate(request, 0)
    assert cache.cached["x"] and "x" not in cache.freeable
    cache.free(request)

    cache._evict("x", report=True)
    assert (cache.cached, cache.num_free_slots, cache.num_freeable_slots) == ({}, 10, 10)
    assert scheduler.schedule().free_encoder_mm_hashes == ["x"]


def test_an_item_s_identifier_goes_into_the_block_hashes():
    init_none_hash(sha256)
    item = inputs.MultiModalFeatureSpec(None, "image", "x", inputs.PlaceholderRange(0, 4))
    before = new_request(mm_features=[item]).block_hashes
    item.identifier = "y"

    assert new_request(mm_features=[item]).block_hashes != before


def test_the_frontend_hashes_an_exif_id_in_place_of_the_picture():
    """`test_media_names.py` calls the patched `get_mm_hashes`."""
    image = Image.new("RGB", (4, 4))
    assert hasher._get_image_id_bytes(image) is None
    image.getexif()[Image.ExifTags.Base.ImageID] = name = uuid.uuid4()

    assert hasher._get_image_id_bytes(image) == name.bytes
    assert "self.mm_uuid_items" in source(ProcessorInputs.get_mm_hashes)


# The engine


def test_the_engine_builds_the_scheduler_and_only_its_own_process_has_a_loop():
    assert "self.scheduler: SchedulerInterface = Scheduler(" in source(EngineCore.__init__)
    assert "self.step_fn = " in source(EngineCore.__init__)
    assert callable(EngineCore.wake_up) and not hasattr(EngineCore, "run_busy_loop")
    assert callable(EngineCoreProc.run_busy_loop) and callable(EngineCoreProc.is_running)


def test_a_wakeup_request_does_nothing_but_end_the_engine_s_wait():
    engine = MagicMock()
    EngineCoreProc._handle_client_request(engine, EngineCoreRequestType.WAKEUP, None)

    assert engine.mock_calls == []
    assert "self.input_queue.get(" in source(EngineCoreProc._process_input_queue)


def test_a_pause_resets_the_caches_by_a_method_of_its_own():
    engine = MagicMock()
    engine.reset_prefix_cache.side_effect = lambda **_: list(callers("_reset_caches")) == [engine]
    EngineCore._reset_caches(engine)  # raises if the reset returns False

    assert "self._reset_caches(" in source(EngineCore._finish_pause)
    assert "_reset_caches" not in source(EngineCore.reset_prefix_cache)


def test_the_input_thread_builds_each_request_by_a_method_of_the_engine():
    assert (
        inspect.signature(EngineCore.preprocess_add_request).return_annotation
        == (tuple[Request, int])
    )
    assert "self.preprocess_add_request(" in source(EngineCoreProc)


def test_the_engine_s_calls_that_can_replace_weights():
    assert parameters(EngineCore.collective_rpc)[0] == "method"
    assert parameters(EngineCore.add_lora) == ["lora_request"]
    assert parameters(EngineCore.remove_lora) == ["lora_id"]
    assert callable(Worker.has_incomplete_weight_update)


def test_a_checkpoint_reaches_the_connector_or_is_refused():
    backports.patch_engine(engine := SimpleNamespace(checkpoint_prepare=lambda mode: None))

    assert bool(engine.checkpoint_prepare("wait")) == backports.NEEDED
    assert hasattr(base.KVConnectorBase_V1, "checkpoint_prepare") != backports.NEEDED
    assert "Why the engine cannot prepare" in EngineCoreProc.checkpoint_prepare.__doc__


def test_fault_tolerance_rolls_back_in_on_fault():
    assert "self.ft_sentinel.on_fault(" in source(fault_tolerant_wrapper)
    assert "scheduler._preempt_request(" in source(EngineCoreSentinel.on_fault)


def test_the_connector_s_class_is_asked_before_vllm_s_offloading_replaces_it(llama, monkeypatch):
    seen = []

    def kv_cache_access(transfer):
        config = find_caller("_resolve_extensible_kv_cache")
        seen.append((type(config), type(find_caller("create_engine_config"))))
        config.shutdown_timeout = 7
        return base.KVConnectorBase_V1.kv_cache_access(transfer)

    monkeypatch.setattr(KVConnectorFactory, "get_connector_class", lambda _: Connector)
    monkeypatch.setattr(Connector, "kv_cache_access", kv_cache_access)
    transfer = KVTransferConfig(kv_connector="Connector", kv_role="kv_both")
    args = EngineArgs(str(llama), kv_transfer_config=transfer)

    assert args.create_engine_config().shutdown_timeout == 7
    assert seen == [(VllmConfig, EngineArgs)]
    steps = source(VllmConfig.__post_init__)
    assert steps.index("_resolve_extensible_kv_cache(") < steps.index("_post_init_kv_transfer_")


def test_vllm_s_variables_are_read_through_the_os_module_of_envs(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(envs, "os", SimpleNamespace(environ={}, getenv=lambda _, default: default))

    assert not envs.environment_variables["VLLM_BATCH_INVARIANT"]()


# The worker


def test_the_worker_that_readies_the_connector_has_the_model_runner():
    class Caller:
        model_runner = SimpleNamespace(lora_config=None, speculator=None)

        def call(self):
            return model_runner()

    assert Caller().call() is Caller.model_runner
    assert any("on_kv_cache_ready()" in source(cls) for cls in Worker.__mro__[:-1])
    assert "self.model_runner = " in source(Worker).replace(": GPUModelRunner", "")


def test_new_weights_pass_through_the_methods_that_strata_wraps():
    assert parameters(GPUModelRunner.on_target_weights_replaced) == []
    assert "self.on_target_weights_replaced()" in source(GPUModelRunner.reload_weights)
    assert "self.model_runner.on_target_weights_replaced()" in source(Worker)
    assert callable(LlamaForCausalLM.load_weights)


def test_the_runner_holds_the_loaded_adapters():
    manager = MagicMock()
    manager._adapter_manager.list_adapters.return_value = {3: "adapter"}

    assert WorkerLoRAManager.list_adapters(manager) == {3}
    assert "-> dict[int, LoRAModel]" in source(LoRAModelManager.list_adapters)


def test_a_step_s_first_hook_comes_before_its_adapters_are_activated(monkeypatch):
    steps = source(GPUModelRunner.execute_model)
    first = "self.add_requests(" if backports.NEEDED else ".handle_preemptions("
    assert steps.index(first) < steps.index("self._set_active_loras(")
    if backports.NEEDED:
        plans, output = [], SimpleNamespace(kv_connector_metadata="plan")
        connector = MagicMock()
        connector.handle_preemptions = plans.append
        monkeypatch.setattr(backports, "get_kv_transfer_group", lambda: connector)
        backports.patch_model_runner(runner := MagicMock(speculator=None))
        runner.add_requests(output)
        assert plans == ["plan"]
        ActiveKVConnector.pre_forward(
            MagicMock(kv_connector=connector, _disabled=False), MagicMock(**vars(output))
        )
        assert plans == ["plan"]


def test_a_step_ends_only_after_its_drafter():
    sampling = source(GPUModelRunner.sample_tokens)
    if not backports.NEEDED:
        assert "self.kv_connector.requires_step_completion" in sampling
        assert "has_unordered_loads" in source(ActiveKVConnector.__init__)
        return
    assert "copy_stream=self.output_copy_stream" in sampling and "return async_output" in sampling
    assert "self.copy_event.synchronize()" in source(AsyncOutput.get_output)
    backports.patch_model_runner(runner := MagicMock(lora_config=None))
    output, stream = runner.sample_tokens(None), runner.output_copy_stream
    stream.wait_stream.assert_called_once_with(runner.main_stream)
    output.copy_event.record.assert_called_once_with(stream)


@ONLY_WITH_BACKPORTS
def test_the_private_methods_that_the_backports_build_on(scheduler):
    pool, kind = scheduler.kv_cache_manager.block_pool, type(scheduler)
    assert parameters(kind._handle_invalid_blocks) == ["invalid_block_ids", "num_scheduled_tokens"]
    assert parameters(pool._insert_block_hash)[1:] == ["block", "num_tokens"]
    assert parameters(scheduler.encoder_cache_manager._record_event) == ["event"]


def test_the_prefetch_offloader_keeps_each_parameter_s_own_bytes_on_the_host():
    module = torch.nn.Linear(2, 2)
    weight, offloader = module.weight.clone(), prefetch._CpuParamOffloader(module, "weight")

    assert offloader._param is module.weight and torch.equal(offloader._cpu_storage, weight)
    assert "self.module_offloaders" in source(prefetch.PrefetchOffloader.__init__)
    assert "_param_offloaders" in prefetch._ModuleOffloader.__init__.__code__.co_names


def test_torch_says_which_buffers_a_checkpoint_holds():
    module = torch.nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("scratch", torch.ones(1), persistent=False)

    assert module._buffers.keys() - module._non_persistent_buffers_set == {"kept"}


def test_the_batched_copy_takes_tables_of_addresses():
    expected = ["src_ptrs", "dst_ptrs", "sizes", "is_src_access_order_any"]
    assert parameters(_custom_ops.swap_blocks_batch) == expected
