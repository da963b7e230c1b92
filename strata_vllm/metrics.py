"""Strata's numbers in vLLM's `/metrics` and in its periodic log line."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client import Counter, Gauge

from strata_vllm.protocol import Direction
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import LOADING
from strata_vllm.vllm_compat.stats import KVConnectorPromMetrics, KVConnectorStats


class Metric(NamedTuple):
    kind: type
    help: str
    label: str = ""
    # Exported from the start, at 0, so that rates and alerts see the first rise.
    values: tuple[str, ...] = ("",)


_TIERS = ("dram", "disk")
_ROUTES = tuple(direction.value for direction in Direction)
_DROPS = """no_room gpu_pins disk_behind write_gate stranded failed_load failed_step new_weights
    reset sleep"""
_ERRORS = """bad_checksum bad_header wrong_file wrong_size missing_file newer_format read_error
    write_error folder hung_disk failing_disk slow_load direct_io_refused gds_refused device
    no_layer_hook unreadable_file slow_job"""

METRICS = {
    "lookup_tokens": Metric(Counter, "Prompt tokens that the GPU's prefix cache lacked."),
    "hit_tokens": Metric(Counter, "Of those, tokens that Strata set out to load.", "tier", _TIERS),
    "split_tokens": Metric(Counter, "Of the disk's hits, tokens that the GPU computed sooner."),
    "bytes": Metric(Counter, "Bytes moved, over all ranks.", "route", _ROUTES),
    "seconds": Metric(Counter, "Time with bytes on the move, over all ranks.", "route", _ROUTES),
    "stall_seconds": Metric(Counter, "Time that all ranks waited for layer-wise loads."),
    "coalesced_requests": Metric(Counter, "Requests that shared another's load or prefill."),
    "evicted_blocks": Metric(Counter, "Blocks that made way for others.", "tier", _TIERS),
    "dropped_blocks": Metric(
        Counter, "Blocks that were not stored, or not kept.", "cause", tuple(_DROPS.split())
    ),
    "errors": Metric(
        Counter, "Faults, each of which cost at most a recompute.", "cause", tuple(_ERRORS.split())
    ),
    "used_bytes": Metric(Gauge, "What this model's blocks take.", "tier", _TIERS),
    "capacity_bytes": Metric(Gauge, "The tier's size.", "tier", _TIERS),
    "queue_depth": Metric(
        Gauge, "What is waiting or in flight.", "queue", ("loads", "prefetch", "jobs")
    ),
}


@dataclass
class Stats(KVConnectorStats):
    """`data` maps a metric's name to its values by label: increments, or a gauge's level."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Stats:
        for name, values in other.data.items():
            own = self.data.setdefault(name, {})
            for label, value in values.items():
                own[label] = value + (own.get(label, 0) if METRICS[name].kind is Counter else 0)
        return self

    def reduce(self) -> dict[str, int | float]:
        """For the log: ratios in place of their parts, and nothing that is 0."""
        data = {name: dict(values) for name, values in self.data.items()}
        for name, parts, wholes, scale in (
            ("hit_percent", "hit_tokens", "lookup_tokens", 100),
            ("gb_per_s", "bytes", "seconds", 1e-9),
            ("full_percent", "used_bytes", "capacity_bytes", 100),
        ):
            whole = self.data.get(wholes, {})
            data[name] = {
                label: scale * value / total
                for label, value in data.get(parts, {}).items()
                if (total := whole.get(label) or whole.get(""))
            }
        return {
            f"strata_{label}_{name}".replace("__", "_"): round(value, 2)
            if value % 1
            else int(value)
            for name, values in data.items()
            for label, value in values.items()
            if value and name not in ("used_bytes", "capacity_bytes", "seconds")
        }


class Collector:
    """Takes the planner's counts since the last step."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._levels: tuple[int, ...] = ()

    def take(self) -> Stats | None:
        planner, usage = self._planner, self._planner.cache.usage
        queues = len(planner.requests[LOADING]), len(planner.prefetcher.queue), len(planner.jobs)
        levels = (*usage.used, *queues)
        if levels == self._levels and not planner.counts:
            return None
        self._levels = levels
        data: dict[str, dict[str, float]] = {
            "used_bytes": dict(zip(_TIERS, usage.used, strict=True)),
            "capacity_bytes": dict(zip(_TIERS, usage.capacity, strict=True)),
            "queue_depth": dict(zip(METRICS["queue_depth"].values, queues, strict=True)),
        }
        for (name, label), value in planner.counts.items():
            data.setdefault(name, {})[label] = value
        planner.counts.clear()
        return Stats(data)


class Prometheus(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: Any,
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._families = {}
        for name, metric in METRICS.items():
            options = {"multiprocess_mode": "mostrecent"} if metric.kind is Gauge else {}
            self._families[name] = metric_types[metric.kind](
                name=f"vllm:strata_{name}",
                documentation=metric.help,
                labelnames=[*labelnames, metric.label] if metric.label else labelnames,
                **options,
            )
            for engine in per_engine_labelvalues:
                for label in metric.values:
                    self._series(name, label, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for label, value in values.items():
                series = self._series(name, label, engine_idx)
                (series.inc if METRICS[name].kind is Counter else series.set)(value)

    def _series(self, name: str, label: str, engine: int) -> Any:
        labels = [*self.per_engine_labelvalues[engine], *([label] if label else [])]
        return self._families[name].labels(*labels)
