"""vLLM's Ray executor and its Ray backend for data parallelism, on a private Ray node."""

import contextlib
import importlib.util
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from harness import agree
from harness.server import environment, has_only_loopback
from harness.strata import count, settle, wait_until
from tests.engine.rows import (
    BUDGET,
    PROMPT,
    Row,
    assert_keeps_to_the_budget,
    assert_restores,
    store,
)
from tests.engine.test_erasure import PRIVATE, PROMISED_S, clear

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray"),
    pytest.mark.skipif(
        not has_only_loopback(),
        reason="Ray takes work from anyone who reaches it, so run this where there is only "
        "loopback: unshare -rn sh -c 'ip link set lo up && pytest tests/engine/test_ray.py'",
    ),
]

# Without clusters, Ray uses loopback and does not look for the machine's public address.
PRIVATE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def ray_env():
    """The environment of a server that uses the node. As in a cluster, the node starts first."""
    # Or Ray would leave a token in the home folder.
    private = PRIVATE_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    env = environment() | private
    env.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would offer no more devices than it lists
    # The paths of Ray's sockets would be too long under `tmp_path`.
    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "address")
        command = [sys.executable, "-P", Path(__file__).with_name("ray_node.py"), address]
        with subprocess.Popen(command, cwd=folder, env=env) as node:
            try:
                wait_until(lambda: address.exists() and address.read_text())
                yield private | {"RAY_ADDRESS": address.read_text()}
            finally:
                processes = psutil.Process(node.pid).children(recursive=True)
                for process in (node, *processes):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


@pytest.mark.parametrize(
    ("args", "engines"),
    [
        (("-tp", 2, "--distributed-executor-backend", "ray"), 1),
        (("-dp", 2, "--data-parallel-backend", "ray", "--api-server-count", 1), 2),
    ],
    ids=["executor", "data_parallel"],
)
def test_both_tiers_the_budget_and_clear_work_on_ray(tmp_path, llama, ray_env, args, engines):
    row = Row(llama, tmp_path, args, ray_env)

    with row.serve(**BUDGET) as server:
        case = store(server, dp_rank=0)
        assert_restores(server, "dram", case, dp_rank=0)
        assert_keeps_to_the_budget(server, engines)
        settle(server)

    with row.serve(**BUDGET) as server:
        for rank in range(engines):
            assert_restores(server, "disk", case, dp_rank=rank)
        settle(server)
        clear(tmp_path)
        time.sleep(PROMISED_S)
        assert not count(server, "used_bytes")
        for rank in range(engines):
            answer = server.complete(PROMPT, dp_rank=rank, **PRIVATE)
            assert answer.cached_tokens == 0 and agree(answer, case.answer)
    assert not row.files()
