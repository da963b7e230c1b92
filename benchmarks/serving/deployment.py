"""One system at work under one budget: its servers, its disk folder and its counters."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from benchmarks.serving import client, host
from benchmarks.serving.prompts import Request, ask
from benchmarks.serving.systems import Budget, System
from harness import Server, has_gpu
from strata_vllm.storage.rates import drive_rates

_BLOCK_TOKENS = 64  # vLLM's default.
_QUIET_S = 0.4
_WARM_UP_TOKENS = 512


@dataclass(frozen=True)
class Round:
    """One timed batch of requests. Rounds of equal `case` and `clients` are repeats."""

    case: str
    clients: int
    seconds: float
    answers: list[client.Answer]
    # Prompt tokens by source, and bytes of disk traffic.
    counts: dict[str, float]
    disk_used: int


class Deployment:
    def __init__(
        self, system: System, budget: Budget, model: Path, disk: Path, args: Sequence[str]
    ) -> None:
        self.system, self.budget, self.disk = system, budget, disk
        self._model, self._args = model, args
        self._running = contextlib.ExitStack()
        self._stored: set[str] = set()
        self._starts = 0
        self.settings = ""

    def __enter__(self) -> Self:
        self._start(self.budget)
        return self

    def __exit__(self, *error: Any) -> None:
        self._running.__exit__(*error)

    def restart(self, **changes: int) -> None:
        """Stops every process and starts anew on the same folder."""
        self.settle()
        self._running.close()
        self._start(replace(self.budget, **changes))

    def store(self, documents: Sequence[str], tokens: int) -> None:
        """Computes the documents that this deployment has not seen, and empties the GPU's cache."""
        if self.system.caches or self.system.lasting_gpu_bytes:
            self.send([ask(name, tokens, "") for name in documents if name not in self._stored])
        self._stored.update(documents)
        self.settle()
        if not self.system.lasting_gpu_bytes:
            self.server.reset_gpu_cache()

    def send(self, requests: Sequence[Request]) -> None:
        """One at a time and untimed."""
        if requests:
            client.send(self.server.url, requests, 1)

    def measure(self, case: str, requests: Sequence[Request], clients: int = 1) -> Round:
        """Times the requests, then waits for the writes that they caused and counts those too."""
        counts = self._counts()
        answers, seconds = client.send(self.server.url, requests, clients)
        used = self.settle(self._traffic()[1] - counts["disk_written"] > 1 << 20)
        counts = {name: total - counts[name] for name, total in self._counts().items()}
        # LMCache names no tier.
        read_tokens = counts["disk_read"] / self.budget.model.bytes_per_token
        counts["disk"] += min(counts.pop("unnamed"), read_tokens)
        return Round(case, clients, seconds, answers, counts, used)

    def settle(self, expect_writes: bool = True) -> int:
        """Waits until nothing more is written, and returns the bytes on disk."""
        state, quiet_s = self._traffic()[1], _QUIET_S if expect_writes else _QUIET_S / 8
        while True:
            time.sleep(quiet_s)
            before, state = state, self._traffic()[1]
            if state - before < 1 << 16:  # The log is written too.
                break
            quiet_s = _QUIET_S
        if quiet_s == _QUIET_S:
            host.drop_from_page_cache(self.disk)
        return host.folder_bytes(self.disk)

    def drive_gb_per_s(self) -> float:
        rates = drive_rates(self.disk)
        if refusal := rates.direct_refusal:
            raise RuntimeError(f"--scratch refuses O_DIRECT ({refusal}), so no disk rate is real")
        return rates.read / 1e9

    def _start(self, budget: Budget) -> None:
        args: list[object] = ["--max-model-len", budget.max_tokens]
        args += ["--kv-cache-memory-bytes", self.system.lasting_gpu_bytes or budget.gpu]
        if not has_gpu():
            # A CPU would run the whole next step before it sends this one's token. A GPU does not.
            args += ["--no-async-scheduling"]
        args += ["--block-size", min(_BLOCK_TOKENS, budget.chunk_tokens)]
        args += ["--disable-uvicorn-access-log", *self._args]
        with contextlib.ExitStack() as running:
            # Peers leave their buffers behind when vLLM kills its engine.
            buffers: set[Path] = set()
            running.callback(lambda: [file.unlink(missing_ok=True) for file in buffers])
            launch = running.enter_context(self.system.launch(budget, self.disk))
            env = launch.env | {"PYTHONHASHSEED": "0"}
            if budget.model_threads:
                env["OMP_NUM_THREADS"] = str(budget.model_threads)
            self.server = Server(self._model, launch.kv_transfer_config, args, env)
            running.enter_context(self.server)
            self._processes = host.family(filter(None, [self.server.pid, launch.helper_pid]))
            buffers |= host.shared_memory_files(self._processes)
            self.system.check(self.server.log)
            if launch.settings and not self.settings:
                self.settings = json.dumps(launch.settings).replace(str(self.disk), "DISK")
            self._warm_up()
            self._running = running.pop_all()

    def _warm_up(self) -> None:
        """A save and a load, so that no timed request compiles a kernel."""
        self._starts += 1
        for _ in range(2):
            self.send([ask(f"warm-up {self._starts}", _WARM_UP_TOKENS, "", output_tokens=4)])
            self.settle()
            self.server.reset_gpu_cache()

    def _traffic(self) -> tuple[int, int]:
        return host.disk_traffic(self._processes)

    def _counts(self) -> dict[str, float]:
        metrics = Counter(self.server.metrics())
        served = "vllm:prompt_tokens_by_source_total{{source={}}}".format
        tier = "vllm:prompt_tokens_cached_by_source_total{{source={}}}".format
        read, written = self._traffic()
        return {
            "computed": metrics[served("local_compute")],
            "gpu": metrics[served("local_cache_hit")],
            "external": metrics[served("external_kv_transfer")],
            "disk": metrics[tier("disk")],
            "unnamed": metrics[tier("external_unspecified")],
            "disk_read": read,
            "disk_written": written,
        }
