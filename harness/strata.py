"""Strata on a harness server: its config, and what its metrics say."""

import time
from collections.abc import Callable
from typing import Any

from harness.server import Server


def strata(**settings: Any) -> dict[str, Any]:
    """A `--kv-transfer-config` with these settings."""
    config: dict[str, Any] = {"kv_connector": "StrataConnector", "kv_role": "kv_both"}
    return config | ({"kv_connector_extra_config": settings} if settings else {})


def count(server: Server, name: str, **label: str) -> float:
    """A Strata counter or gauge, as in `count(server, "hit_tokens", tier="disk")`."""
    metrics, suffix = server.metrics(), "".join(f"{{{k}={v}}}" for k, v in label.items())
    counter = f"vllm:strata_{name}_total{suffix}"
    return metrics[counter if counter in metrics else f"vllm:strata_{name}{suffix}"]


def wait_until(condition: Callable[[], object], timeout_s: float = 60) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {timeout_s} s")
        time.sleep(0.02)


def settle(server: Server) -> None:
    """Returns once no save or write is in flight."""
    wait_until(lambda: not count(server, "queue_depth", queue="jobs"))
