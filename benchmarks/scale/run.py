"""Runs workloads on one paced server."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks import report
from benchmarks.scale import gpu
from benchmarks.scale.host import Host, tokens_in
from benchmarks.scale.pacing import BIN_S, Ledger, Work
from benchmarks.scale.results import Part
from benchmarks.scale.workloads import Workload
from benchmarks.serving import host as os_counters
from benchmarks.serving import model
from benchmarks.serving.deployment import Deployment
from benchmarks.serving.prompts import Request
from benchmarks.serving.systems import System
from strata_vllm.config import GIB, MIB

_HERE = Path(__file__).resolve().parent
_SERVER_ARGS = [
    f"--worker-cls={__package__}.server.worker.PacedWorker",
    "--async-scheduling",
    # vLLM's defaults on an H100.
    "--max-num-batched-tokens=8192",
    "--max-num-seqs=1024",
    # The first and the last token still go at once. Streaming each would take a core.
    "--stream-interval=16",
]
# The end of the fill runs at the host's own pace, for a system that learns its rates.
_TRUE_PACE_TOKENS = 200_000


def run(
    workloads: Mapping[str, Workload],
    system: System,
    seed: int,
    scratch: Path,
    fill_speed: float,
    server_args: Sequence[str],
) -> Iterator[Part]:
    """The workloads have one `server_key`."""
    first = next(iter(workloads.values()))
    host, budget = first.host, first.host.budget()
    weights, args = model.build(budget.model, scratch), [*_SERVER_ARGS, *server_args]
    with (
        tempfile.TemporaryDirectory(dir=scratch) as disk,
        _paced_environment(host) as ledger,
        Deployment(system, budget, weights, Path(disk), args) as server,
    ):
        _fill(server, ledger, host, first.fill(seed), fill_speed)
        for number, (name, workload) in enumerate(workloads.items()):
            yield _measure(server, ledger, name, workload, seed, list(workloads)[:number])


@contextlib.contextmanager
def _paced_environment(host: Host) -> Iterator[Ledger]:
    """Every process that starts within this is on the modelled host."""
    with tempfile.TemporaryDirectory(prefix="scale-model-") as folder:
        # The checkout cannot go on the path: vLLM would import its `triton_kernels`.
        Path(folder, "benchmarks").symlink_to(_HERE.parent)
        Path(folder, "sitecustomize.py").symlink_to(_HERE / "server/sitecustomize.py")
        ledger = Ledger.create(Path(folder), host.rates())
        with patch.dict(os.environ, ledger.environment() | {"PYTHONPATH": folder}):
            yield ledger


def _fill(
    server: Deployment, ledger: Ledger, host: Host, prompts: list[list[int]], speed: float
) -> None:
    """One prompt at a time, with the GPU, the link and the drive all faster by `speed`."""
    if not server.system.caches:
        prompts = _split_off(prompts, 2 * tokens_in(host.gpu_gib))[1]
    for part, speed_up in zip(_split_off(prompts, _TRUE_PACE_TOKENS), (speed, 1), strict=True):
        ledger.set_rates(host.rates(speed_up))
        server.send([Request(prompt, 1) for prompt in part])
    server.settle()


def _split_off(prompts: list[list[int]], tokens: int) -> tuple[list[list[int]], list[list[int]]]:
    """The last prompts that have this many tokens together, after all the others."""
    at = len(prompts)
    while at and tokens > 0:
        at -= 1
        tokens -= len(prompts[at])
    return prompts[:at], prompts[at:]


def _measure(
    server: Deployment, ledger: Ledger, name: str, workload: Workload, seed: int, after: list[str]
) -> Part:
    requests = workload.requests(seed)
    if workload.restarts:
        server.restart()
    if workload.empties_gpu:
        server.server.reset_gpu_cache()
    ledger.clear_timeline()
    began, cpu_before = time.monotonic(), _cpu_seconds()
    try:
        measured = server.measure("", requests, clients=len(requests))
    except RuntimeError as error:
        error.add_note(server.server.log[-8000:])
        raise
    ended, cpu_after = time.monotonic(), _cpu_seconds()
    all_s, own_s = (now - before for now, before in zip(cpu_after, cpu_before, strict=True))
    cores_s = (ended - began) * psutil.cpu_count()
    host, busy = workload.host, ledger.timeline(began, ended)
    done = {work: float(busy[work].sum()) * BIN_S * rate for work, rate in host.rates().items()}
    _check_pacing(done, measured.counts)

    start = began + workload.lead_in_s
    stop = max(start + workload.seconds, began + requests[0].arrival_s + measured.seconds)
    timed = [
        answer
        for answer, request in zip(measured.answers, requests, strict=True)
        if request.arrival_s >= workload.lead_in_s
    ]
    return Part(
        workload=name,
        conditions=conditions(workload),
        system=server.system.label,
        seed=seed,
        machine=report.machine(),
        settings=server.settings,
        after=after,
        seconds=workload.seconds,
        round=replace(measured, answers=timed),
        read_gib=done[Work.DISK_READ] * host.scale / GIB,
        written_gib=done[Work.DISK_WRITE] * host.scale / GIB,
        timeline={
            work.name.lower(): shares.round(3).tolist()
            for work, shares in ledger.timeline(start, stop + BIN_S).items()
        },
        own_cpu=own_s / cores_s,
        other_cpu=max(0, all_s - own_s) / cores_s,
    )


def conditions(workload: Workload) -> str:
    """All that must be equal for two runs to be compared, apart from the seed."""
    steps = "/".join(f"{1e3 * gpu.step_seconds([step]):.1f}" for step in [(20_480, 1), (0, 8192)])
    return (
        f"{workload}, for {workload.seconds:g} s. Host: {workload.host}. An H100's decode at 20K "
        f"and prefill of 8K take {steps} ms"
    )


def _cpu_seconds() -> tuple[float, float]:
    """What the whole machine has spent so far, and what this benchmark's processes have."""
    times, own_s = psutil.cpu_times(), 0.0
    for process in os_counters.family([os.getpid()]):
        with contextlib.suppress(psutil.Error):
            own_s += sum(process.cpu_times()[:2])
    return times.user + times.nice + times.system + times.steal, own_s


def _check_pacing(done: Mapping[Work, float], counts: Mapping[str, float]) -> None:
    """Raises if a system has got around the modelled drive, say by io_uring, or around the link."""
    if counts["disk_read"] > 1.1 * done[Work.DISK_READ] + 256 * MIB:
        raise RuntimeError("the server has read from the drive in a way that is not paced")
    if counts["external"] and not done[Work.TO_GPU]:
        raise RuntimeError("the server has copied to the GPU in a way that is not paced")
