"""Two `vllm serve` on one folder that is far too small, with hang-ups, faults and restarts."""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import report
from harness import Completion, Server, models
from harness.strata import FaultyServer, count, flip_bit

MIB = 1 << 20
DRAM_BYTES, DISK_BYTES = 4 * MIB, 12 * MIB
# Of 4 KiB a token: ten times the cache.
DOCUMENTS, DOCUMENT_TOKENS = 80, 512
CLIENTS_PER_SERVER = 3
TOLERANCE = 1e-3
# Each with how long it lasts. A hang outlasts the deadline of a disk call.
FAULTS = [("slow 0.2", 5), ("hung", 12), ("failing", 2), ("full", 2)]
# A request that takes longer has hung.
MAX_REQUEST_S = 120
# Of one server process between two restarts.
MAX_GROWTH = {"engine_rss_mib": 32, "threads": 0, "open_files": 4}
# A process that has served for less time is still filling its caches.
MIN_MINUTES_FOR_GROWTH = 8


class Replica:
    """A server that can be restarted under its clients."""

    def __init__(self, name: str, server: FaultyServer) -> None:
        self.name, self.server = name, server
        self.is_up, self.restarts = True, 0

    def restart(self, kill: bool) -> None:
        self.is_up = False
        self.restarts += 1
        if kill:
            self.server.kill()
        else:
            self.server.stop()
        self.server.start()
        self.is_up = True


def is_right(answer: Completion, expected: Completion) -> bool:
    """Batching reorders sums, so two tokens that tie within the tolerance may trade places."""
    for got, want, ours, theirs in zip(
        answer.tokens, expected.tokens, answer.logprobs, expected.logprobs, strict=True
    ):
        if abs(ours - theirs) > TOLERANCE:
            return False
        if got != want:
            break
    return True


def client(replica: Replica, expected: list[Any], seed: int, until: float) -> Counter[str]:
    rng, seen, server = random.Random(seed), Counter[str](), replica.server
    while (began := time.monotonic()) < until:
        restarts = replica.restarts
        if not replica.is_up:
            time.sleep(0.2)
            continue
        # Most of the traffic goes to a few documents, which drift. Both servers get the same.
        hot = int(began / 20) * 2 + rng.randrange(12)
        prompt, answer = expected[
            (hot if rng.random() < 0.7 else rng.getrandbits(16)) % len(expected)
        ]
        try:
            if rng.random() < 0.1:
                server.hang_up(prompt, after=lambda: time.sleep(rng.random() * 0.5))
                seen["hang_ups"] += 1
                continue
            completion = server.complete(prompt, len(answer.tokens))
            if len(completion.tokens) != len(answer.tokens):
                raise ValueError(f"an answer is cut short: {completion}")
        except Exception as error:  # a restart closes the HTTP client under its users
            print(replica.name, repr(error)[:100], file=sys.stderr)
            if replica.restarts == restarts:
                print(error, file=sys.stderr)
                seen["failed"] += 1
                break
            seen["cut_by_restart"] += 1
            continue
        seen["right" if is_right(completion, answer) else "wrong"] += 1
        seen["too_slow"] += time.monotonic() - began > MAX_REQUEST_S
    return seen


def damage_files(folder: Path, until: float) -> Counter[str]:
    rng, seen = random.Random(0), Counter[str]()
    while time.monotonic() < until:
        time.sleep(3)
        with contextlib.suppress(IndexError, FileNotFoundError):
            path = rng.choice(list(folder.glob("*/*.strata")))
            offset = rng.randrange(max(1, path.stat().st_size))
            rng.choice([flip_bit, flip_bit, os.truncate, lambda path, _: path.unlink()])(
                path, offset
            )
            seen["damaged_files"] += 1
    return seen


def inject_disk_faults(server: FaultyServer, minutes: float, until: float) -> Counter[str]:
    """A fault is the folder's, so both servers meet it."""
    rng, seen, faults = random.Random(1), Counter[str](), itertools.cycle(FAULTS)
    while time.monotonic() + (pause := rng.uniform(0.5, 1.5) * min(75, minutes * 12)) < until:
        time.sleep(pause)
        fault, seconds = next(faults)
        server.fault(fault)
        time.sleep(seconds)
        server.fault("")
        seen["disk_faults"] += 1
    return seen


def restart_servers(replicas: list[Replica], minutes: float, until: float) -> Counter[str]:
    """Each server is spared for half of the run, so that a leak has time to show."""
    seen, pause = Counter[str](), min(150, minutes * 12)
    for kill in itertools.cycle([True, True, False]):
        if time.monotonic() + pause > until:
            break
        time.sleep(pause)
        replicas[until - time.monotonic() < minutes * 30].restart(kill)
        seen["kills" if kill else "stops"] += 1
    return seen


def folder_bytes(folder: Path) -> int:
    """Counts only files that outlast the listing, since those were all there at once."""
    total = 0
    for path in [*folder.glob("*/*"), *folder.glob("*.*")]:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def sample(replica: Replica, minute: float) -> dict[str, Any] | None:
    """None while the server is being restarted."""
    server, restarts = replica.server, replica.restarts
    if not replica.is_up:
        return None
    try:
        engine = psutil.Process(server.pid).children(recursive=True)
        return {
            "minute": round(minute, 1),
            "server": replica.name,
            "restarts": restarts,
            "engine_rss_mib": round(sum(process.memory_info().rss for process in engine) / MIB),
            "threads": sum(process.num_threads() for process in engine),
            "open_files": sum(process.num_fds() for process in engine),
            "dram_mib": count(server, "used_bytes", tier="dram") / MIB,
            "dram_hit_tokens": int(count(server, "hit_tokens", tier="dram")),
            "disk_hit_tokens": int(count(server, "hit_tokens", tier="disk")),
            "faults_met": int(count(server, "errors")),
            # No injected fault has this cause, so each is an exception in one of Strata's threads.
            "device_errors": int(count(server, "errors", cause="device")),
        }
    except psutil.Error, httpx.HTTPError, RuntimeError, OSError:
        if replica.restarts == restarts:
            print(server.log[-20_000:], file=sys.stderr)
            raise
        return None


def long_lives(samples: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """The samples of each server process that served long enough to show a leak."""
    lives: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for row in samples:
        lives.setdefault((row["server"], row["restarts"]), []).append(row)
    return [
        life
        for life in lives.values()
        if life[-1]["minute"] - life[0]["minute"] >= MIN_MINUTES_FOR_GROWTH
    ]


def growth(samples: list[dict[str, Any]], column: str) -> float:
    """From the second quarter of a process's life, when the caches are full, to the last."""
    quarter = max(1, len(samples) // 4)
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return statistics.median(s[column] for s in late) - statistics.median(s[column] for s in early)


def soak(
    replicas: list[Replica], folder: Path, expected: list[Any], minutes: float
) -> tuple[Counter[str], list[dict[str, Any]], int]:
    """Returns what happened, the servers' samples, and the most that the folder held."""
    began = sampled_at = time.monotonic()
    until, samples, peak_bytes = began + minutes * 60, [], 0
    with ThreadPoolExecutor(CLIENTS_PER_SERVER * len(replicas) + 3) as pool:
        tasks = [
            pool.submit(client, replica, expected, seed, until)
            for seed, replica in enumerate(replicas * CLIENTS_PER_SERVER)
        ]
        tasks.append(pool.submit(damage_files, folder, until))
        tasks.append(pool.submit(inject_disk_faults, replicas[0].server, minutes, until))
        tasks.append(pool.submit(restart_servers, replicas, minutes, until))
        for task in tasks:
            task.add_done_callback(lambda done: done.result())  # logs an exception at once
        while (now := time.monotonic()) < until:
            peak_bytes = max(peak_bytes, folder_bytes(folder))
            if now > sampled_at + min(45, minutes * 3):
                sampled_at = now
                for row in filter(None, (sample(r, (now - began) / 60) for r in replicas)):
                    samples.append(row)
                    print(row, file=sys.stderr)
            time.sleep(0.25)
        return sum((task.result() for task in tasks), Counter[str]()), samples, peak_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, contextlib.ExitStack() as servers:
        model, folder = models.llama(Path(scratch, "model")), Path(scratch, "kv")
        prompts = []
        for seed in range(DOCUMENTS):
            document = models.prompt(DOCUMENT_TOKENS, seed)
            prompts += [[*document, 7], document[:300] + models.prompt(30, seed + DOCUMENTS)]
        print("Taking the right answers from a server with no connector", file=sys.stderr)
        with Server(model) as plain, ThreadPoolExecutor(8) as pool:
            expected = list(
                zip(prompts, pool.map(lambda p: plain.complete(p, 4), prompts), strict=True)
            )

        args = ["--num-gpu-blocks-override", 40, "--max-model-len", 1100]
        # Two servers share the GPU, if there is one.
        args += ["--gpu-memory-utilization", 0.3]
        sizes = {"dram_size": DRAM_BYTES, "disk_size": DISK_BYTES}
        replicas = [
            Replica(name, servers.enter_context(FaultyServer(model, folder, args, **sizes)))
            for name in "AB"
        ]
        seen, samples, peak_bytes = soak(replicas, folder, expected, options.minutes)

    lives = long_lives(samples)
    grown = {c: max(growth(life, c) for life in lives) for c in MAX_GROWTH} if lives else {}
    problems = [f"{seen[key]} {key}" for key in ("wrong", "failed", "too_slow") if seen[key]]
    problems += [f"{column} grew" for column in grown if grown[column] > MAX_GROWTH[column]]
    if peak_bytes > DISK_BYTES:
        problems.append("the folder went over disk_size")
    if any(row["dram_mib"] * MIB > DRAM_BYTES for row in samples):
        problems.append("DRAM went over dram_size")
    if any(row["device_errors"] for row in samples):
        problems.append("a thread raised")
    for tier in ("dram", "disk"):
        if not any(row[f"{tier}_hit_tokens"] for row in samples):
            problems.append(f"no hit came from {tier}")
    notes = [
        ", ".join(f"{seen[key]} {key}" for key in sorted({*seen, "right", "wrong", "failed"})),
        f"The folder held at most {peak_bytes / MIB:.2f} of {DISK_BYTES // MIB} MiB",
        f"Growth: {grown or 'no process served long enough to tell'}",
        f"Problems: {', '.join(problems) or 'none'}",
    ]
    report.write("soak", samples, options.out, notes=notes)
    return 1 if problems or not seen["right"] else 0


if __name__ == "__main__":
    sys.exit(main())
