"""vLLM's requests, block pool and steps, as the planner sees them."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens
from vllm.v1.core.kv_cache_utils import is_mamba_group, resolve_kv_cache_block_sizes
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from strata_vllm import logger
from strata_vllm.config import Settings, format_size
from strata_vllm.protocol import BASE_MODEL, Handshake, Load, Plan, Report
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.shape import Engine, Group, Sequence
from strata_vllm.vllm_compat.alarm import POLL_S, ErasureAlarm
from strata_vllm.vllm_compat.engine import EngineState
from strata_vllm.vllm_compat.events import Events
from strata_vllm.vllm_compat.media import MediaNames
from strata_vllm.vllm_compat.neighbours import Neighbours
from strata_vllm.vllm_compat.patching import call_after
from strata_vllm.vllm_compat.updates import EncoderOutputs, WeightCalls

# A decoding request fills a block only now and then, so it is looked at every so many steps.
_DECODE_SWEEP_STEPS = 64
# An erasure must be obeyed within 2 s, and a worker's news of the folder is as old as its step.
_STALE_NEWS_S = 1.5
_STORE_LIMITS = "max_offload_tokens", "lmcache.max_offload_tokens"
_TAG = "lmcache.tag."
_SOURCES = {"dram": CacheHitSource.HOST, "disk": CacheHitSource.DISK}


class VllmPool:
    def __init__(self, manager: Any, requests: dict[str, tuple[Any, Sequence]]) -> None:
        self._pool, self._requests = manager.block_pool, requests
        self._managers = manager.coordinator.single_type_managers

    def blocks(self, request_id: str, group: int, first: int, stop: int) -> list[int]:
        table = self._managers[group].req_to_blocks.get(request_id, ())[first:stop]
        return [block.block_id for block in table] + [0] * (stop - first - len(table))

    def holds(self, group: int, block_hash: bytes) -> bool:
        return self._pool.get_cached_block(block_hash, [group]) is not None

    def pin(self, blocks: list[int]) -> None:
        self._pool.touch([self._pool.blocks[block] for block in blocks])

    def unpin(self, blocks: list[int]) -> None:
        self._pool.free_blocks(self._pool.blocks[block] for block in reversed(blocks))

    def forget_all(self) -> None:
        self._pool.evict_blocks({b.block_id for b in self._pool.blocks if b.block_hash})

    def isolate(self, request_id: str) -> None:
        _set_cache_salt(self._requests[request_id][0], os.urandom(16).hex())

    def forget_unscheduled(self, scheduled: Iterable[str]) -> None:
        """Drops the hashes that this step gave to blocks which none of its requests holds.

        vLLM hashes a block when it schedules it, and keeps the hash if priority scheduling then
        preempts the request out of that same step.
        """
        unwritten = set(self._pool._unmaterialized_block_ids)
        for request_id in scheduled if unwritten else ():
            for manager in self._managers:
                table = manager.req_to_blocks.get(request_id, ())
                unwritten.difference_update(block.block_id for block in table)
        self._pool.evict_blocks(unwritten)


class SchedulerAdapter:
    planner: Planner
    events: Events | None = None
    _neighbours: Neighbours | None = None

    def __init__(
        self, settings: Settings, vllm_config: Any, kv_cache_config: Any, manager: Any
    ) -> None:
        self._settings, self._manager = settings, manager
        self._managers = manager.coordinator.single_type_managers
        self._engine = _describe(vllm_config, kv_cache_config, self._managers)
        self._groups = {group.id: group for group in self._engine.groups}
        self._hash_algorithm = vllm_config.cache_config.prefix_caching_hash_algo
        self.requests: dict[str, tuple[Any, Sequence]] = {}
        self._pool = VllmPool(manager, self.requests)
        self._may_load: set[str] = set()
        self._hits: dict[str, int] = {}
        self._adapter_ids: dict[tuple[str, str], int] = {}
        self._steps = 0
        self._preempts_scheduled = vllm_config.scheduler_config.policy == "priority"
        parallel = vllm_config.parallel_config
        self._is_on_one_machine = parallel.nnodes == 1 and not parallel.use_ray
        self._survives_failed_steps = parallel.enable_fault_tolerance
        self._engine_state = EngineState()
        self._media = MediaNames(vllm_config, manager.block_pool.hash_block_size)
        self._engine_state.before_arrival(self._media.rename)
        self._engine_state.before_arrival(_salt_with_tags)
        self._arrived_while_paused: dict[str, Sequence] = {}
        call_after(manager, "reset_prefix_cache", self._after_gpu_reset)
        self._engine_state.before_running_reset(self._preempt_loads)
        engine, scheduler = self._engine_state.engine, self._engine_state.scheduler
        self._weight_calls = WeightCalls(engine, lambda model: self.planner.doubt_weights(model))
        self._encoder = EncoderOutputs(scheduler)
        if scheduler and hasattr(scheduler.connector, "sub_connectors"):
            self._engine.has_neighbours = True
            self._neighbours = Neighbours(scheduler.connector, manager.block_pool, self._engine)

    def greet(self, hellos: Iterable[Handshake]) -> None:
        ranked = sorted(hellos, key=lambda hello: hello.rank)
        if hasattr(self, "planner"):
            self.planner.greet(ranked)
        else:
            self.planner = Planner(self._settings, self._engine, self._pool, ranked)
            self.planner.on_new_weights = self._encoder.forget_all
            # One step at once, so that the gauges and the KV events show what the disk holds.
            self.planner.surveys.send()
            folders = self._settings.disk_path if self.planner.tiers.room.disk_bytes else ()
            self._alarm = ErasureAlarm(folders, self._engine_state, self._is_on_one_machine)
            logger.info("Strata: %s", _summary(self._settings, self._engine, self.planner, ranked))
            if envs.VLLM_USE_RUST_FRONTEND:
                logger.warning(
                    "The Rust frontend exports none of Strata's vllm:strata_* metrics. Hits still "
                    "count in vllm:external_prefix_cache_hits_total. For the rest, set "
                    "VLLM_USE_RUST_FRONTEND=0."
                )
            if self._manager.block_pool.enable_kv_cache_events:
                self.events = Events(
                    self.planner, self._manager, self.requests, self._hash_algorithm
                )

    def arrive(self, request: Any) -> None:
        if lora := request.lora_request:
            self._notice_new_adapter(lora)
            self._weight_calls.expect(lora)
        if self._neighbours and self.planner.tiers.room.disk_bytes:
            self._neighbours.arrive(request)
        sequence = Sequence(
            request.request_id,
            request.block_hashes,
            request.num_prompt_tokens,
            adapter=lora.lora_int_id if lora else BASE_MODEL,
            may_load=not request.skip_reading_external_kv,
        )
        if (limit := _store_limit(request)) is not None:
            sequence.store_tokens = limit
        if (lasting := self._media.lasting_hashes(request)) is not None:
            # Blocks without a hash are neither looked up nor stored.
            sequence.hashes = request.block_hashes[:lasting]
            tokens = lasting * self._manager.block_pool.hash_block_size
            sequence.store_tokens = min(sequence.store_tokens, tokens)
        self.requests[sequence.id] = request, sequence
        if self._engine_state.paused:
            # An arrival starts jobs, and jobs would make a paused or sleeping engine step.
            self._arrived_while_paused[sequence.id] = sequence
            may_hit = True
        else:
            self._catch_up()
            may_hit = self._arrive(sequence)
        if may_hit and self._settings.layerwise != "always":
            self._may_load.add(sequence.id)

    def may_load_async(self, request: Any) -> bool:
        return request.request_id in self._may_load

    def lookup(self, request: Any, local: int) -> tuple[int | None, bool]:
        self._catch_up()
        sequence = self.requests[request.request_id][1]
        sequence.may_load = not request.skip_reading_external_kv
        sequence.junction_tokens = request.shared_prefix_boundary
        self._weight_calls.load_adapters()
        if self._neighbours:
            self._neighbours.lookup(sequence)
        if self._encoder.stale and self._encoder.are_stale(request):
            if sequence.may_load:
                return None, False
            self.planner.isolate(sequence)  # vLLM will not let it wait
        if request.has_failed_kv_load and request.prefill_stats:
            # After a failed layer-wise load, vLLM would still tell the client of cached tokens.
            prompt = request.num_prompt_tokens
            request.prefill_stats.set(prompt, min(local, prompt), 0)
        if (offer := self.planner.lookup(sequence, local, request.num_tokens)) is None:
            return None, False
        self._share_junction(request, sequence)
        return offer.tokens, offer.tokens > 0 and not offer.layerwise

    def admit(self, request: Any, external: int) -> None:
        sequence = self.requests[request.request_id][1]
        self._hits = self.planner.admit(sequence, request.num_tokens, external)
        if self._neighbours:
            self._neighbours.admit(sequence, request.num_tokens, external)
        if self.events:
            self.events.admit(sequence, self._engine.groups)

    def hit_sources(self) -> dict[Any, int]:
        """Of the request that was just admitted."""
        return {_SOURCES[tier]: tokens for tier, tokens in self._hits.items() if tokens}

    def plan(self, output: Any) -> Plan:
        planner, scheduled = self.planner, output.num_scheduled_tokens
        for request_id in output.preempted_req_ids or ():
            # One that was preempted between steps may be running or loading again already.
            entry = self.requests.get(request_id)
            if entry and entry[0].status == RequestStatus.PREEMPTED:
                planner.requeue(entry[1])
        if output.preempted_req_ids and self._preempts_scheduled:
            self._pool.forget_unscheduled(scheduled)
        self._engine_state.requeue_failed_load()
        self._encoder.tell_workers(output)
        if self._survives_failed_steps:
            self._doubt_step(bool(scheduled))
        self._steps += 1
        self._ask_for_erasures()  # for those that arrive before this step has reported
        prefills = [sequence.id for sequence in planner.prefilling if sequence.id in scheduled]
        for request_id in prefills if self._steps % _DECODE_SWEEP_STEPS else scheduled:
            request, sequence = self.requests[request_id]
            if sequence in planner.prefilling and (
                request.num_computed_tokens > sequence.computed_tokens
            ):
                planner.doubt_step()  # another connector supplies the tokens between
            # Draft tokens are scheduled too, but are not the request's until they are accepted.
            computed = min(request.num_computed_tokens + scheduled[request_id], request.num_tokens)
            planner.advance(sequence, computed)
        for sequence in planner.prefilling:
            self._share_junction(self.requests[sequence.id][0], sequence)
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            for group, block, tokens in offers if request_id in self.requests else ():
                self._offer_state(self.requests[request_id][1], group, tokens, block)
        plan = planner.plan()
        plan.timed_tokens = output.total_num_scheduled_tokens if prefills else 0
        plan.asleep = self._engine_state.asleep
        loading = (self.requests.get(job.request_id) for job in plan.jobs if isinstance(job, Load))
        plan.adapters = [r.lora_request for r, _ in filter(None, loading) if r.lora_request]
        return plan

    def hear(self, report: Report | None) -> None:
        if report:
            self.planner.hear(report)

    def has_work(self) -> bool:
        """vLLM asks once more after SIGTERM, and then steps until there is none or time is up."""
        if self._engine_state.stopping:
            self.planner.tiers.prepare_to_stop()
        if self._alarm.ringing and self.planner.idle_s > POLL_S / 2:
            return True
        return self.planner.busy or bool(self.events and self.events.behind)

    def finish(self, request: Any) -> None:
        sequence = self.requests[request.request_id][1]
        self._may_load.discard(sequence.id)
        self._arrived_while_paused.pop(sequence.id, None)
        in_flight = request.num_in_flight_tokens - request.num_stale_output_tokens
        computed = max(0, min(request.num_computed_tokens - in_flight, request.num_tokens))
        if sequence in self.planner.prefilling:
            # vLLM also counts what another connector is still loading.
            computed = min(computed, sequence.computed_tokens)
        if sequence in self.planner.loads.parked:
            # Its load is cancelled. On freeing it, vLLM would cache the state that it was to bring.
            request.num_computed_tokens = 0
        for group in self._engine.groups:
            if group.offered_only and self.planner.is_running(sequence):
                self._offer_last_state(sequence, group, computed)
        self.planner.finish(sequence, computed)
        if self._neighbours:
            self._neighbours.leave(sequence)
        del self.requests[sequence.id]

    def reset(self) -> None:
        # A pause clears caches in case the weights change, and a file's keys cover its weights.
        if self._engine_state.clearing_for_pause:
            self.planner.clear_dram()
        else:
            self.planner.erase_all()
            for sequence in self._arrived_while_paused.values():
                self.planner.isolate(sequence)
            self._engine_state.step_while(lambda: self.planner.busy)

    def _catch_up(self) -> None:
        if self._arrived_while_paused and not self._engine_state.paused:
            for sequence in self._arrived_while_paused.values():
                self._arrive(sequence)
                sequence.woke_engine = False  # it may be older than an erasure in the pause
            self._arrived_while_paused.clear()

    def _arrive(self, sequence: Sequence) -> bool:
        self._ask_for_erasures()
        return self.planner.arrive(sequence)

    def _ask_for_erasures(self) -> None:
        """Has new requests wait for the workers' news, if one may have gone unheard."""
        planner = self.planner
        if (
            planner.idle_s > _STALE_NEWS_S
            and planner.tiers.room.disk_bytes
            and not self._alarm.quiet
        ):
            planner.surveys.send_for_all()

    def _doubt_step(self, computes: bool) -> None:
        """With fault tolerance the engine outlives a step that fails, and leaves garbage behind."""
        if not self._steps:  # vLLM builds its fault handler after the connector
            self._engine_state.after_fault(lambda: self.planner.reject_unverified("failed_step"))
        if computes:
            self.planner.doubt_step()

    def _notice_new_adapter(self, lora: Any) -> None:
        """vLLM would serve it the blocks of the last one at its path, and we would store them."""
        hashed = lora.lora_name, lora.lora_path
        if self._adapter_ids.get(hashed, lora.lora_int_id) != lora.lora_int_id:
            self._pool.forget_all()
            self._encoder.forget_all()
            for _, sequence in self.requests.values():
                if sequence.adapter == self._adapter_ids[hashed]:
                    self.planner.isolate(sequence)
        self._adapter_ids[hashed] = lora.lora_int_id

    def _offer_last_state(self, sequence: Sequence, group: Group, computed: int) -> None:
        """vLLM holds the state at the last boundary that decoding crossed, for the next turn."""
        manager = self._managers[group.id]
        if manager.keep_decode_resume_state:
            at = manager._decode_resume_block_idx(sequence.id, computed, sequence.prompt_tokens)
            if at is not None and (
                block := self._pool.blocks(sequence.id, group.id, at, at + 1)[0]
            ):
                self._offer_state(sequence, group.id, (at + 1) * group.block_tokens, block)

    def _offer_state(self, sequence: Sequence, group: int, tokens: int, block: int) -> None:
        if group in self._groups:
            self.planner.saves.offer_state(sequence, self._groups[group], tokens, block)

    def _share_junction(self, request: Any, sequence: Sequence) -> None:
        """Has vLLM checkpoint its window and state groups where a stored prefix forks."""
        if sequence.junction_tokens and len(self._managers) > 1:
            request.shared_prefix_boundary = sequence.junction_tokens

    def _preempt_loads(self) -> None:
        """Without Strata these requests would be running, and the reset would preempt them."""
        for sequence in list(self.planner.loads.parked):
            self._engine_state.fail_load(self.requests[sequence.id][0])
            self.planner.requeue(sequence)

    def _after_gpu_reset(self, succeeded: bool) -> bool:
        """vLLM refuses while any block is held, even by a save, a failed load or a step in flight.

        No request will read those blocks, so dropping the hashes is enough.
        """
        self.planner.doubt_weights()
        if not succeeded:
            tables = (table for m in self._managers for table in m.req_to_blocks.items())
            if any(blocks and self._engine_state.has_computed_tokens(r) for r, blocks in tables):
                return False
            self._pool.forget_all()
        return True


def _summary(settings: Settings, engine: Engine, planner: Planner, hellos: list[Handshake]) -> str:
    room = planner.tiers.room
    # Windows and states take a fixed room a prompt, so full attention sets the room a token.
    groups = [group for group in engine.groups if group.dense] or engine.groups
    dram_tokens = room.slots / sum(1 / group.block_tokens for group in groups)
    disk_tokens = room.disk_bytes / sum(g.disk_block_bytes / g.block_tokens for g in groups)

    def size(size: int, tokens: float) -> str:
        return f"{format_size(size)} ({size} bytes, {round(tokens)} tokens)"

    disk = "no disk tier"
    if room.disk_bytes:
        disk = f"disk {size(room.disk_bytes, disk_tokens)} in {hellos[0].io_paths}"
    layerwise = settings.layerwise if engine.can_layerwise else "never for this model"
    dram = size(room.slots * planner.slot_bytes, dram_tokens)
    return f"DRAM {dram}; {disk}; placement {settings.placement}; layerwise {layerwise}"


def _set_cache_salt(request: Any, salt: str) -> None:
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def _salt_with_tags(request: Any) -> None:
    """Clients that were written for LMCache keep tenants apart by its tags."""
    params = request.kv_transfer_params or {}
    if tags := sorted((key, str(params[key])) for key in params if str(key).startswith(_TAG)):
        _set_cache_salt(request, json.dumps([request.cache_salt, tags]))


def _store_limit(request: Any) -> int | None:
    params = request.kv_transfer_params or {}
    # Streamed input rewrites tokens that already have hashes.
    if request.resumable or params.get("lmcache.skip_save"):
        return 0
    limits = [params[key] for key in _STORE_LIMITS if params.get(key) is not None]
    # Whoever mistypes a limit meant to store less.
    return min(
        (get_max_offload_tokens({"max_offload_tokens": limit}) or 0 for limit in limits),
        default=None,
    )


def _describe(vllm_config: Any, kv_cache_config: Any, managers: list[Any]) -> Engine:
    alignment, hash_tokens = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
    groups = []
    for group_id in kv_cache_config.prefix_cacheable_group_ids:
        manager = managers[group_id]
        dense = isinstance(manager, FullAttentionManager)
        groups.append(
            Group(
                group_id,
                manager.block_size,
                manager.block_size // hash_tokens,
                skipped_tokens=None if dense else _never_negative(manager.get_num_skipped_tokens),
                offered_only=is_mamba_group(kv_cache_config.kv_cache_groups[group_id]),
            )
        )
    return Engine(
        groups,
        alignment_tokens=alignment,
        gpu_blocks=kv_cache_config.num_blocks,
        step_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        prefix_caching=vllm_config.cache_config.enable_prefix_caching,
        # vLLM can recompute a failed layer-wise load only for one group, and zeroing would race it.
        can_layerwise=len(managers) == 1
        and not groups[0].offered_only
        and not kv_cache_config.needs_kv_cache_zeroing
        and vllm_config.parallel_config.pipeline_parallel_size == 1,
        reserved_tokens=max(1, vllm_config.num_hash_lookahead_tokens),
    )


def _never_negative(skipped: Callable[[int], int]) -> Callable[[int], int]:
    return lambda tokens: max(0, skipped(tokens))
