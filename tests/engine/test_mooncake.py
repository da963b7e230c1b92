"""The documented recipe for DRAM across machines, against Mooncake's real master and client."""

import contextlib
import importlib.util
import json
import re
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from harness import Server, agree, models
from harness.server import free_port, has_only_loopback
from harness.strata import count, settle, wait_until

MOONCAKE = importlib.util.find_spec("mooncake")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not MOONCAKE, reason="needs mooncake-transfer-engine-non-cuda"),
    pytest.mark.skipif(
        not has_only_loopback(),
        reason="Mooncake listens on every interface, so run this where there is only loopback: "
        "unshare -rn sh -c 'ip link set lo up && pytest tests/engine/test_mooncake.py'",
    ),
]


def documented(containing):
    page = (Path(__file__).parents[2] / "docs/replicas.md").read_text()
    (block,) = (b for b in re.findall(r"```json\n(.*?)```", page, re.S) if containing in b)
    return json.loads(block)


@contextlib.contextmanager
def running(program, **flags):
    command = [Path(MOONCAKE.origin).with_name(program), *(f"--{k}={v}" for k, v in flags.items())]
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def store(tmp_path):
    """The servers' environment, and a function that reads one of the master's metrics."""
    port, metrics_port = free_port(), free_port()
    config = documented("standalone-store")
    config |= {"master_server_address": f"127.0.0.1:{port}", "local_buffer_size": "16MB"}
    (tmp_path / "mooncake.json").write_text(json.dumps(config))
    shared = {key: config[key] for key in ("master_server_address", "metadata_server", "protocol")}

    def metric(name):
        text = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False).text
        return float(re.search(rf"^{name} (\S+)", text, re.M)[1])

    master = {"rpc_address": "127.0.0.1", "metrics_host": "127.0.0.1"}
    with running("mooncake_master", rpc_port=port, metrics_port=metrics_port, **master):
        wait_until(lambda: listens(port) and listens(metrics_port))
        client = {"host": "127.0.0.1", "port": free_port(), "global_segment_size": "128MB"}
        with running("mooncake_client", **client, **shared):
            wait_until(lambda: metric("master_total_capacity_bytes"))
            yield {"MOONCAKE_CONFIG_PATH": str(tmp_path / "mooncake.json")}, metric


def test_a_prompt_from_another_server_comes_through_mooncake_and_stays(llama, store, tmp_path):
    env, metric = store
    prompt = models.prompt(20 * 16 + 1)

    def server(name):
        config = documented("MultiConnector")
        ours = config["kv_connector_extra_config"]["connectors"][0]["kv_connector_extra_config"]
        ours |= {"dram_size": "32MiB", "disk_path": tmp_path / name}
        return Server(llama, config, ["--block-size", 16], env)

    with server("first") as first:
        computed = first.complete(prompt)
        assert computed.cached_tokens == 0
        wait_until(lambda: metric("master_key_count") >= 20)
        first.reset_gpu_cache()  # succeeds once the saves have let go of their blocks

    with server("second") as second:
        from_mooncake = second.complete(prompt)
        assert from_mooncake.cached_tokens == 320 and agree(from_mooncake, computed)
        assert count(second, "hit_tokens") == 0
        settle(second)
        second.reset_gpu_cache()
        assert agree(second.complete(prompt), computed)
        assert count(second, "hit_tokens", tier="dram") == 320
        assert count(second, "errors") == 0

    # Mooncake's keys do not cover the weights, so its KV must not outlive it.
    assert not any((tmp_path / "second").glob("*/*.strata"))
    assert any((tmp_path / "first").glob("*/*.strata"))
