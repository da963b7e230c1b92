"""Turns vLLM's scheduler hooks, requests and steps into calls of the planner."""

from collections.abc import Iterable
from typing import Any

from vllm import envs
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from strata_vllm import logger
from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.config import Settings, format_size
from strata_vllm.protocol import BASE_MODEL, Handshake, Load, Plan, StepSize
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import LOADING, NEW, PREFILLING, Offer, Request, Wait
from strata_vllm.scheduler.saves import next_checkpoint
from strata_vllm.vllm_compat.block_pool import VllmPool
from strata_vllm.vllm_compat.borrowed_kv import BorrowedKv
from strata_vllm.vllm_compat.cache_groups import describe_engine
from strata_vllm.vllm_compat.engine import EngineState
from strata_vllm.vllm_compat.erasure_watcher import POLL_S, ErasureWatcher
from strata_vllm.vllm_compat.events import KvEvents
from strata_vllm.vllm_compat.helper import HelperRunner, can_have_helper, supports_helpers
from strata_vllm.vllm_compat.media import MediaNames
from strata_vllm.vllm_compat.patching import call_after
from strata_vllm.vllm_compat.request_options import salt_with_tags, store_limit
from strata_vllm.vllm_compat.updates import EncoderOutputs, WeightCalls

# A decoding request fills a block only now and then, so it is looked at every so many steps.
_DECODE_SWEEP_STEPS = 64
# An erasure must be obeyed within 2 s, and the workers' last report is as old as the last step.
_STALE_REPORT_S = 1.5
_SOURCES = {"dram": CacheHitSource.HOST, "disk": CacheHitSource.DISK}


class SchedulerAdapter:
    planner: Planner
    events: KvEvents | None = None
    _borrowed: BorrowedKv | None = None
    _helper: HelperRunner | None = None

    def __init__(
        self, settings: Settings, vllm_config: Any, kv_cache_config: Any, manager: Any
    ) -> None:
        self._settings, self._manager = settings, manager
        self._managers = manager.coordinator.single_type_managers
        self._engine = describe_engine(vllm_config, kv_cache_config, self._managers)
        self._groups = {group.id: group for group in self._engine.groups}
        self._hash_algorithm = vllm_config.cache_config.prefix_caching_hash_algo
        # By id, vLLM's request and ours.
        self.requests: dict[str, tuple[Any, Request]] = {}
        self._pool = VllmPool(manager, self.requests)
        # This step's answers. The planner learns of one only once vLLM has acted on it.
        self._answers: dict[Request, Offer | Wait] = {}
        self._hits: dict[str, int] = {}
        self._lora_ids: dict[tuple[str, str], int] = {}
        self._steps = 0
        self._preempts_scheduled = vllm_config.scheduler_config.policy == "priority"
        parallel = vllm_config.parallel_config
        self._is_on_one_machine = parallel.nnodes == 1 and not parallel.use_ray
        self._survives_failed_steps = parallel.enable_fault_tolerance
        self._engine_state = EngineState()
        self._media = MediaNames(vllm_config, manager.block_pool.hash_block_size)
        self._engine_state.before_arrival(self._media.rename)
        self._engine_state.before_arrival(salt_with_tags)
        call_after(manager, "reset_prefix_cache", self._after_gpu_reset)
        self._engine_state.before_running_reset(self._preempt_loads)
        engine, scheduler = self._engine_state.engine, self._engine_state.scheduler
        self._weight_calls = WeightCalls(
            engine, lambda model: self.planner.mark_weights_stale(model)
        )
        self._encoder = EncoderOutputs(scheduler)
        if scheduler and hasattr(scheduler.connector, "sub_connectors"):
            self._engine.has_other_connectors = True
            self._borrowed = BorrowedKv(scheduler.connector, manager.block_pool, self._engine)

    def on_handshake(self, handshakes: Iterable[Handshake]) -> None:
        ranks = sorted(handshakes, key=lambda handshake: handshake.rank)
        if hasattr(self, "planner"):
            self.planner.on_handshake(ranks)
            return
        planner = self.planner = Planner(self._settings, self._engine, self._pool, ranks)
        planner.on_new_weights = self._encoder.forget_all
        scheduler, splits = self._engine_state.scheduler, self._settings.split_loads
        if splits and planner.has_disk and supports_helpers(scheduler, self._engine):
            self._helper = HelperRunner(
                scheduler,
                self._engine,
                lambda: planner.plan_helper(self._engine_state.paused),
                planner.splitter.stop,
            )
        # One step at once, so that the gauges and the KV events show what the disk holds.
        planner.polls.send()
        folders = self._settings.disk_path if planner.has_disk else ()
        self._erasures = ErasureWatcher(folders, self._engine_state, self._is_on_one_machine)
        logger.info("Strata: %s", _summary(self._settings, self._engine, planner, ranks))
        if envs.VLLM_USE_RUST_FRONTEND:
            logger.warning(
                "The Rust frontend exports none of Strata's vllm:strata_* metrics. Hits still "
                "count in vllm:external_prefix_cache_hits_total. For the rest, set "
                "VLLM_USE_RUST_FRONTEND=0."
            )
        if self._manager.block_pool.enable_kv_cache_events:
            self.events = KvEvents(planner, self._manager, self.requests, self._hash_algorithm)

    def on_new_request(self, vllm_request: Any) -> None:
        if self._is_helper(vllm_request):
            return
        if lora := vllm_request.lora_request:
            self._notice_replaced_lora(lora)
            self._weight_calls.expect(lora)
        if self._borrowed and self.planner.has_disk:
            self._borrowed.on_new_request(vllm_request)
        request = Request(
            vllm_request.block_hashes,
            vllm_request.num_prompt_tokens,
            id=vllm_request.request_id,
            lora_id=lora.lora_int_id if lora else BASE_MODEL,
            may_load=not vllm_request.skip_reading_external_kv,
            may_split=self._helper is not None and can_have_helper(vllm_request),
        )
        if (limit := store_limit(vllm_request)) is not None:
            request.max_save_tokens = limit
        if (lasting := self._media.lasting_hashes(vllm_request)) is not None:
            # Blocks without a hash are neither looked up nor stored.
            request.hashes = vllm_request.block_hashes[:lasting]
            tokens = lasting * self._manager.block_pool.hash_block_size
            request.max_save_tokens = min(request.max_save_tokens, tokens)
        self.requests[request.id] = vllm_request, request
        if not (paused := self._engine_state.paused):
            self._poll_for_erasures()
            self.planner.on_resume()
        self.planner.on_new_request(request, paused)

    def may_load_async(self, vllm_request: Any) -> bool:
        if self._is_helper(vllm_request):
            return False
        return self.planner.may_load_async(self.requests[vllm_request.request_id][1])

    def lookup(self, vllm_request: Any, local: int) -> tuple[int | None, bool]:
        if self._is_helper(vllm_request):
            return 0, False
        request = self.requests[vllm_request.request_id][1]
        self._catch_up(vllm_request, request)
        if self._encoder.stale and self._encoder.are_stale(vllm_request):
            if request.may_load:
                return None, False
            self.planner.isolate(request)  # vLLM will not let it wait
        if vllm_request.has_failed_kv_load and vllm_request.prefill_stats:
            # After a failed layer-wise load, vLLM would still tell the client of cached tokens.
            prompt = vllm_request.num_prompt_tokens
            vllm_request.prefill_stats.set(prompt, min(local, prompt), 0)
        fork = vllm_request.shared_prefix_boundary
        answer = self.planner.lookup(request, local, vllm_request.num_tokens, fork)
        self._answers[request] = answer
        if not isinstance(answer, Offer):
            return None, False
        self._ask_for_checkpoint(request, answer.fork_tokens, answer.match.tokens)
        return answer.tokens, answer.tokens > 0 and not answer.layerwise

    def update_state_after_alloc(self, vllm_request: Any, external: int) -> None:
        if self._is_helper(vllm_request):
            return
        request, tokens = self.requests[vllm_request.request_id][1], vllm_request.num_tokens
        if isinstance(offer := self._answers.pop(request, None), Offer):
            self._hits = self.planner.update_state_after_alloc(request, offer, tokens, external)
        else:  # vLLM does not look a request up again after its background load
            self._hits = {}
            self.planner.on_run(request, tokens)
        if self._borrowed:
            self._borrowed.update_state_after_alloc(request, tokens, external)
        if self.events:
            self.events.on_admitted(request, self._engine.groups)

    def hit_sources(self) -> dict[Any, int]:
        """Of the request that was just admitted."""
        return {_SOURCES[tier]: tokens for tier, tokens in self._hits.items() if tokens}

    def build_plan(self, output: Any) -> Plan:
        planner, scheduled = self.planner, output.num_scheduled_tokens
        answers, self._answers = self._answers, {}
        for request, answer in answers.items():
            planner.on_not_admitted(request, answer)
        for request_id in output.preempted_req_ids or ():
            # One that was preempted between steps may be running or loading again already.
            entry = self.requests.get(request_id)
            if entry and entry[0].status == RequestStatus.PREEMPTED:
                planner.on_preempted(entry[1])
        if output.preempted_req_ids and self._preempts_scheduled:
            self._pool.evict_unscheduled(scheduled)
        self._engine_state.requeue_failed_load()
        self._encoder.tell_workers(output)
        if self._survives_failed_steps:
            self._guard_against_failed_step(bool(scheduled))
        self._steps += 1
        self._poll_for_erasures()  # for requests that arrive before this step has reported
        prefills = [r.id for r in planner.requests[PREFILLING] if r.id in scheduled]
        chunks = [self._chunk(self.requests[request_id][0], scheduled) for request_id in prefills]
        if self._helper and self._helper.is_running:
            start, stop = self._chunk(self._helper.request, scheduled)
            chunks += [(start, stop)] if stop > start else []
            planner.on_helper_scheduled(stop)
        sweeps = not self._steps % _DECODE_SWEEP_STEPS
        for request_id in filter(self.requests.__contains__, scheduled) if sweeps else prefills:
            vllm_request, request = self.requests[request_id]
            computed = vllm_request.num_computed_tokens
            if request.state is PREFILLING and computed > request.computed_tokens:
                planner.defer_saves()  # another connector supplies the tokens between
            # Draft tokens are scheduled too, but are not the request's until they are accepted.
            planner.on_scheduled(
                request, min(computed + scheduled[request_id], vllm_request.num_tokens)
            )
        for request in planner.requests.of(PREFILLING, LOADING):
            self._ask_for_checkpoint(request, request.fork_tokens, request.computed_tokens)
        for request_id, states in output.kv_connector_block_state.boundary_state_offloads.items():
            for group, block, tokens in states if request_id in self.requests else ():
                if group in self._groups:
                    request = self.requests[request_id][1]
                    planner.saver.save_state(request, self._groups[group], tokens, block)
        plan = planner.build_plan()
        if chunks:
            plan.timed_step = StepSize(output.total_num_scheduled_tokens, StepSize.of(chunks).pairs)
        plan.asleep = self._engine_state.asleep
        loading = (self.requests.get(job.request_id) for job in plan.jobs if isinstance(job, Load))
        plan.adapters = [r.lora_request for r, _ in filter(None, loading) if r.lora_request]
        return plan

    def has_work(self) -> bool:
        """vLLM asks once more after SIGTERM, and then steps until there is none or time is up."""
        if self._engine_state.stopping:
            self.planner.on_shutdown()
        if self._erasures.should_step and self.planner.idle_s > POLL_S / 2:
            return True
        return self.planner.has_work or bool(self.events and self.events.behind)

    def request_finished(self, vllm_request: Any) -> None:
        if self._is_helper(vllm_request):
            return
        request = self.requests[vllm_request.request_id][1]
        self._answers.pop(request, None)
        in_flight = vllm_request.num_in_flight_tokens - vllm_request.num_stale_output_tokens
        computed = max(
            0, min(vllm_request.num_computed_tokens - in_flight, vllm_request.num_tokens)
        )
        if request.state is PREFILLING:
            # vLLM also counts what another connector is still loading.
            computed = min(computed, request.computed_tokens)
        elif request.state is LOADING:
            # Its load is cancelled. On freeing it, vLLM would cache the state that it was to bring.
            vllm_request.num_computed_tokens = 0
        for group in self._engine.groups:
            if group.recurrent and request.is_running:
                self._save_last_state(request, group, computed)
        self.planner.request_finished(request, computed)
        if self._borrowed:
            self._borrowed.release(request)
        del self.requests[request.id]

    def reset_cache(self) -> None:
        # A pause resets caches in case the weights change. The files can stay, since their keys
        # include a digest of the weights. Any other reset erases them.
        if self._engine_state.clearing_for_pause:
            self.planner.clear_dram()
        else:
            self.planner.erase_all()
            self._engine_state.step_while(lambda: self.planner.has_work)

    def _is_helper(self, vllm_request: Any) -> bool:
        """The planner has no request for it: it is neither looked up nor stored."""
        return self._helper is not None and vllm_request is self._helper.request

    @staticmethod
    def _chunk(vllm_request: Any, scheduled: dict[str, int]) -> tuple[int, int]:
        start = vllm_request.num_computed_tokens
        return start, start + scheduled.get(vllm_request.request_id, 0)

    def _catch_up(self, vllm_request: Any, request: Request) -> None:
        """A lookup is the first sign of a resume, and of a preemption in this step."""
        if request.state is NEW:
            self._poll_for_erasures()
            self.planner.on_resume()
        if request.has_blocks:  # vLLM looks up only waiting requests, so it has preempted this one
            self.planner.on_preempted(request)
        request.may_load = not vllm_request.skip_reading_external_kv
        self._weight_calls.load_adapters()
        if self._borrowed:
            self._borrowed.before_lookup(request)

    def _poll_for_erasures(self) -> None:
        """Has new requests wait for the workers' report, if an erasure may have been missed."""
        planner = self.planner
        if (
            planner.idle_s > _STALE_REPORT_S
            and planner.has_disk
            and not self._erasures.is_up_to_date
        ):
            planner.polls.send(required=True)

    def _guard_against_failed_step(self, computes: bool) -> None:
        """With fault tolerance the engine outlives a step that fails, and leaves garbage behind."""
        if not self._steps:  # vLLM builds its fault handler after the connector
            self._engine_state.after_fault(lambda: self.planner.reject_unverified("failed_step"))
        if computes:
            self.planner.defer_saves()

    def _notice_replaced_lora(self, lora: Any) -> None:
        """vLLM hashes an adapter's name and path, and would serve the old one's blocks."""
        hashed = lora.lora_name, lora.lora_path
        if self._lora_ids.get(hashed, lora.lora_int_id) != lora.lora_int_id:
            self._pool.evict_all()
            self._encoder.forget_all()
            for request in self.planner.requests:
                if request.lora_id == self._lora_ids[hashed]:
                    self.planner.isolate(request)
        self._lora_ids[hashed] = lora.lora_int_id

    def _save_last_state(self, request: Request, group: CacheGroup, computed: int) -> None:
        """vLLM holds the state at the last boundary that decoding crossed, for the next turn."""
        manager = self._managers[group.id]
        if manager.keep_decode_resume_state:
            at = manager._decode_resume_block_idx(request.id, computed, request.prompt_tokens)
            if at is not None and (block := self._pool.blocks(request.id, group.id, at, at + 1)[0]):
                self.planner.saver.save_state(request, group, (at + 1) * group.block_tokens, block)

    def _ask_for_checkpoint(self, request: Request, fork_tokens: int, computed: int) -> None:
        """Has vLLM keep a hybrid model's window and state where a later request may resume."""
        if len(self._managers) > 1:
            tokens = next_checkpoint(self._engine, request, fork_tokens, computed)
            if tokens:
                self.requests[request.id][0].shared_prefix_boundary = tokens

    def _preempt_loads(self) -> None:
        """Without Strata these requests would be running, and the reset would preempt them."""
        for request in list(self.planner.requests[LOADING]):
            self._engine_state.fail_load(self.requests[request.id][0])
            self.planner.on_preempted(request)

    def _after_gpu_reset(self, succeeded: bool) -> bool:
        """vLLM refuses while any block is held, even by a save, a failed load or a step in flight.

        No request will read those blocks, so dropping only their hashes is safe.
        """
        self.planner.mark_weights_stale()
        if not succeeded:
            tables = (table for m in self._managers for table in m.req_to_blocks.items())
            if any(blocks and self._engine_state.has_computed_tokens(r) for r, blocks in tables):
                return False
            self._pool.evict_all()
        return True


def _summary(
    settings: Settings, engine: EngineConfig, planner: Planner, ranks: list[Handshake]
) -> str:
    # Windows and states take a fixed room a prompt, so full attention sets the room a token.
    groups = [group for group in engine.groups if group.full_attention] or engine.groups

    def size(size: int, token_bytes: float) -> str:
        return f"{format_size(size)} ({size} bytes, {round(size / token_bytes)} tokens)"

    dram_bytes, disk_bytes = planner.cache.usage.capacity
    dram = size(dram_bytes, sum(g.slot_bytes / g.block_tokens for g in groups))
    disk = size(disk_bytes, sum(g.disk_block_bytes / g.block_tokens for g in groups))
    disk = f"disk {disk} in {ranks[0].io_paths}" if disk_bytes else "no disk tier"
    layerwise = settings.layerwise if engine.can_layerwise else "never for this model"
    return f"DRAM {dram}; {disk}; placement {settings.placement}; layerwise {layerwise}"
