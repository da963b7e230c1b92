"""Plain vLLM, Strata, LMCache and vLLM's OffloadingConnector, end to end through `vllm serve`.

Each run of a workload on a system is saved under OUT/parts, in place of an earlier one. The report
covers all that is there, so parts can be run one by one, or copied in from elsewhere.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path

from benchmarks import peers, report
from benchmarks.serving import model
from benchmarks.serving.deployment import Deployment, Round
from benchmarks.serving.profiles import PROFILES
from benchmarks.serving.results import Part, write_report
from benchmarks.serving.systems import SYSTEMS, System, parse_system
from benchmarks.serving.workloads import Replay, Workload
from harness import has_gpu
from strata_vllm.config import format_size


def main() -> None:
    options = _parse()
    # Under a time limit too, servers must be stopped and the disk folder removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failures = []
    if not options.report_only:
        for run in range(options.first_run, options.first_run + options.repeats):
            # Rotated, so that no system always meets the drive in the same state.
            turn = run % len(options.systems)
            order = options.systems[turn:] + options.systems[:turn]
            for group in _by_server(options.workloads):
                for systems in [order] if options.side_by_side else [[s] for s in order]:
                    try:
                        _run(group, systems, run, options)
                    except Exception:  # The other parts are still worth having.
                        traceback.print_exc()
                        failures.append(f"{_labels(systems)} in {' or '.join(group)}")
    write_report(options.out)
    if failures:
        sys.exit(f"Failed, so absent or from an earlier run: {'; '.join(failures)}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="gpu" if has_gpu() else "small")
    names = "; ".join(f"{name}: {' '.join(profile)}" for name, profile in PROFILES.items())
    add("--workloads", nargs="+", help=f"default: all of the profile's ({names})")
    add(
        "--systems",
        nargs="+",
        default=[name for name in SYSTEMS if name != "unbounded"],
        help=f"{' '.join(SYSTEMS)}, or with changed settings: offloader:block_size=64,KEY=VALUE",
    )
    add("--chat-trace", type=Path, help="JSON Lines in Mooncake's format, with 512-token blocks")
    add("--agent-trace", type=Path, help="the same")
    add(
        "--side-by-side",
        action=argparse.BooleanOptionalAction,
        default=not has_gpu(),
        help="run all servers at once, in turns. The default unless there is a GPU",
    )
    add("--repeats", type=int, default=1, help="runs of everything, each on fresh servers")
    add("--first-run", type=int, default=0, help="number of the first, to add to earlier runs")
    add("--out", type=Path, help="default: results/serving/PROFILE")
    add("--scratch", type=Path, default=Path(".tools/serving"), help="on the drive to measure")
    add("--peers", type=Path, default=peers.DEFAULT_FOLDER, help="where LMCache is installed")
    add("--server-args", type=shlex.split, default=[], help='as in --server-args="--enforce-eager"')
    add("--report-only", action="store_true", help="run nothing, and report on what OUT holds")
    options = parser.parse_args()
    options.out = options.out or Path("results/serving", options.profile)
    options.scratch = options.scratch.resolve()
    options.traces = {"chat": options.chat_trace, "agent": options.agent_trace}
    try:
        options.systems = [parse_system(s, options.peers.resolve()) for s in options.systems]
    except ValueError as error:
        parser.error(str(error))
    profile = PROFILES[options.profile]
    wanted = options.workloads or list(profile)
    if unknown := set(wanted) - set(profile):
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(profile)}")
    options.workloads = {name: workload for name, workload in profile.items() if name in wanted}
    for workload in options.workloads.values():
        if isinstance(workload, Replay) and not options.report_only:
            path = options.traces[workload.trace]
            if not (path and path.is_file()):
                parser.error(f"give a file as --{workload.trace}-trace, or choose --workloads")
    return options


def _by_server(workloads: dict[str, Workload]) -> list[dict[str, Workload]]:
    groups: dict[object, dict[str, Workload]] = {}
    for name, workload in workloads.items():
        groups.setdefault(workload.budget if workload.shares_server else name, {})[name] = workload
    return list(groups.values())


def _run(
    group: dict[str, Workload], systems: list[System], run: int, options: argparse.Namespace
) -> None:
    """The systems take turns, round by round, so that all meet the machine's same moods."""
    budget, began = next(iter(group.values())).budget, time.monotonic()
    folder = model.build(budget.model, options.scratch)
    if shutil.disk_usage(folder).free < (room := budget.disk * sum(s.caches for s in systems)):
        raise RuntimeError(f"--scratch needs {format_size(room)} free")
    sizes = ", ".join(f"{t} {format_size(getattr(budget, t))}" for t in ("gpu", "dram", "disk"))
    common = [f"Budgets: {sizes}", f"Seeded random Llama: {budget.model}"]
    with contextlib.ExitStack() as running:

        def start(system: System) -> Deployment:
            disk = running.enter_context(tempfile.TemporaryDirectory(dir=options.scratch))
            deployment = Deployment(system, budget, folder, Path(disk), options.server_args)
            return running.enter_context(deployment)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            servers = list(pool.map(start, systems))
        for name, workload in group.items():
            turns = list(zip_longest(*(workload.run(s, options.traces) for s in servers)))
            for server, steps in zip(servers, zip(*turns, strict=True), strict=True):
                Part(
                    name,
                    server.system.label,
                    run,
                    report.machine(),
                    [step for step in steps if isinstance(step, str)] + common,
                    _system_notes(server),
                    budget.model.bytes_per_token,
                    [step for step in steps if isinstance(step, float)],
                    [step for step in steps if isinstance(step, Round)],
                ).save(options.out)
            print(f"{name}, {_labels(systems)}: {time.monotonic() - began:.0f} s", flush=True)
            began = time.monotonic()
            common = [*common, f"On the server that had run {name}"]


def _labels(systems: list[System]) -> str:
    return " ".join(system.label for system in systems)


def _system_notes(server: Deployment) -> list[str]:
    settings = [f"`{server.settings}`"] if server.settings else []
    return [*settings, *server.system.notes()]


if __name__ == "__main__":
    main()
