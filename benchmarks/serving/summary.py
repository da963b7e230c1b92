"""From timed rounds to the figures in the report."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.serving.client import Answer
from benchmarks.serving.deployment import Round
from strata_vllm.config import MIB

Reference = Mapping[int, str]  # Plain vLLM's text for each prompt.


def latency(rounds: Sequence[Round]) -> dict[str, Any]:
    answers = [answer for one in rounds for answer in one.answers]
    ttfts = [1e3 * answer.ttft_s for answer in answers]
    gaps = [1e3 * gap for answer in answers for gap in answer.gaps_s]
    means = [1e3 * np.mean([answer.ttft_s for answer in one.answers]) for one in rounds]
    seconds = sum(one.seconds for one in rounds)
    return {
        "requests": len(answers),
        "ttft_ms": float(np.mean(ttfts)),
        "ttft_by_round": f"{min(means):.0f}-{max(means):.0f}" if len(rounds) > 1 else None,
        "ttft_p99_ms": float(np.percentile(ttfts, 99)),
        "itl_ms": float(np.mean(gaps)) if gaps else None,
        "itl_p99_ms": float(np.percentile(gaps, 99)) if gaps else None,
        "tokens_per_s": sum(answer.prompt_tokens for answer in answers) / seconds,
    }


def sources(rounds: Sequence[Round]) -> dict[str, Any]:
    """The share of prompt tokens that each tier served, and the disk's traffic."""
    total = {name: sum(one.counts[name] for one in rounds) for name in rounds[0].counts}
    percent = 100 / (total["computed"] + total["gpu"] + total["external"])
    # Tiers are counted at admission, so a failed or repeated load counts there but is no hit.
    disk = min(total["disk"], total["external"])
    return {
        "hit_pct": (total["gpu"] + total["external"]) * percent,
        "gpu_pct": total["gpu"] * percent,
        "dram_pct": (total["external"] - disk) * percent,
        "disk_pct": disk * percent,
        "read_mib": round(total["disk_read"] / MIB),
        "written_mib": round(total["disk_written"] / MIB),
        "on_disk_mib": round(max(one.disk_used for one in rounds) / MIB),
    }


def agreement(answers: Sequence[Answer], reference: Reference) -> str | None:
    """How many answers equal plain vLLM's, and if some differ, how many begin alike."""
    pairs = [(a.text, reference[a.prompt_crc]) for a in answers if a.prompt_crc in reference]
    if not pairs:
        return None
    same = sum(ours == theirs for ours, theirs in pairs)
    begin = sum(ours.split()[:1] == theirs.split()[:1] for ours, theirs in pairs)
    return f"{same}/{len(pairs)}" + (f" (first token {begin})" if same < len(pairs) else "")


def added_time(pairs: Sequence[tuple[Round, Round]], kv_bytes: int) -> dict[str, Any]:
    """Each pair is a hit in some tier and a GPU hit. Pairing cancels the machine's drift."""
    hits, bases = (np.array([pair[i].answers[0].ttft_s for pair in pairs]) for i in (0, 1))
    low, median, high = np.percentile(hits - bases, [25, 50, 75])
    return {
        "repeats": len(pairs),
        "gpu_hit_ms": float(np.median(bases)) * 1e3,
        "added_ms": float(median) * 1e3,
        "quartiles_ms": f"{low * 1e3:.1f} to {high * 1e3:.1f}",
        # A difference that is lost in the noise gives no rate.
        "gb_per_s": kv_bytes / float(median) / 1e9 if low > 0 else None,
    }


def throughput_at(curve: Sequence[tuple[float, float]], ttft: float) -> float | None:
    """The most throughput within `ttft`, on a line through (TTFT, throughput) by rising load."""
    reached = [throughput for latency, throughput in curve if latency <= ttft]
    for (latency, throughput), (next_latency, next_throughput) in itertools.pairwise(curve):
        if latency <= ttft < next_latency:
            share = (ttft - latency) / (next_latency - latency)
            reached.append(throughput + share * (next_throughput - throughput))
    return max(reached, default=None)
