"""Races Strata, vLLM's OffloadingConnector and LMCache on a scale model of a GPU host.

Each run is saved under OUT, in place of an earlier one with the same conditions and seed. The
report covers all that is there, so the peers need not run again after a change to Strata.
"""

import argparse
import math
import os
import shlex
import shutil
import signal
import sys
from dataclasses import fields, replace
from pathlib import Path

import msgspec

from benchmarks import peers
from benchmarks.scale import systems, workloads
from benchmarks.scale.host import MAX_TOKENS, Host, tokens_in
from benchmarks.scale.race import Race, by_server, default_systems
from benchmarks.scale.workloads import Replay, Workload


def main() -> None:
    os.environ |= {"STRATA_CPU_ENGINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    parser = _parser()
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.repeats)
    try:
        chosen = {} if options.report_only else _workloads(options, seeds)
    except ValueError as error:
        parser.error(str(error))
    # Under a time limit too, servers must be stopped and the disk folder removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folders = (folder.resolve() for folder in (options.out, options.scratch, options.peers))
    race = Race(*folders, options.fill_speed, options.server_args)
    for group in by_server(chosen):
        labels = options.systems or default_systems(group)
        for label in labels:
            if options.sweep and label in systems.NAMES and systems.is_peer(label):
                race.sweep(group, label, options.seed)
        race.race(group, labels, seeds)
    race.report()
    if race.failures:
        sys.exit(f"Failed, so absent or from an earlier run: {'; '.join(race.failures)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    names = list(workloads.catalog(Host(), None, None))
    add("--workloads", nargs="+", choices=names, help="default: all, less traces not given")
    add(
        "--systems",
        nargs="+",
        help=f"{' '.join(systems.NAMES)}, or with changes: strata:layerwise=never,KEY=VALUE",
    )
    add("--agent-trace", type=Path, help="JSON Lines in Mooncake's format, with 512-token blocks")
    add("--chat-trace", type=Path, help="the same")
    add("--trace-start", type=float, default=Replay.start_s, help="in the trace's own seconds")
    add("--load", type=_positive, default=1, help="multiplies each workload's rate of arrivals")
    add("--seconds", type=_positive, help="of timed arrivals, in place of each workload's own")
    add("--seed", type=int, default=0, help="of the first run")
    add("--repeats", type=int, default=1, help="runs, each with the next seed and fresh servers")
    add("--sweep", action="store_true", help="first find each peer's best settings")
    add("--fill-speed", type=_positive, default=3, help="how much faster the host is while filling")
    add("--out", type=Path, default=Path("results/scale"))
    add("--scratch", type=Path, default=Path(".tools/scale"), help="on a drive with O_DIRECT")
    add("--peers", type=Path, default=peers.DEFAULT_FOLDER, help="where LMCache is installed")
    add("--server-args", type=shlex.split, default=[], help='as in --server-args="--seed 1"')
    add("--report-only", action="store_true", help="run nothing, and report on what OUT holds")
    host = parser.add_argument_group("the modelled host")
    for field in fields(Host):
        host.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=field.type if field.name in ("disk_gib", "scale") else _positive,
            default=field.default,
            choices=field.metadata.get("choices"),
            help=f"{field.metadata['help']} (default: {field.default:g})",
        )
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _workloads(options: argparse.Namespace, seeds: range) -> dict[str, Workload]:
    """Raises ValueError now for what would otherwise fail only after minutes."""
    host = Host(**{field.name: getattr(options, field.name) for field in fields(Host)})
    if tokens_in(host.gpu_gib) <= MAX_TOKENS:
        raise ValueError(f"--gpu-gib must hold more than {MAX_TOKENS} tokens, which take 16 GiB")
    if not 0 <= host.disk_gib < math.inf:
        raise ValueError("--disk-gib must be 0 or a positive number")
    if not shutil.which("cc"):
        raise ValueError("the pacing needs a C compiler: `apt install gcc`")
    for label in options.systems or ():
        systems.scaled_system(label, host, options.peers)
    chosen = {}
    for name, workload in workloads.catalog(host, options.agent_trace, options.chat_trace).items():
        lacks_trace = isinstance(workload, Replay) and not workload.path
        if name in options.workloads if options.workloads else not lacks_trace:
            if lacks_trace:
                raise ValueError(f"give a file as --{name}-trace")
            chosen[name] = _adjusted(workload, options)
            _check_requests(name, chosen[name], seeds)
    return chosen


def _adjusted(workload: Workload, options: argparse.Namespace) -> Workload:
    workload = replace(workload, seconds=options.seconds or workload.seconds)
    if isinstance(workload, Replay):
        return replace(workload, speed=workload.speed * options.load, start_s=options.trace_start)
    return replace(workload, per_second=workload.per_second * options.load)


def _check_requests(name: str, workload: Workload, seeds: range) -> None:
    for seed in seeds:
        try:
            requests = workload.requests(seed)
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"--{name}-trace: {error}") from None
        if not requests or requests[-1].arrival_s < workload.lead_in_s:
            raise ValueError(f"no request of {name} is timed with seed {seed}: {workload}")


if __name__ == "__main__":
    main()
