"""Simulated hit rates of the placements, and what each mechanism buys.

python -m benchmarks.placement CHAT.jsonl.gz AGENT.jsonl.gz [--only table|ablations|synthetic]
"""

import argparse
import contextlib
import gc
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from strata_vllm.cache.policies.flat import FlatPolicy
from strata_vllm.cache.policies.hazard import LruComparison
from strata_vllm.cache.policies.learned import LearnedOrder
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.cache.policies.tiered import TieredPolicy
from strata_vllm.config import GIB, Settings
from strata_vllm.scheduler import loads, prefetch
from strata_vllm.simulator.machine import Machine
from strata_vllm.simulator.replay import Replay
from strata_vllm.simulator.trace import Record, Trace, make_trace, read_lines, read_trace

TOKEN_BYTES = 128 << 10
BLOCK_TOKENS = 512
PLACEMENTS = {"LRU": LruPolicy, "flat": FlatPolicy, "tiered": TieredPolicy}
# Trace, GiB of DRAM, GiB of disk. "4x" starts conversations four times as often, and "/4" divides
# every timestamp by four.
Row = tuple[str, int, int]
TABLE: list[Row] = [
    ("chat", 214, 0),
    ("chat", 64, 500),
    ("chat", 256, 2000),
    ("agent", 256, 0),
    ("agent", 64, 500),
    ("agent", 256, 2000),
    ("agent 4x", 64, 250),
    ("agent 4x", 256, 500),
    ("agent 4x", 256, 2000),
    ("agent /4", 256, 2000),
    ("agent /100", 256, 2000),
]
SCARCE, ROOMY, AGENT = ("chat", 64, 500), ("chat", 256, 2000), ("agent", 256, 2000)
QUEUED, BURSTS = ("agent /4", 256, 2000), ("bursts", 16, 500)
# Followers take what their leader loaded from the GPU's prefix cache, so this row has one.
GPU_GIB = {BURSTS: 32}


AHEAD = property(lambda duel: 1.0, lambda duel, lead: None)


def never(*arguments: object) -> bool:
    return False


def without_order() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for module in (loads, prefetch):
        stack.enter_context(patch.object(module, "response_ratio", lambda waited_s, size: waited_s))
    return stack


# Each is a setting, or a patch, and the rows on which it has work to do.
ABLATIONS: dict[str, tuple[Settings | Callable[[], Any], list[Row]]] = {
    "classes": (lambda: patch.object(LearnedOrder, "_classify", never), [TABLE[0], SCARCE]),
    "LRU first": (
        lambda: patch.object(LruComparison, "lead", AHEAD, create=True),
        [("unique, talks", 40, 0)],
    ),
    "gate": (lambda: patch("strata_vllm.cache.policies.tiered._GATE", 0), [SCARCE]),
    "single copies": (lambda: patch("strata_vllm.cache.policies.tiered._SECOND_COPY", 0), [SCARCE]),
    "demotion": (lambda: patch.object(TieredPolicy, "demotions", lambda policy: ()), [SCARCE]),
    "write-behind": (lambda: patch.object(TieredPolicy, "writes_through", never), [AGENT]),
    "promotion": (lambda: patch.object(TieredPolicy, "promotes", never), [AGENT]),
    "prefetch": (lambda: patch.object(prefetch.Prefetcher, "add", never), [ROOMY, AGENT, QUEUED]),
    "response ratio": (without_order, [ROOMY, AGENT, QUEUED]),
    "coalescing": (Settings(coalesce=False), [BURSTS]),
    "layer-wise": (Settings(layerwise="never"), [ROOMY, AGENT]),
}


def faster(path: Path, factor: int) -> Trace:
    """Conversations start `factor` times as often, and each keeps its own gaps."""
    starts: dict[object, float] = {}
    records = []
    for _, line in read_lines(path):
        row = json.loads(line)
        start = starts.setdefault(row["session_id"], row["timestamp"])
        at = row["timestamp"] - start + start / factor
        records.append(Record(at, row["input_length"], row["hash_ids"]))
    return make_trace(records)


# A made-up workload yields (seconds, block ids). `new(n)` gives n ids that nobody has used.
Prompts = Iterator[tuple[float, list[int]]]
New = Callable[[int], list[int]]
REQUESTS = 4000


def unique(rng: random.Random, new: New) -> Prompts:
    system = new(2)
    return ((i, system + new(rng.randint(1, 30))) for i in range(REQUESTS))


def zipf(rng: random.Random, new: New) -> Prompts:
    documents = [new(rng.randint(4, 40)) for _ in range(1000)]
    picks = rng.choices(documents, [1 / rank for rank in range(1, 1001)], k=REQUESTS)
    return ((i, document + new(1)) for i, document in enumerate(picks))


def scan(rng: random.Random, new: New) -> Prompts:
    documents = [new(20) for _ in range(150)]
    return ((i, documents[i % 150] + new(1)) for i in range(REQUESTS))


def drift(rng: random.Random, new: New) -> Prompts:
    """Only recency matters, which is LRU's best case."""
    documents = [new(rng.randint(4, 40)) for _ in range(REQUESTS)]
    return ((i, documents[i // 4 - int(rng.expovariate(1 / 25))]) for i in range(REQUESTS))


def bursts(rng: random.Random, new: New) -> Prompts:
    documents = [new(64) for _ in range(40)]
    for i in range(REQUESTS // 8):
        document = rng.choice(documents)
        yield from ((4 * i, document + new(1)) for _ in range(8))


def talks(gap: Callable[[random.Random], float]) -> Callable[[random.Random, New], Prompts]:
    def prompts(rng: random.Random, new: New) -> Prompts:
        system = new(1)
        for start in range(0, REQUESTS, 4):
            at, prompt = float(start), system + new(rng.randint(1, 20))
            while True:
                yield at, prompt
                if rng.random() < 0.25:
                    break
                at, prompt = at + gap(rng), prompt + new(rng.randint(1, 4))

    return prompts


def phases(*names: str) -> Callable[[random.Random, New], Prompts]:
    """One workload after another, so that what was learned turns false."""

    def prompts(rng: random.Random, new: New) -> Prompts:
        for number, name in enumerate(names):
            for at, prompt in SYNTHETIC[name](rng, new):
                if at < REQUESTS / 2:
                    yield number * REQUESTS / 2 + at, prompt

    return prompts


SYNTHETIC: dict[str, Callable[[random.Random, New], Prompts]] = {
    "unique": unique,
    "zipf": zipf,
    "scan": scan,
    "drift": drift,
    "bursts": bursts,
    "quick talks": talks(lambda rng: rng.expovariate(1 / 30)),
    "slow talks": talks(lambda rng: rng.lognormvariate(5, 1.5)),
    "timed talks": talks(lambda rng: rng.gauss(120, 5)),
    "scan, talks, drift": phases("scan", "quick talks", "drift"),
    "unique, talks": phases("unique", "quick talks"),
}


def synthetic(name: str, seed: int = 0) -> Trace:
    ids = itertools.count()
    prompts = SYNTHETIC[name](random.Random(seed), lambda n: list(itertools.islice(ids, n)))
    return make_trace(Record(at * 1000, len(p) * BLOCK_TOKENS + 100, p) for at, p in prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chat", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("agent", type=Path, help="a trace with session_id, for scaling its load")
    parser.add_argument("--only", choices=("table", "ablations", "synthetic"))
    arguments = parser.parse_args()

    @cache
    def load(name: str) -> Trace:
        if name in SYNTHETIC:
            return synthetic(name)
        kind, _, factor = name.partition(" ")
        path = getattr(arguments, kind)
        if factor.endswith("x"):
            return faster(path, int(factor[:-1]))
        trace, divisor = read_trace(path), int(factor[1:] or 1)
        requests = [r._replace(arrival_s=r.arrival_s / divisor) for r in trace.requests]
        return replace(trace, requests=requests)

    def run(row: Row, label: str, placement: type[LruPolicy], settings: Settings) -> None:
        name, dram, disk = row
        trace = load(name)
        gc.freeze()
        started = time.process_time()
        machine = Machine(TOKEN_BYTES, dram * GIB, disk * GIB, GPU_GIB.get(row, 0) * GIB)
        replay = Replay(trace, machine, placement, settings)
        result = replay.run()
        extents = replay.planner.cache.extents.values()
        at_risk = sum(extent.disk_bytes for extent in extents if not extent.on_disk)
        print(
            f"| {name} | {dram}/{disk} | {label} | {result.hit_rate:.2%} | {trace.ceiling:.2%} "
            f"| {result.disk_read_bytes / 2**40:.2f} | {result.disk_written_bytes / 2**40:.2f} "
            f"| {result.ttft_mean_s:.2f} | {result.ttft_p50_s:.2f} | {result.ttft_p99_s:.1f} "
            f"| {at_risk / GIB:.0f} | {time.process_time() - started:.0f} |",
            flush=True,
        )

    print(
        "| Trace | DRAM/disk GiB | Policy | Hits | Ceiling | Read TiB | Written TiB "
        "| TTFT mean s | p50 s | p99 s | Only in DRAM GiB | CPU s |\n" + "|---" * 12 + "|"
    )
    rows = {
        "table": TABLE,
        "synthetic": [(name, *size) for name in SYNTHETIC for size in ((64, 0), (32, 128))],
    }
    for part, some in rows.items():
        if arguments.only in (None, part):
            for row, (label, placement) in itertools.product(some, PLACEMENTS.items()):
                run(row, label, placement, Settings())
    if arguments.only in (None, "ablations"):
        for row in dict.fromkeys(row for _, some in ABLATIONS.values() for row in some):
            run(row, "tiered", TieredPolicy, Settings())
            for name, (change, some) in ABLATIONS.items():
                if row in some:
                    is_setting = isinstance(change, Settings)
                    with contextlib.nullcontext() if is_setting else change():
                        run(row, f"no {name}", TieredPolicy, change if is_setting else Settings())


if __name__ == "__main__":
    main()
