"""The log line, and that the source, the dashboard, the alerts and the docs use the same names."""

import re
from pathlib import Path

import pytest
from prometheus_client import Counter

from strata_vllm.metrics import METRICS, Stats

ROOT = Path(__file__).parent.parent
EXPORTED = {
    f"vllm:strata_{name}" + "_total" * (metric.kind is Counter): metric
    for name, metric in METRICS.items()
}
WATCHERS = ["deploy/grafana/dashboard.json", "deploy/prometheus/alerts.yml", "docs/metrics.md"]


def named(text):
    return set(re.findall(r"vllm:strata_\w+", text))


def test_only_metrics_that_exist_are_named():
    for path in [*map(ROOT.joinpath, WATCHERS), ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert named(path.read_text()) <= EXPORTED.keys(), path


def test_the_dashboard_shows_every_metric():
    assert named((ROOT / WATCHERS[0]).read_text()) == EXPORTED.keys()


def test_alerts_select_causes_that_exist():
    selectors = re.findall(r'(vllm:\w+)\{\s*cause=~"(.*?)"', (ROOT / WATCHERS[1]).read_text())
    assert selectors
    for name, causes in selectors:
        assert set(causes.split("|")) <= set(EXPORTED[name].values)


@pytest.mark.parametrize("name", EXPORTED)
def test_the_docs_list_the_metric_and_its_label_values(name):
    docs = (ROOT / "docs/metrics.md").read_text()
    assert f"| `{name}` |" in docs
    assert [value for value in EXPORTED[name].values if value and f"`{value}`" not in docs] == []


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("errors", r"(?:\.fault|Damaged|_take_out)\(\s*"),
        ("dropped_blocks", r'(?:"dropped_blocks", |drop_held\()'),
    ],
)
def test_every_cause_in_the_source_is_exported_from_the_start(name, before):
    """Prometheus sees no rise in a series that first appears at 1."""
    served = (path for path in ROOT.glob("strata_vllm/**/*.py") if path.parent.name != "cli")
    source = "".join(path.read_text() for path in served)
    causes = set(re.findall(before + r'"(\w+)"', source))
    assert causes and causes <= set(METRICS[name].values)


def test_the_log_line_sums_counters_keeps_the_last_level_and_gives_ratios():
    def step(used):
        return Stats(
            {
                "lookup_tokens": {"": 100},
                "hit_tokens": {"dram": 25, "disk": 0},
                "bytes": {"disk_read": 3e9},
                "seconds": {"disk_read": 2.0},
                "used_bytes": {"dram": used, "disk": 0},
                "capacity_bytes": {"dram": 400, "disk": 0},
            }
        )

    assert step(300).aggregate(step(100)).reduce() == {
        "strata_lookup_tokens": 200,
        "strata_dram_hit_tokens": 50,
        "strata_dram_hit_percent": 25,
        "strata_disk_read_bytes": 6_000_000_000,
        "strata_disk_read_gb_per_s": 1.5,
        "strata_dram_full_percent": 25,
    }
