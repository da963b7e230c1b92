"""vLLM's hooks. vLLM builds this class once in the scheduler and once in each worker."""

# ruff: noqa: E402
from typing import Any

from strata_vllm.vllm_compat.support import check_engine, check_vllm_version

# First, since the imports below are what another version of vLLM would break.
check_vllm_version()

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from strata_vllm import metrics
from strata_vllm.config import parse_settings
from strata_vllm.protocol import Handshake, Plan, Report
from strata_vllm.vllm_compat.engine import recompute_failed_loads
from strata_vllm.vllm_compat.media import mark_hashed_ids
from strata_vllm.vllm_compat.scheduler import SchedulerAdapter
from strata_vllm.vllm_compat.startup import prepare_config
from strata_vllm.vllm_compat.worker import WorkerAdapter
from strata_vllm.worker.worker import Received

base.KVConnectorMetadata.register(Plan)
base.KVConnectorWorkerMetadata.register(Report)
base.KVConnectorHandshakeMetadata.register(Handshake)
# The frontend imports this module too, as soon as a config names the connector.
mark_hashed_ids()

# How long a stopping or sleeping worker lets its transfers finish.
_DRAIN_S = 10.0


class StrataConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    # A lost save is only a later miss.
    requires_kv_delivery = False
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = parse_settings(self._kv_transfer_config.kv_connector_extra_config)
        check_engine(vllm_config, kv_cache_config)
        self._configs = self._settings, vllm_config, kv_cache_config
        self._collector: metrics.Collector | None = None
        self._ready = False
        # Plans that come between a checkpoint and its restore. None at any other time.
        self._deferred_plans: list[Plan] | None = None
        if role is base.KVConnectorRole.SCHEDULER:
            recompute_failed_loads(vllm_config)
            # vLLM starts async loads while the batch is full only if this limit is set. It is
            # set high, since `Loads.has_room` limits the GPU blocks that loads hold.
            scheduling = vllm_config.scheduler_config
            scheduling.max_num_inflight_kv_loads = scheduling.max_num_inflight_kv_loads or 1 << 16

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """The first hook that vLLM calls, while it validates the server's config."""
        prepare_config(parse_settings(kv_transfer_config.kv_connector_extra_config))
        return super().kv_cache_access(kv_transfer_config)

    # The scheduler's hooks

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler = SchedulerAdapter(*self._configs, kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        self._scheduler.on_handshake(metadata.values())
        self._collector = self._collector or metrics.Collector(self._scheduler.planner)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.on_new_request(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load_async(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.lookup(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.update_state_after_alloc(request, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        return self._scheduler.hit_sources()

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.build_plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.invalid_block_ids:  # ours or, under MultiConnector, another's
            self._scheduler.planner.reject_unverified()
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.planner.update_from_output(report)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.request_finished(request)
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.planner.save_queue.blocks_bound_for_dram > 0

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work()

    def take_events(self) -> list[Any]:
        return self._scheduler.events.take() if self._scheduler.events else []

    def reset_cache(self) -> bool:
        self._scheduler.reset_cache()
        return True

    # The workers' hooks

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._caches = kv_caches

    def on_kv_cache_ready(self) -> None:
        self._rank = WorkerAdapter(*self._configs, self._caches)
        self._ready = True

    def get_handshake_metadata(self) -> Handshake:
        return self._rank.worker.handshake()

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        # The step's first hook, so loads get a head start. Saves pin their blocks themselves.
        if self._ready:
            self._rank.begin(kv_connector_metadata)
        elif self._deferred_plans is not None and kv_connector_metadata.jobs:
            self._deferred_plans.append(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._ready:
            self._rank.start_forward(forward_context)

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._ready:
            self._rank.wait_for_layer_load(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Saves take whole blocks, after the step."""

    def finish_forward(self) -> None:
        if self._ready:
            self._rank.end_forward()

    def wait_for_save(self) -> None:
        if self._ready:
            self._rank.worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        self._received = self._rank.worker.collect() if self._ready else Received()
        return base.KVConnectorTransferResults(
            finished_recving=self._received.finished, failed_recving=self._received.failed
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._received.invalid_blocks

    def build_connector_worker_meta(self) -> Report | None:
        return (self._ready and self._rank.worker.report()) or None

    def unregister_kv_caches(self) -> None:
        if self._ready:
            self._rank.worker.sleep(_DRAIN_S)

    def shutdown(self) -> None:
        if self._ready:
            self._ready = False
            self._rank.close(_DRAIN_S)

    # Process checkpoints, in the scheduler and in the workers

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return True

    def checkpoint_prepare(self) -> None:
        """An image holds no cache: it may be restored after an erasure, or on another machine."""
        if self.role is base.KVConnectorRole.SCHEDULER:
            self._scheduler.planner.forget_all()
        else:
            self.shutdown()
            self._deferred_plans = []

    def checkpoint_restore(self) -> None:
        """vLLM then repeats the handshake, which tells the scheduler what the folder holds."""
        if self._deferred_plans is not None:
            self._rank.open()
            for plan in self._deferred_plans:
                self._rank.catch_up(plan, _DRAIN_S)
            self._ready, self._deferred_plans = True, None

    # Metrics

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._collector.take() if self._collector else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> metrics.Stats:
        return metrics.Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> metrics.Prometheus:
        return metrics.Prometheus(*args, **kwargs)
