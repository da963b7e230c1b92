"""What is asked of a server. Other systems take their turns wherever a workload yields."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from benchmarks.serving import traces
from benchmarks.serving.deployment import Deployment, Round
from benchmarks.serving.prompts import Request, ask, questions, text
from benchmarks.serving.systems import Budget
from strata_vllm.config import format_size
from strata_vllm.simulator.trace import read_trace

_OUTPUT_TOKENS = 4
_RESTART_ROUND = 8
# Timed rounds, notes for the report, and the drive's own rate in GB/s.
Steps = Iterator[Round | str | float]


@dataclass(frozen=True)
class Workload:
    budget: Budget
    # Whether it may follow another on one server. All systems then have the same past.
    shares_server: ClassVar = False

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        raise NotImplementedError

    def library(self, tokens: int, size: float) -> list[str]:
        """The names of documents that take `size` bytes of KV together."""
        count = round(size / self.budget.model.bytes_per_token / tokens)
        return [f"document {tokens} {number}" for number in range(count)]


@dataclass(frozen=True)
class Documents(Workload):
    tokens: int
    clients: tuple[int, ...]
    requests: int
    repeats: int
    shares_server = True

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        library = self.library(self.tokens, 4 * self.budget.dram)
        yield (
            f"Questions on {len(library)} documents of {self.tokens} tokens (4x DRAM), each "
            "computed once before and all equally popular"
        )
        server.store(library, self.tokens)
        for repeat in range(self.repeats):
            for clients in self.clients:
                seed = f"documents {repeat} {clients}"
                asked = questions(library, self.tokens, self.requests, seed, _OUTPUT_TOKENS)
                yield server.measure("", asked, clients)


@dataclass(frozen=True)
class Burst(Workload):
    tokens: int
    requests: int
    repeats: int
    shares_server = True

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        library = self.library(self.tokens, 4 * self.budget.dram)
        yield (
            f"{self.requests} questions at once on one of {len(library)} stored documents of "
            f"{self.tokens} tokens (4x DRAM), which the GPU does not hold"
        )
        for name in random.Random(0).sample(library, self.repeats):
            server.store(library, self.tokens)
            asked = questions([name], self.tokens, self.requests, name, _OUTPUT_TOKENS)
            yield server.measure("", asked, self.requests)


@dataclass(frozen=True)
class Unique(Workload):
    tokens: int
    clients: int
    requests: int
    repeats: int
    output_tokens: int
    shares_server = True

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        yield f"Nothing to reuse: {self.tokens} tokens in and {self.output_tokens} out"
        for repeat in range(self.repeats):
            prompts = [text(f"unique {repeat} {i}", self.tokens) for i in range(self.requests)]
            asked = [Request(prompt, self.output_tokens) for prompt in prompts]
            yield server.measure("", asked, self.clients)


@dataclass(frozen=True)
class Replay(Workload):
    trace: str
    block_tokens: int
    load: int
    requests: int
    clients: tuple[int, ...]
    output_tokens: int = 1
    # For each number of clients.
    slices: int = 2

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        path = trace_paths[self.trace]
        trace = read_trace(path)
        turns = traces.sample(trace, self.requests, self.load)
        part = traces.part(trace, turns)
        asked = [
            request._replace(prompt=request.prompt[: self.budget.max_tokens - self.output_tokens])
            for request in traces.to_requests(trace, turns, self.block_tokens, self.output_tokens)
        ]
        size = part.distinct_blocks * self.block_tokens * self.budget.model.bytes_per_token
        yield (
            f"{len(asked)} requests of {path.name}: whole conversations, started {self.load}x "
            f"sooner, in order but not at the trace's pace. A block of {trace.block_tokens} tokens "
            f"becomes {self.block_tokens}, and an answer has {self.output_tokens}. The working set "
            f"is {format_size(size)}; a cache with no limit would hit {part.ceiling:.0%} "
            f"({trace.ceiling:.0%} in the whole trace). An untimed fifth warms the cache, then "
            "the numbers of clients take turns, slice by slice"
        )
        loads, warm = self.slices * self.clients, len(asked) // 5
        step = math.ceil((len(asked) - warm) / len(loads))
        server.send(asked[:warm])
        server.settle()
        for start, clients in zip(range(warm, len(asked), step), loads, strict=False):
            yield server.measure("", asked[start : start + step], clients)


@dataclass(frozen=True)
class Restart(Workload):
    tokens: int
    requests: int

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        library = self.library(self.tokens, 1.5 * self.budget.disk)
        yield (
            f"{len(library)} documents of {self.tokens} tokens (1.5x the disk) with Zipf's "
            f"popularity. Each is computed and {self.requests} questions are asked; then every "
            f"process is restarted, and {self.requests} more are timed"
        )
        ranks = random.Random(0).sample(range(1, len(library) + 1), len(library))
        before, after = (
            questions(
                library, self.tokens, self.requests, seed, _OUTPUT_TOKENS, [1 / r for r in ranks]
            )
            for seed in ("before", "after")
        )
        server.store(library, self.tokens)
        if server.system.caches:  # Plain vLLM keeps nothing, so it is as good as restarted.
            server.send(before)
            server.restart()
        for start in range(0, len(after), _RESTART_ROUND):
            yield server.measure("", after[start : start + _RESTART_ROUND])


@dataclass(frozen=True)
class Restore(Workload):
    lengths: tuple[int, ...]
    repeats: int

    def run(self, server: Deployment, trace_paths: Mapping[str, Path]) -> Steps:
        yield (
            "TTFT of a hit in a tier, less that of a GPU hit on the same document just after: "
            "median and quartiles. A load that overlaps compute can beat the drive's own rate. "
            "For disk hits, the peers' DRAM is emptied and Strata is restarted with none"
        )
        asked = [
            [ask(f"restore {tokens}", tokens, str(repeat)) for repeat in range(self.repeats + 1)]
            for tokens in self.lengths
        ]
        if not server.system.caches:  # Its answers are still needed for comparison.
            yield server.measure("reference", [request for row in asked for request in row])
            return
        for first, *_ in asked:
            server.send([first])
            server.settle()
        for tier in ("dram", "disk"):
            empty_dram = tier == "disk" and server.system.reset_keeps_disk
            if tier == "disk" and not empty_dram:
                server.restart(dram=0)
            for row in asked:
                for repeat, request in enumerate(row):
                    server.server.reset_gpu_cache(external=empty_dram)
                    pair = [server.measure(case, [request]) for case in (tier, "gpu")]
                    if repeat:  # The first pays for whatever is set up lazily.
                        yield from pair
                    if tier == "disk" and not repeat % 4:
                        yield server.drive_gb_per_s()
