"""Plays vLLM's part: a queue, a batch of chunked prefills, and a `Planner` beside them."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import numpy as np

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.config import Settings
from strata_vllm.protocol import StepTime
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import Offer, Request
from strata_vllm.simulator.machine import Gpu, Machine, Workers
from strata_vllm.simulator.trace import Trace

_STEP_TOKENS = 8192
# Room for running requests, in the trace's longest prompts, where the prefix cache is smaller.
_RUNNING_PROMPTS = 4
# Once a step's tokens are spent, background loads start only up to this many. A server has no
# such limit by default: it limits their GPU blocks.
_LOADS = 8
# vLLM asks every waiting request each step, and polls while idle. To keep a replay short, only so
# many are put off in a step, and what no request waits for is heard a little late.
_DEFERRED = 4
_POLL_S = 0.05


@dataclass(frozen=True)
class Result:
    hit_rate: float
    hit_tokens: dict[str, int]
    disk_read_bytes: int
    disk_written_bytes: int
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p99_s: float
    # The share of the time that some request was waiting or running.
    busy: float


class Replay:
    """A request ends with its first token, since traces do not identify generated blocks."""

    def __init__(
        self, trace: Trace, machine: Machine, policy: type[LruPolicy], settings: Settings
    ) -> None:
        self._trace, self._tokens_per_s = trace, machine.tokens_per_s
        size = self._block_tokens = trace.block_tokens
        cache_blocks = machine.gpu_size // (machine.token_bytes * size)
        longest = max(len(request.hashes) for request in trace.requests) + 1
        self._engine = EngineConfig(
            [CacheGroup(0, size)],
            alignment_tokens=size,
            gpu_blocks=max(cache_blocks, _RUNNING_PROMPTS * longest, 4 * _STEP_TOKENS // size),
            step_tokens=_STEP_TOKENS,
            prefix_caching=bool(cache_blocks),
            # A trace's block stands for many of vLLM's, of which only the last is recomputed.
            reserved_tokens=0,
        )
        self._gpu, self._workers = (
            Gpu(self._engine.gpu_blocks, cache_blocks),
            Workers(machine, size),
        )
        # Slots that the trace can never fill would only take memory.
        handshake = self._workers.handshake
        handshake.slots = min(handshake.slots, 2 * trace.distinct_blocks + 16 * longest)
        self._now = self._busy_s = 0.0
        self.planner = Planner(
            settings, self._engine, self._gpu, [handshake], lambda: self._now, policy
        )
        self._waiting: deque[Request] = deque()
        self._needs_budget: set[Request] = set()
        self._loading: dict[str, Request] = {}
        self._loaded: list[Request] = []
        self._running: deque[Request] = deque()
        self._hits = Counter({"gpu": 0, "dram": 0, "disk": 0})
        self._ttfts: list[float] = []

    def run(self, on_progress: Callable[[int], object] = lambda finished: None) -> Result:
        requests, arrived = self._trace.requests, 0
        while len(self._ttfts) < len(requests) or self.planner.has_work:
            while arrived < len(requests) and requests[arrived].arrival_s <= self._now:
                _, tokens, hashes = requests[arrived]
                self._waiting.append(Request(hashes, tokens, id=str(arrived)))
                self.planner.on_new_request(self._waiting[-1])
                arrived += 1
            before, live = self._now, arrived > len(self._ttfts)
            self._step(requests[arrived].arrival_s if arrived < len(requests) else inf)
            self._busy_s += live * (self._now - before)
            on_progress(len(self._ttfts))
        p50, p99 = np.percentile(self._ttfts, [50, 99]).tolist()
        return Result(
            hit_rate=self._hits.total() / self._trace.tokens,
            hit_tokens=dict(self._hits),
            disk_read_bytes=int(self.planner.counts["bytes", "disk_read"]),
            disk_written_bytes=int(self.planner.counts["bytes", "disk_write"]),
            ttft_mean_s=float(np.mean(self._ttfts)),
            ttft_p50_s=p50,
            ttft_p99_s=p99,
            busy=self._busy_s / self._now,
        )

    def _step(self, next_arrival: float) -> None:
        planner, workers = self.planner, self._workers
        tokens = self._schedule()
        compute_s = tokens / self._tokens_per_s
        step_end = workers.run(planner.build_plan(), self._now, compute_s)
        if tokens:
            self._now = step_end
        else:
            poll = self._now + _POLL_S
            if planner.jobs or not self._waiting:
                poll = max(poll, workers.next_answer_at)
            event = min(next_arrival, poll, *workers.awaited.values())
            self._now = max(self._now, event) if event < inf else self._now + _POLL_S
        report, loaded = workers.report(self._now)
        if tokens:
            report.steps.append(StepTime(tokens, compute_s))
        self._loaded += [self._loading.pop(name) for name in loaded]
        while self._running and self._running[0].computed_tokens == self._running[0].prompt_tokens:
            self._finish(self._running.popleft())
        planner.update_from_output(report)

    def _schedule(self) -> int:
        """Running requests go first, then loaded ones, then the queue. Returns the step's size."""
        budget = _STEP_TOKENS
        for request in self._running:
            budget -= self._prefill(request, budget)
        self._loaded.sort(key=lambda request: -int(request.id))
        while budget and self._loaded:
            request = self._loaded.pop()
            self.planner.on_run(request, request.prompt_tokens)
            budget -= self._start(request, budget)
        deferred: list[Request] = []
        while self._waiting and len(deferred) < _DEFERRED and self._fits(self._waiting[0]):
            if not budget and len(self._loading) + len(self._loaded) >= _LOADS:
                break
            request = self._waiting.popleft()
            if (tokens := self._try(request, budget)) is None:
                deferred.append(request)
            else:
                budget -= tokens
        self._waiting.extendleft(reversed(deferred))
        return _STEP_TOKENS - budget

    def _fits(self, request: Request) -> bool:
        return len(request.hashes) < self._gpu.num_free_blocks()

    def _try(self, request: Request, budget: int) -> int | None:
        """Admits the request if it can go on, and returns the tokens that it takes of the step."""
        if not budget and request in self._needs_budget:
            return None
        local = self._gpu.cached_blocks(request.hashes) * self._block_tokens
        tokens = request.prompt_tokens
        if not isinstance(offer := self.planner.lookup(request, local, tokens), Offer):
            self.planner.on_not_admitted(request, offer)
            return None
        in_background = offer.tokens and not offer.layerwise
        if not (budget or in_background):
            self.planner.on_not_admitted(request, offer)
            self._needs_budget.add(request)
            return None
        self._needs_budget.discard(request)
        self._gpu.held += len(request.hashes) + 1
        self._hits.update(
            self.planner.update_state_after_alloc(request, offer, tokens, offer.tokens)
        )
        self._hits["gpu"] += local
        if in_background:
            self._loading[request.id] = request
            return 0
        return self._start(request, budget)

    def _start(self, request: Request, budget: int) -> int:
        self._running.append(request)
        request.computed_tokens = min(request.computed_tokens, request.prompt_tokens - 1)
        return self._prefill(request, budget)

    def _prefill(self, request: Request, budget: int) -> int:
        tokens = min(budget, request.prompt_tokens - request.computed_tokens)
        self.planner.on_scheduled(request, request.computed_tokens + tokens)
        if self._engine.prefix_caching:
            self._gpu.cache(request.hashes[: request.computed_tokens // self._block_tokens])
        return tokens

    def _finish(self, request: Request) -> None:
        self.planner.request_finished(request, request.prompt_tokens)
        self._gpu.held -= len(request.hashes) + 1
        self._ttfts.append(self._now - self._trace.requests[int(request.id)].arrival_s)
