"""Mixed traffic through `vllm serve`, with hang-ups and disk faults, on a cache far too small."""

import argparse
import contextlib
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

import psutil

from benchmarks import report
from harness import Completion, Server, ServerError, models
from harness.strata import FaultyServer, count, flip_bit

MIB = 1 << 20
DRAM_BYTES, DISK_BYTES = 4 * MIB, 12 * MIB
# Of 4 KiB a token: ten times the cache.
DOCUMENTS, DOCUMENT_TOKENS = 80, 512
CLIENTS = 6
TOLERANCE = 1e-3
# Each with how long it lasts. A hang outlasts the deadline of a disk call.
FAULTS = [("slow 0.2", 5), ("hung", 12), ("failing", 2), ("full", 2)]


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


def client(server: FaultyServer, expected: list[Any], seed: int, until: float) -> Counter[str]:
    rng, seen = random.Random(seed), Counter[str]()
    while time.monotonic() < until:
        # Most of the traffic goes to a few documents, which drift.
        hot = int(time.monotonic() / 20) * 2 + rng.randrange(12)
        prompt, answer = expected[
            (hot if rng.random() < 0.7 else rng.getrandbits(16)) % len(expected)
        ]
        try:
            if rng.random() < 0.1:
                server.hang_up(prompt, after=lambda: time.sleep(rng.random() * 0.5))
                seen["hang_ups"] += 1
            else:
                seen["right" if is_right(server.complete(prompt, 4), answer) else "wrong"] += 1
        except ServerError as error:
            print(error, file=sys.stderr)
            seen["failed"] += 1
            break
    return seen


def injure(server: FaultyServer, folder: Path, until: float) -> None:
    rng = random.Random(0)
    while time.monotonic() < until:
        time.sleep(3)
        if rng.random() < 0.04:
            fault, seconds = rng.choice(FAULTS)
            server.fault(fault)
            time.sleep(seconds)
            server.fault("")
        with contextlib.suppress(IndexError, FileNotFoundError):
            path = rng.choice(list(folder.glob("*/*.strata")))
            # Past the version, since a file that claims a newer one is never removed.
            offset = rng.randrange(12, max(13, path.stat().st_size))
            rng.choice([flip_bit, flip_bit, os.truncate, lambda path, _: path.unlink()])(
                path, offset
            )


def sample(server: Server, folder: Path, minute: float) -> dict[str, Any]:
    engine = psutil.Process(server.pid).children(recursive=True)
    sizes = []
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return {
        "minute": round(minute, 1),
        "engine_rss_mib": round(sum(process.memory_info().rss for process in engine) / MIB),
        "threads": sum(process.num_threads() for process in engine),
        "open_files": sum(process.num_fds() for process in engine),
        "folder_mib": sum(sizes) / MIB,
        "dram_hit_tokens": int(count(server, "hit_tokens", tier="dram")),
        "disk_hit_tokens": int(count(server, "hit_tokens", tier="disk")),
        "faults_met": int(count(server, "errors")),
    }


def growth(samples: list[dict[str, Any]], column: str) -> float:
    """From the second quarter of the run, when the caches are full, to the last."""
    quarter = max(1, len(samples) // 4)
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return statistics.median(s[column] for s in late) - statistics.median(s[column] for s in early)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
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
        server = FaultyServer(model, folder, args, dram_size=DRAM_BYTES, disk_size=DISK_BYTES)
        with server, ThreadPoolExecutor(CLIENTS + 1) as pool:
            began = time.monotonic()
            until, samples = began + options.minutes * 60, []
            clients = [
                pool.submit(client, server, expected, seed, until) for seed in range(CLIENTS)
            ]
            faults = pool.submit(injure, server, folder, until)
            while time.monotonic() < until:
                time.sleep(options.minutes * 3)
                samples.append(sample(server, folder, (time.monotonic() - began) / 60))
                print(samples[-1], file=sys.stderr)
            seen = sum((done.result() for done in clients), Counter[str]())
            faults.result()
    limits = {"engine_rss_mib": 32, "threads": 0, "open_files": 4}
    grown = {column: growth(samples, column) for column in limits}
    totals = ", ".join(f"{seen[key]} {key}" for key in ("right", "wrong", "failed", "hang_ups"))
    report.write("soak", samples, options.out, notes=[totals, f"Growth: {grown}"])
    flat = all(grown[column] <= limit for column, limit in limits.items())
    within = all(row["folder_mib"] * MIB <= DISK_BYTES for row in samples)
    return 0 if seen["right"] and not seen["wrong"] + seen["failed"] and flat and within else 1


if __name__ == "__main__":
    sys.exit(main())
