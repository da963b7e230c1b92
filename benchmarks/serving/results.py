"""One file for each run of a workload on a system, and the report over all such files."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from benchmarks import report
from benchmarks.report import Plot
from benchmarks.serving import summary
from benchmarks.serving.deployment import Round
from benchmarks.serving.systems import SYSTEMS
from strata_vllm.config import MIB

# Throughput is compared at this many times the mean TTFT of the best peer with one client.
_TTFT_SLACK = 2
_METHOD = [
    "Every system gets the same prompts in the same order, and stores generated tokens too.",
    "Load is a closed loop of `clients`. `tokens_per_s` counts prompt tokens, served or computed.",
    "`answers` counts greedy answers that equal plain vLLM's. In 16 bits, rounding changes some.",
    "Disk bytes are the kernel's counts for the server's processes. Writes drain after each "
    "round and are dropped from the page cache, and every system reads with O_DIRECT.",
    "`vs_peer` is the best peer's mean TTFT over this one. `tokens_per_s_at_limit` is "
    f"interpolated at a mean TTFT of `limit_ms`, {_TTFT_SLACK}x the best peer's at the lightest "
    "load; it is empty for a system that is never that fast.",
]


@dataclass(frozen=True)
class Part:
    workload: str
    system: str
    run: int
    machine: dict[str, Any]
    notes: list[str]
    system_notes: list[str]
    bytes_per_token: int
    drive_gb_per_s: list[float]
    rounds: list[Round]

    def save(self, folder: Path) -> None:
        name = re.sub(r"[^\w.=-]", "_", f"{self.workload}.{self.system}.{self.run}.json")
        (folder / "parts").mkdir(parents=True, exist_ok=True)
        (folder / "parts" / name).write_bytes(msgspec.json.encode(self))


def write_report(folder: Path) -> None:
    """A table for each workload, and `serving` with a line for each workload and system."""
    parts = [msgspec.json.decode(f.read_bytes(), type=Part) for f in folder.glob("parts/*.json")]
    parts.sort(key=lambda p: (p.workload, list(SYSTEMS).index(_name(p.system)), p.system, p.run))
    overview = []
    for workload, own in _grouped(parts, lambda part: part.workload).items():
        reference = {
            answer.prompt_crc: answer.text
            for part in own
            if part.system == "vllm"
            for one in part.rounds
            for answer in one.answers
        }
        if any(one.case for part in own for one in part.rounds):
            rows = list(_restore_rows(own, reference))
            plots = [
                Plot("tokens", "added_ms", "system", title=f"{tier} hit", where={"tier": tier})
                for tier in ("dram", "disk")
            ]
        else:
            rows = _load_rows(own, reference)
            plots = [
                Plot("clients", "ttft_ms", "system", title=workload),
                Plot("tokens_per_s", "ttft_ms", "system", "line", workload, log_y=True),
            ]
            overview += _overview_rows(workload, own, rows, reference)
        notes = _unique(note for part in own for note in part.notes)
        notes += _unique(f"{p.system}: {note}" for p in own for note in p.system_notes)
        report.write(workload, rows, folder, plots, notes, _machine(own))
    if overview:
        plots = [Plot("workload", "ttft_ms", "system", title="Mean TTFT")]
        report.write("serving", overview, folder, plots, _METHOD, _machine(parts))


def _load_rows(parts: Sequence[Part], reference: summary.Reference) -> list[dict[str, Any]]:
    rounds = [(part.system, one) for part in parts for one in part.rounds]
    rows = []
    for (system, clients), group in _grouped(rounds, lambda x: (x[0], x[1].clients)).items():
        rows.append(
            {"system": system, "clients": clients} | _figures([one for _, one in group], reference)
        )
    return sorted(rows, key=lambda row: row["clients"])


def _overview_rows(
    workload: str, parts: Sequence[Part], loads: list[dict[str, Any]], reference: summary.Reference
) -> list[dict[str, Any]]:
    rows = [
        {"workload": workload, "system": system, "runs": len(own)}
        | _figures([one for part in own for one in part.rounds], reference)
        for system, own in _grouped(parts, lambda part: part.system).items()
    ]
    best = _best_peer_ttft(rows)
    lightest = _best_peer_ttft([row for row in loads if row["clients"] == loads[0]["clients"]])
    for row in rows:
        del row["ttft_by_round"]  # The rounds had different loads.
        row["vs_peer"] = best and best / row["ttft_ms"]
        curve = [(r["ttft_ms"], r["tokens_per_s"]) for r in loads if r["system"] == row["system"]]
        if lightest and len(curve) > 1:
            row["limit_ms"] = _TTFT_SLACK * lightest
            row["tokens_per_s_at_limit"] = summary.throughput_at(curve, row["limit_ms"])
    return rows


def _restore_rows(parts: Sequence[Part], reference: summary.Reference) -> Iterator[dict[str, Any]]:
    pairs = [
        (part, hit, base)
        for part in parts
        for hit, base in zip(part.rounds[::2], part.rounds[1::2], strict=False)
        if base.case == "gpu"
    ]
    pairs.sort(key=lambda pair: (pair[1].case, pair[1].answers[0].prompt_tokens))
    groups = _grouped(pairs, lambda p: (p[1].case, p[1].answers[0].prompt_tokens, p[0].system))
    for (tier, tokens, system), group in groups.items():
        tokens -= tokens % 16  # The question is always computed.
        kv_bytes = tokens * group[0][0].bytes_per_token
        hits = [hit for _, hit, _ in group]
        sources = summary.sources(hits)
        row = {"tier": tier, "tokens": tokens, "mib": kv_bytes // MIB, "system": system}
        row |= summary.added_time([(hit, base) for _, hit, base in group], kv_bytes)
        if tier == "disk":
            drive = statistics.median(rate for part in parts for rate in part.drive_gb_per_s)
            row["drive_gb_per_s"] = drive
            row["of_drive_pct"] = row["gb_per_s"] and 100 * row["gb_per_s"] / drive
        yield row | {
            "from_tier_pct": sources[f"{tier}_pct"],
            "read_mib_each": sources["read_mib"] / len(hits),
            "answers": summary.agreement([hit.answers[0] for hit in hits], reference),
        }


def _figures(rounds: Sequence[Round], reference: summary.Reference) -> dict[str, Any]:
    answers = summary.agreement([answer for one in rounds for answer in one.answers], reference)
    return summary.latency(rounds) | summary.sources(rounds) | {"answers": answers}


def _best_peer_ttft(rows: Sequence[dict[str, Any]]) -> float | None:
    peers = (row["ttft_ms"] for row in rows if SYSTEMS[_name(row["system"])].is_peer)
    return min(peers, default=None)


def _machine(parts: Sequence[Part]) -> dict[str, Any]:
    """Shows every value where the parts differ, so that a mix of machines or commits is seen."""
    return {
        key: " | ".join(_unique(str(part.machine.get(key)) for part in parts))
        for key in parts[0].machine
    }


def _name(system: str) -> str:
    return system.partition(":")[0]


def _grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
