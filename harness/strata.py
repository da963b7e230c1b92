"""Strata on a harness server: its config, and what its metrics say."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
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


class FaultyServer(Server):
    """Strata on `folder`, whose disk does as `fault` says: slow SECONDS, hung, failing or full.

    "rate BYTES_PER_S" paces it, and ", split HEAD CHUNK" after that fixes the tokens that a helper
    computes. With the fault "long steps" the disk is healthy, and each step takes long.
    """

    def __init__(
        self, model: Path, folder: Path, args: Sequence[object] = (), **settings: Any
    ) -> None:
        self._control = folder.with_suffix(".fault")
        self.fault("")
        config = strata(disk_path=folder, io="posix", **settings)
        plugins = str(Path(__file__).parent / "plugins")
        paths = os.pathsep.join(filter(None, [plugins, os.environ.get("PYTHONPATH")]))
        env = {"PYTHONPATH": paths, "STRATA_FAULT_FILE": str(self._control)}
        super().__init__(model, config | {"kv_connector_module_path": "strata_faults"}, args, env)

    def fault(self, fault: str) -> None:
        self._control.write_text(fault)


def flip_bit(path: Path, offset: int) -> None:
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 0x40]), offset)
