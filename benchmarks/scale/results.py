"""One file for each run of a workload on a system, and the report over all such files."""

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks import report
from benchmarks.report import Plot
from benchmarks.scale.pacing import BIN_S
from benchmarks.scale.systems import NAMES, is_peer, name_of
from benchmarks.serving import summary
from benchmarks.serving.deployment import Round

# Above these shares of the machine's cores, threads wait for a core that a real host would have.
_MOST_OWN_CPU = 0.75
_MOST_OTHER_CPU = 0.1
# Longer labels are numbered, so that they fit a plot's legend.
_LONGEST_LABEL = 30
_METHOD = [
    "Emulated: the real vLLM and connectors, on a modelled GPU, link and drive. The KV of every "
    "hit was checked. docs/scale-model.md has the method and what it leaves out.",
    "`ttft` and `ttlt` are the times to the first and to the last token, over all runs' requests. "
    "`by_run` is the range of the runs' own figures, each with another seed.",
    "`vs_peer` is the best peer's figure over this one, on the seeds that both have run.",
    "`drive_pct` and `prefill_pct` are the shares of the timed window in which the drive was busy, "
    "and in which the GPU ran a step with a prefill. `hit_pct` and bytes include the lead-in.",
]


@dataclass(frozen=True)
class Part:
    workload: str
    conditions: str
    system: str
    seed: int
    machine: dict[str, Any]
    settings: str
    # The workloads that the server had run before.
    after: list[str]
    seconds: float
    round: Round
    # At the modelled host's size.
    read_gib: float
    written_gib: float
    # For each kind of work, its share of each `BIN_S` from the timed window's start.
    timeline: dict[str, list[float]]
    # The shares of the real machine's cores that went to the benchmark, and to all else.
    own_cpu: float
    other_cpu: float

    @property
    def ttft_s(self) -> float:
        return statistics.fmean(answer.ttft_s for answer in self.round.answers)

    @property
    def disturbed(self) -> bool:
        return self.own_cpu > _MOST_OWN_CPU or self.other_cpu > _MOST_OTHER_CPU

    def save(self, folder: Path) -> None:
        digest = hashlib.sha256(f"{self.conditions} {self.system}".encode()).hexdigest()[:8]
        name = f"{self.workload}.{name_of(self.system)}.{self.seed}.{digest}.json"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(msgspec.json.encode(self))


def load_parts(folder: Path) -> list[Part]:
    parts = [msgspec.json.decode(file.read_bytes(), type=Part) for file in folder.glob("*.json")]
    return sorted(parts, key=lambda p: (NAMES.index(name_of(p.system)), p.system, p.seed))


def write_report(name: str, parts: Sequence[Part], folder: Path) -> None:
    """A row for each workload and system, and a timeline for each workload."""
    long = dict.fromkeys(part.system for part in parts if len(part.system) > _LONGEST_LABEL)
    short = {label: f"{name_of(label)}:#{number}" for number, label in enumerate(long, 1)}
    parts = [replace(part, system=short.get(part.system, part.system)) for part in parts]
    rows, notes = [], [*(f"{new} is `{label}`" for label, new in short.items()), *_METHOD]
    cases = sorted({(part.workload, part.conditions) for part in parts})
    for workload, conditions in cases:
        own = [p for p in parts if (p.workload, p.conditions) == (workload, conditions)]
        variants = [other for same, other in cases if same == workload]
        title = workload if len(variants) == 1 else f"{workload}.{variants.index(conditions) + 1}"
        by_system = {p.system: [q for q in own if q.system == p.system] for p in own}
        rows += [{"workload": title} | _row(runs, by_system) for runs in by_system.values()]
        pasts = dict.fromkeys(", ".join(part.after) for part in own if part.after)
        notes.append(f"{title}: {conditions}" + "".join(f". After {past}" for past in pasts))
        image = folder / f"{name}-timeline-{title}.png"
        _draw_timeline([runs[0] for runs in by_system.values()], f"{title}, emulated", image)
    notes += dict.fromkeys(f"{p.system}, scaled: `{p.settings}`" for p in parts if p.settings)
    if any(part.disturbed for part in parts):
        notes.insert(0, "**Rows with `disturbed` runs are invalid:** the machine was short of CPU.")
    plots = [
        Plot("workload", column, "system", title=f"{title}, emulated", log_y=True)
        for column, title in {
            "ttft_s": "Mean time to first token",
            "ttft_p99_s": "Time to first token at p99",
            "ttlt_s": "Mean time to last token",
        }.items()
    ]
    machine = {
        key: " | ".join(dict.fromkeys(str(part.machine.get(key)) for part in parts))
        for key in parts[0].machine.keys() - {"date", "arguments", "load"}
    }
    report.write(name, rows, folder, plots, notes, dict(sorted(machine.items())))


def _row(runs: Sequence[Part], by_system: dict[str, list[Part]]) -> dict[str, Any]:
    system = runs[0].system
    row = {"system": system, "runs": len(runs)}
    row["requests"] = sum(len(run.round.answers) for run in runs)
    row |= _latencies(runs)
    row["ttft_by_run"] = _range([run.ttft_s for run in runs])
    peers = [] if is_peer(system) else [own for label, own in by_system.items() if is_peer(label)]
    ratios = _against_best(runs, peers)
    row |= {f"{key}_vs_peer": ratios.get(key) for key in ("ttft", "ttft_p99", "ttlt", "ttlt_p99")}
    each = (_against_best([run], peers).get("ttft") for run in runs)
    row["vs_peer_by_run"] = _range([ratio for ratio in each if ratio])
    ratios = _against_best(runs, [] if system == "vllm" else [by_system.get("vllm", [])])
    row |= {f"{key}_vs_vllm": ratios.get(key) for key in ("ttft", "ttlt")}
    return row | {
        "hit_pct": summary.sources([run.round for run in runs])["hit_pct"],
        "read_gib": statistics.fmean(run.read_gib for run in runs),
        "written_gib": statistics.fmean(run.written_gib for run in runs),
        "drive_pct": _busy_pct(runs, "disk_read") + _busy_pct(runs, "disk_write"),
        "prefill_pct": _busy_pct(runs, "prefill"),
        "cpu_pct": 100 * max(run.own_cpu for run in runs),
        "disturbed": sum(run.disturbed for run in runs) or None,
    }


def _latencies(runs: Sequence[Part]) -> dict[str, float]:
    answers = [answer for run in runs for answer in run.round.answers]
    first = [answer.ttft_s for answer in answers]
    last = [answer.ttft_s + sum(answer.gaps_s) for answer in answers]
    return {
        "ttft_s": float(np.mean(first)),
        "ttft_p99_s": float(np.percentile(first, 99)),
        "ttlt_s": float(np.mean(last)),
        "ttlt_p99_s": float(np.percentile(last, 99)),
    }


def _against_best(runs: Sequence[Part], rivals: Sequence[Sequence[Part]]) -> dict[str, float]:
    """For each latency, the least of the rivals' over this system's."""
    ratios: dict[str, list[float]] = {}
    for rival in rivals:
        if seeds := {run.seed for run in runs} & {run.seed for run in rival}:
            ours, theirs = (_latencies([r for r in s if r.seed in seeds]) for s in (runs, rival))
            for key in ours:
                ratios.setdefault(key.removesuffix("_s"), []).append(theirs[key] / ours[key])
    return {key: min(values) for key, values in ratios.items()}


def _range(values: Sequence[float]) -> str | None:
    return f"{min(values):.3g}-{max(values):.3g}" if len(values) > 1 else None


def _busy_pct(runs: Sequence[Part], work: str) -> float:
    windows = (run.timeline[work][: max(1, int(run.seconds / BIN_S))] for run in runs)
    return 100 * statistics.fmean(share for window in windows for share in window)


def _draw_timeline(runs: Sequence[Part], title: str, image: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "Drive": {"disk_read": "tab:blue", "disk_write": "tab:red"},
        "GPU": {"prefill": "tab:green", "decode": "lightgray"},
    }
    figure = Figure(figsize=(11, 1 + 1.6 * len(runs)), layout="constrained")
    grid = figure.subplots(len(runs), len(panels), sharex=True, sharey=True, squeeze=False)
    for run, row in zip(runs, grid, strict=True):
        for (panel, colors), axes in zip(panels.items(), row, strict=True):
            shares = 100 * np.array([run.timeline[work] for work in colors])
            seconds = BIN_S * np.arange(shares.shape[1])
            labels = list(colors) if run is runs[0] else ()
            axes.stackplot(seconds, shares, labels=labels, colors=colors.values(), step="post")
            axes.axvline(run.seconds, color="black", linewidth=0.8, linestyle=":")
            axes.set_title(f"{panel}: {run.system}, seed {run.seed}", fontsize=9, loc="left")
            axes.set_ylim(0, 100)
    figure.suptitle(title)
    figure.supxlabel("Seconds. Requests arrive up to the dotted line", fontsize=9)
    figure.supylabel("Busy, %", fontsize=9)
    figure.legend(loc="outside right upper", frameon=False)
    image.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(image, dpi=110)
