"""Every dashboard and alert query, against a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from harness import Server, models
from harness.server import free_port
from harness.strata import count, settle, strata, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on PATH"),
]

DEPLOY = Path(__file__).parents[2] / "deploy"
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


def exercise(server, cache):
    """Hits from both tiers, evictions from DRAM, and one damaged file."""
    for seed in (1, 2, 3, 3, 1):
        server.complete(models.prompt(400, seed), 1)
        settle(server)
        server.reset_gpu_cache()
    for file in cache.glob("*/*"):
        with file.open("r+b") as data:
            data.seek(-8, 2)
            data.write(b"damaged!")
    server.complete(models.prompt(400, 2), 1)
    wait_until(lambda: count(server, "errors", cause="bad_checksum"))


@pytest.fixture(scope="module")
def api(llama, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    settings = strata(dram_size="3MiB", disk_path=folder / "cache", layerwise="always")
    with (
        Server(llama, settings, ["--block-size", 16]) as server,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as http,
    ):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.url.split("//")[1]]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

        def get(path, **params):
            return http.get(path, params=params).raise_for_status().json()["data"]

        def scraped(query):
            try:
                return get("/query", query=query)["result"]
            except httpx.HTTPError:  # still starting
                return False

        with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
            try:
                wait_until(lambda: scraped("vllm:strata_lookup_tokens_total"))
                exercise(server, folder / "cache")
                wait_until(lambda: scraped('vllm:strata_errors_total{cause="bad_checksum"} > 0'))
                yield get
            finally:
                process.terminate()


def values(api, query):
    query = query.replace("$__rate_interval", "10m").replace("$instance", ".*")
    return [float(series["value"][1]) for series in api("/query", query=query)["result"]]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_the_panel_has_data(api, panel):
    quiet = panel["title"] in ("Queue depth", "Loads saved by coalescing", "Dropped saves")
    for target in panel["targets"]:
        found = values(api, target["expr"])
        assert found and all(map(math.isfinite, found))
        assert quiet or any(found)


def test_the_hit_rate_is_a_share_for_each_tier(api):
    shares = values(api, PANELS[0]["targets"][0]["expr"])
    assert len(shares) == 2 and min(shares) > 0 and sum(shares) < 1


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_the_alert_watches_live_series(api, alert):
    # Without its thresholds, an expression is empty only if a name or a label is wrong.
    assert values(api, re.sub(r"[<>] [\d.]+", "", alert["expr"]))


def test_damage_fires_its_alert_and_no_other(api):
    def firing():
        alerts = api("/alerts")["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}

    wait_until(firing)
    assert firing() == {"StrataDamagedData"}
