"""Each deployment file, through its usual checker."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["hadolint", "Dockerfile"],
        [*COMPOSE, "-f", "deploy/compose.yaml", "config"],
        ["kubernetes-validate", "--strict", "deploy/kubernetes.yaml"],
        ["promtool", "check", "config", "deploy/prometheus/prometheus.yml"],
    ],
    ids=lambda command: command[0],
)
def test_the_checker_passes(command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]} on PATH")
    if command[0] == "docker" and subprocess.run([*COMPOSE, "version"]).returncode:
        pytest.skip("needs Docker's compose plugin")
    env = os.environ | {"MODEL": "org/model", "CACHE_DIR": "/mnt/nvme"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=env, check=True)
