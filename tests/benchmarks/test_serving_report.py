import json
from pathlib import Path

import pytest

from benchmarks.serving import summary
from benchmarks.serving.client import Answer
from benchmarks.serving.deployment import Round
from benchmarks.serving.results import Part, write_report


def timed(
    *ttfts_s: float, case: str = "", clients: int = 1, text: str = "a b", **counts: float
) -> Round:
    answers = [Answer(i, 1032, text, ttft, [0.01]) for i, ttft in enumerate(ttfts_s)]
    zeros = dict.fromkeys(["gpu", "external", "disk", "disk_read", "disk_written"], 0)
    return Round(case, clients, sum(ttfts_s), answers, zeros | {"computed": 10} | counts, 0)


def test_latency_weighs_requests_and_not_rounds() -> None:
    figures = summary.latency([timed(0.1, 0.1, 0.1), timed(0.5)])
    assert figures["ttft_ms"] == pytest.approx(200)
    assert figures["ttft_by_round"] == "100-500"
    assert figures["tokens_per_s"] == pytest.approx(4 * 1032 / 0.8)


def test_a_failed_disk_load_is_no_hit() -> None:
    figures = summary.sources([timed(1, computed=60, gpu=10, external=30, disk=80)])
    assert [figures[f"{x}_pct"] for x in ("hit", "gpu", "dram", "disk")] == [40, 10, 0, 30]


def test_agreement_counts_only_prompts_that_plain_vllm_answered() -> None:
    answers = timed(1, 1, 1, 1).answers
    assert summary.agreement(answers, {0: "a b", 1: "a c", 2: "c b"}) == "1/3 (first token 2)"
    assert summary.agreement(answers, {}) is None


def test_added_time_cancels_drift_and_gives_no_rate_for_noise() -> None:
    pairs = [(timed(base + 0.05), timed(base)) for base in (0.1, 0.9, 0.3)]
    assert summary.added_time(pairs, 10**8)["gb_per_s"] == pytest.approx(2)
    pairs = [(timed(0.5 + added), timed(0.5)) for added in (-0.02, 0.001, 0.02)]
    assert summary.added_time(pairs, 10**8)["gb_per_s"] is None


@pytest.mark.parametrize(("ttft", "expected"), [(5, None), (10, 100), (15, 150), (99, 200)])
def test_throughput_at_a_ttft(ttft: float, expected: float | None) -> None:
    assert summary.throughput_at([(10, 100), (20, 200), (40, 180)], ttft) == expected


def test_parts_merge_and_a_rerun_replaces_its_part(tmp_path: Path) -> None:
    def save(system: str, run: int, one: Round) -> None:
        Part("chat", system, run, {"gpu": "none"}, [], [], 8192, [], [one]).save(tmp_path)

    save("strata", 0, timed(9))
    save("strata", 0, timed(0.1))
    save("strata", 1, timed(0.3))
    save("vllm", 0, timed(0.05))
    save("lmcache", 0, timed(0.8, text="x y"))
    save("offloader:block_size=64", 0, timed(0.4))
    write_report(tmp_path)
    rows = {r["system"]: r for r in json.loads((tmp_path / "serving.json").read_text())["rows"]}
    assert (rows["strata"]["runs"], rows["strata"]["answers"]) == (2, "2/2")
    assert rows["strata"]["vs_peer"] == pytest.approx(2)
    assert rows["lmcache"]["answers"] == "0/1 (first token 0)"
