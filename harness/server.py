"""A real `vllm serve` on loopback: on the GPU if there is one, and on the CPU engine if not."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness.completion import Completion, read_stream

_MODEL_NAME = "model"
_POLL_S = 0.1
_STOP_TIMEOUT_S = 30
_REQUEST_TIMEOUT_S = 600
_DAY_S = 86400
# By default vLLM takes the whole GPU, and tests run several servers at once.
_SHARE_OF_A_GPU = ["--kv-cache-memory-bytes", str(256 << 20), "--gpu-memory-utilization", "0.01"]


class ServerError(RuntimeError):
    """A start or a request failed. The message ends with the log's tail; `log` is all of it."""

    def __init__(self, reason: str, log: str) -> None:
        super().__init__(f"{reason}\n{_tail(log)}")
        self.log = log


def on_stand_in() -> bool:
    """Whether this process runs on the stand-in for CUDA's driver in `tests/stand_in`."""
    return "STRATA_STAND_IN" in os.environ


@functools.cache
def has_gpu() -> bool:
    """Whether CUDA is in use, on a GPU or the stand-in. STRATA_CPU_ENGINE=1 always says no."""
    if on_stand_in():
        return True
    if os.environ.get("STRATA_CPU_ENGINE") == "1" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    if shutil.which("nvidia-smi") is None:
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


def on_real_gpu() -> bool:
    return has_gpu() and not on_stand_in()


class Server:
    """`with Server(model) as server:` returns once it serves, and ends its processes on exit.

    `args` and `env` come after the defaults, so they override them. `python` is the interpreter
    of the environment whose vLLM should run.
    """

    def __init__(
        self,
        model: str | Path,
        kv_transfer_config: Mapping[str, Any] | None = None,
        args: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        python: str | Path = sys.executable,
        start_timeout_s: float = 600,
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.start_s = 0.0
        model = Path(model).resolve() if Path(model).exists() else model
        self._command = [str(Path(python).absolute()), "-m", "vllm.entrypoints.cli.main"]
        self._command += ["serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
        self._command += ["--served-model-name", _MODEL_NAME, "--enable-prompt-tokens-details"]
        if _is_float32(Path(model)):
            self._command += ["--dtype", "float32"]  # vLLM would narrow it to 16 bits.
        if on_real_gpu() and "--gpu-memory-utilization" not in args:
            self._command += _SHARE_OF_A_GPU
        if kv_transfer_config is not None:
            self._command += ["--kv-transfer-config", json.dumps(kv_transfer_config, default=str)]
        self._command += [json.dumps(a) if isinstance(a, dict) else str(a) for a in args]
        self._env = environment() | dict(env or {})
        self._start_timeout_s = start_timeout_s
        self._final_log: str | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop()
        if isinstance(error, Exception) and not isinstance(error, ServerError):
            error.add_note(_tail(self.log))

    @property
    def pid(self) -> int:
        """The API server's process. The engine and its workers are its descendants."""
        return self._process.pid

    @property
    def log(self) -> str:
        """All that the server has printed. It stays readable after the server has stopped."""
        if self._final_log is not None:
            return self._final_log
        return (self._folder / "server.log").read_text(errors="replace")

    def start(self) -> Self:
        began = time.monotonic()
        # Outside the checkout, where vLLM would import our `triton_kernels` for its own.
        self._folder = Path(tempfile.mkdtemp(prefix="strata-server-"))
        self._final_log = None
        self._http = httpx.Client(base_url=self.url, timeout=_REQUEST_TIMEOUT_S, trust_env=False)
        with (self._folder / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self._wait_until_healthy(began + self._start_timeout_s)
        except BaseException:
            self.kill()
            raise
        self.start_s = time.monotonic() - began
        return self

    def stop(self) -> None:
        """SIGTERM to the API server, as an operator would send it. Does nothing a second time."""
        if self._final_log is None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT_S)
            self.kill()

    def kill(self) -> None:
        """SIGKILL to all the server's processes at once, as in a crash."""
        if self._final_log is not None:
            return
        # The server leads a process group of its own, which holds orphaned workers too.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        # Workers hold GPU memory and file locks until they are really gone.
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while _group_is_running(self.pid) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._http.close()
        self._final_log = self.log
        shutil.rmtree(self._folder, ignore_errors=True)

    def complete(
        self, prompt: Sequence[int] | str | None, max_tokens: int = 8, **extra: Any
    ) -> Completion:
        """A greedy completion of exactly `max_tokens`. `extra` overrides the request's fields.

        Under data parallelism, `dp_rank=n` picks the engine.
        """
        prompt = prompt if prompt is None or isinstance(prompt, str) else list(prompt)
        body = {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 0}
        return self._stream("/v1/completions", body | extra)

    def chat(self, messages: list[dict[str, Any]], max_tokens: int = 8, **extra: Any) -> Completion:
        """Like `complete`, through the chat template. Images go this way."""
        body = {"messages": messages, "max_tokens": max_tokens, "logprobs": True}
        return self._stream("/v1/chat/completions", body | extra)

    def hang_up(self, prompt: Sequence[int], after: Callable[[], object]) -> None:
        """Sends a request, and closes its connection once `after` has returned."""
        body = {"model": _MODEL_NAME, "prompt": list(prompt), "max_tokens": 500, "ignore_eos": True}
        with self._http.stream("POST", "/v1/completions", json=body | {"stream": True}):
            after()

    def post(self, path: str, body: Any = None, **query: Any) -> Any:
        """Any other endpoint. Returns the reply's JSON, or its text if it is not JSON."""
        reply = self._checked(self._http.post(path, json=body, params=query))
        is_json = reply.content and "json" in reply.headers.get("content-type", "")
        return reply.json() if is_json else reply.text

    def reset_gpu_cache(self, external: bool = False, timeout_s: float = 60) -> None:
        """Empties vLLM's prefix cache, and with `external` the connector's too."""
        deadline = time.monotonic() + timeout_s
        # vLLM refuses while any block is pinned, as it is during a save.
        while not self.post("/reset_prefix_cache", reset_external=external)["success"]:
            if time.monotonic() > deadline:
                raise ServerError(f"blocks were still pinned after {timeout_s} s", self.log)
            time.sleep(_POLL_S)

    def metrics(self) -> dict[str, float]:
        """Each sample summed under `name`, and for each label under `name{label=value}`."""
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(
            self._checked(self._http.get("/metrics")).text
        ):
            for name, labels, value, *_ in family.samples:
                for key in (name, *(f"{name}{{{k}={v}}}" for k, v in labels.items())):
                    totals[key] = totals.get(key, 0.0) + value
        return totals

    def _stream(self, path: str, body: dict[str, Any]) -> Completion:
        defaults = {
            "model": _MODEL_NAME,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"X-data-parallel-rank": str(body.pop("dp_rank"))} if "dp_rank" in body else {}
        sent_at = time.perf_counter()
        try:
            with self._http.stream("POST", path, json=defaults | body, headers=headers) as reply:
                return read_stream(self._checked(reply).iter_lines(), sent_at)
        except (httpx.HTTPError, ValueError) as error:
            raise ServerError(f"{path} failed: {error}", self.log) from error

    def _checked(self, reply: httpx.Response) -> httpx.Response:
        if reply.is_error:
            reason = f"{reply.url.path} answered {reply.status_code}: {reply.read().decode()}"
            raise ServerError(reason, self.log)
        return reply

    def _wait_until_healthy(self, deadline: float) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self._http.get("/health", timeout=5).is_success:
                    return
            if time.monotonic() > deadline:
                raise ServerError(f"no start within {self._start_timeout_s} s", self.log)
            time.sleep(_POLL_S)
        raise ServerError(f"vllm serve exited with status {self._process.returncode}", self.log)


def environment() -> dict[str, str]:
    """For any process that runs vLLM."""
    env = dict(os.environ)
    # Without cached bytecode, every process compiles vLLM, torch and transformers anew.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    # A test process sets this for its own kernels; the CPU engine sets it for itself.
    env.pop("TRITON_INTERPRET", None)
    # The hub's HTTP client overflows on a timeout of more than 24 days.
    if int(env.get("HF_HUB_ETAG_TIMEOUT", 0)) > _DAY_S:
        env["HF_HUB_ETAG_TIMEOUT"] = str(_DAY_S)
    env |= {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONUNBUFFERED": "1",
        # Triton would multiply float32 as TF32, whose error is above the tests' tolerance.
        "TRITON_F32_DEFAULT": "ieee",
    }
    if not on_real_gpu():
        env["STRATA_CPU_ENGINE"] = "1"
        # A forked engine does not import everything a second time.
        env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        # Idle OpenMP threads would spin, on cores that other ranks and the connector need.
        env["OMP_WAIT_POLICY"] = "PASSIVE"
        # Freed tensors are reused, as on a GPU. Faulting in fresh ones is slow and uneven.
        env["MALLOC_MMAP_MAX_"] = "0"
        env["MALLOC_TRIM_THRESHOLD_"] = str(1 << 30)
    return env


def _is_float32(model: Path) -> bool:
    config = model / "config.json"
    return config.exists() and json.loads(config.read_text()).get("dtype") == "float32"


def has_only_loopback() -> bool:
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _group_is_running(group: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _tail(log: str, lines: int = 120) -> str:
    return "\n".join(["--- the end of the server's log ---", *log.splitlines()[-lines:]])
