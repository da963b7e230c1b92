"""LMCache's own server process, on loopback."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from harness.server import ServerError, free_port

_START_TIMEOUT_S = 180


def lmcache_version(packages: Path) -> str:
    for found in importlib.metadata.distributions(name="lmcache", path=[str(packages), *sys.path]):
        return found.version
    return "unknown"


@contextlib.contextmanager
def lmcache_server(flags: dict[str, Any], env: dict[str, str]) -> Iterator[tuple[int, int]]:
    """Yields the process's id and the port for vLLM. A flag that is True takes no value."""
    port, http_port = free_port(), free_port()
    # Its metrics are a page of the HTTP server. It opens no Prometheus port in this mode.
    flags = flags | {"host": "127.0.0.1", "port": port}
    flags |= {"http-host": "127.0.0.1", "http-port": http_port}
    command = [sys.executable, "-m", "lmcache.cli.main", "server"]
    for name, value in flags.items():
        if value is True:
            command.append(f"--{name}")
        elif value is not False:
            command += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "lmcache.log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | env, stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_healthy(http_port):
                if process.poll() is not None or time.monotonic() > deadline:
                    reason = "LMCache did not start. Has `python -m benchmarks.peers` been run?"
                    raise ServerError(reason, log.read_text(errors="replace"))
                time.sleep(0.2)
            yield process.pid, port
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


def _is_healthy(port: int) -> bool:
    try:
        return httpx.get(f"http://127.0.0.1:{port}/healthcheck", trust_env=False).is_success
    except httpx.TransportError:
        return False
