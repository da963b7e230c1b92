"""Splits a disk hit between the drive and the GPU, so that their rates add up.

The drive reads the prefix from its end. A helper request computes it from its start, where tokens
are cheapest, and each read that it overtakes is dropped. If the helper gets no time on the GPU,
the load simply reads everything.
"""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.protocol import BASE_MODEL
from strata_vllm.scheduler.costs import LARGE_STEP_TOKENS, CostModel
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.loads import Loads, PendingLoad
from strata_vllm.scheduler.request import DECODING, PREFILLING, WAITING, Request, RequestTable

# While the helper runs, a step takes at most this many times as long as a decode step. Every
# request needs a few steps to be admitted, so longer ones would delay all first tokens.
_LONGEST_STEP = 3
# A prefill of unknown speed is tried only beside a read that lasts for this many decode steps.
_TRIAL_STEPS = 16
# A server's first prefills may include a compilation, so trials go on until this many are timed.
_TRIAL_PREFILLS = 4
# The next request to be admitted is looked for among this many, so that a long queue costs nothing.
_QUEUE_WINDOW = 16


@dataclass(slots=True, eq=False)
class Helper:
    """A request of Strata's own, with the first `max_tokens` of the load's prompt."""

    id: str
    load: PendingLoad
    max_tokens: int
    computed_tokens: int
    # In the next step it computes at most a chunk, and stops at `goal_tokens`.
    chunk_tokens: int = 0
    goal_tokens: int = 0
    # Whether it goes after the requests that were admitted later, and not only the earlier ones.
    goes_last: bool = True

    def stop_tokens(self, start: int, engine: EngineConfig) -> int:
        """How far it may get in the next step, if it has KV for `start` tokens."""
        return max(start, min(self.goal_tokens, engine.align(start + self.chunk_tokens)))


class _Head(NamedTuple):
    """Computing up to `tokens` takes the GPU some time, and saves the drive some."""

    tokens: int
    gpu_s: float
    drive_s: float


class Splitter:
    """Runs one helper at a time, since the GPU would only divide its time between several."""

    def __init__(
        self,
        engine: EngineConfig,
        gpu: GpuPool,
        requests: RequestTable,
        loads: Loads,
        costs: CostModel,
    ) -> None:
        self._engine, self._gpu, self._requests = engine, gpu, requests
        self._loads, self._costs = loads, costs
        self.helper: Helper | None = None

    def may_help(self, request: Request, tokens: int) -> bool:
        """Whether a helper could now compute that many tokens beside a load of the same."""
        return request.may_split and self._fits(request, 2 * self._blocks(tokens))

    def plan_step(self, other_readers: int) -> Helper | None:
        """`other_readers` counts the requests that need the drive and are not loading yet."""
        helper = self.helper
        reading = self._loads.reading()
        if helper and not (
            reading and self._loads.can_split(helper.load) and self._has_room(helper)
        ):
            self.stop()
            helper = None
        readers = len(reading) + other_readers
        if helper and self._plan_chunk(helper, readers):
            return helper
        for load in reading:
            if self._loads.can_split(load) and not (helper and helper.load is load):
                successor = self._new_helper(load)
                if self._has_room(successor) and self._plan_chunk(successor, readers):
                    self.stop()
                    self.helper = successor
                    break
        return self.helper

    def on_scheduled(self, computed_tokens: int, verified: bool) -> int:
        """Returns how many more tokens the load no longer reads.

        The KV is not `verified` while the helper may have hit a layer-wise load that can fail.
        """
        if not (helper := self.helper):
            return 0
        helper.computed_tokens = computed_tokens
        return self._loads.trim(helper.load, helper.id, computed_tokens) if verified else 0

    def stop(self) -> None:
        """The load keeps what was computed. It gets no second helper, which might start over."""
        if self.helper:
            self.helper.load.had_helper, self.helper = True, None

    def _new_helper(self, load: PendingLoad) -> Helper:
        local = load.offer.local_tokens
        # vLLM sets blocks aside for a request's whole prompt, so a full pool shortens it.
        tokens = load.offer.match.tokens - local
        room = int(tokens * self._spare_blocks(load.request) / 2 / self._blocks(tokens))
        max_tokens = self._engine.align(local + min(tokens, room))
        return Helper(f"strata-helper-{load.job.id}", load, max_tokens, local)

    def _has_room(self, helper: Helper) -> bool:
        tokens = helper.max_tokens - helper.computed_tokens
        return self._fits(helper.load.request, self._blocks(tokens))

    def _fits(self, request: Request, blocks: int) -> bool:
        """Its helper must take no blocks, place in the batch or LoRA slot that another needs."""
        requests, ready = self._requests, self._next_in_queue(request)
        running = len(requests[PREFILLING]) + len(requests[DECODING])
        return (
            running + len(ready) < self._engine.max_num_seqs
            and blocks <= self._spare_blocks(request)
            and (
                request.lora_id == BASE_MODEL
                or all(other.lora_id in (BASE_MODEL, request.lora_id) for other in ready)
            )
        )

    def _next_in_queue(self, besides: Request) -> list[Request]:
        """Requests that wait only for vLLM."""
        queued = islice(self._requests[WAITING], _QUEUE_WINDOW)
        return [other for other in queued if other.wait is None and other is not besides]

    def _spare_blocks(self, request: Request) -> int:
        """Beyond what prefills, the next admission and the next block of each decode will take."""
        requests = self._requests
        prefills = [*requests[PREFILLING], *self._next_in_queue(request)[:1]]
        needed = sum(self._blocks(r.prompt_tokens - r.computed_tokens) for r in prefills)
        needed += len(self._engine.groups) * len(requests[DECODING])
        return max(0, self._gpu.num_free_blocks() - needed)

    def _blocks(self, tokens: int) -> int:
        """At most, for a prefill. It keeps windows and states only for its last step."""
        blocks = 0
        for group in self._engine.groups:
            skipped = group.first_needed(max(0, tokens - self._engine.step_tokens))
            blocks += max(0, tokens) // group.block_tokens - skipped + 1
        return blocks

    def _plan_chunk(self, helper: Helper, readers: int) -> bool:
        """Sets what the helper computes in the next step. False if that is nothing."""
        timed = self._costs.timed_prefills
        if timed and self._plan_by_costs(helper, readers):
            return True
        return timed < _TRIAL_PREFILLS and self._plan_trial(helper)

    def _plan_by_costs(self, helper: Helper, readers: int) -> bool:
        queued_s = self._costs.backlog_seconds(self._requests[PREFILLING])
        head = self._longest_head(helper, queued_s)
        helper.goal_tokens = head.tokens
        # As a miss, the request would have taken its turn on the GPU whatever the others lose.
        costs, load = self._costs, helper.load
        miss_s = queued_s + costs.recompute_seconds(helper.computed_tokens, load.offer.match.tokens)
        helper.goes_last = (costs.disk_seconds(load.unread_bytes) or 0) <= miss_s
        has_work = head.tokens > helper.computed_tokens
        helper.chunk_tokens = self._chunk(helper, head, readers) if has_work else 0
        return helper.chunk_tokens > 0

    def _plan_trial(self, helper: Helper) -> bool:
        """A server that has only had hits has timed few prefills. A small chunk gives it one."""
        costs, load = self._costs, helper.load
        read_s = costs.disk_seconds(load.unread_bytes) or 0
        if not 0 < _TRIAL_STEPS * costs.decode_step_seconds() < read_s:
            return False
        helper.chunk_tokens = self._aligned(2 * LARGE_STEP_TOKENS)
        helper.goal_tokens = min(load.offer.local_tokens + helper.chunk_tokens, helper.max_tokens)
        return helper.goal_tokens > helper.computed_tokens

    def _longest_head(self, helper: Helper, queued_s: float) -> _Head:
        """The most that the GPU would have computed before the drive has read the same."""
        load, costs = helper.load, self._costs
        head = _Head(helper.computed_tokens, 0, 0)
        # The drive's last report is about a step old, and the GPU has a step in flight.
        left_s = (costs.disk_seconds(load.unread_bytes) or 0) - 2 * costs.decode_step_seconds()
        for tokens, size in reversed(load.needed_reads):
            gpu_s = costs.recompute_seconds(helper.computed_tokens, tokens)
            if tokens > helper.max_tokens or queued_s + gpu_s >= left_s - head.drive_s:
                break
            head = _Head(tokens, gpu_s, head.drive_s + (costs.disk_seconds(size) or 0))
        return head

    def _chunk(self, helper: Helper, head: _Head, readers: int) -> int:
        """Each reader gains the time that the drive saves. Each running request loses the GPU's."""
        engine, costs = self._engine, self._costs
        prefills = len(self._requests[PREFILLING])
        running = prefills + len(self._requests[DECODING])
        gain_s = readers * head.drive_s
        # A decode step only waits for the weights to be read, so a few tokens ride along with it.
        free_tokens = costs.tokens_in_decode_step()
        # The other half of the step stays for requests that are yet to be admitted.
        most = engine.step_tokens // 2
        if gain_s >= running * head.gpu_s:
            return self._aligned(most if prefills else min(most, _LONGEST_STEP * free_tokens))
        if not helper.goes_last:
            return self._aligned(most)
        attention_s = head.gpu_s - costs.dense_seconds(head.tokens - helper.computed_tokens)
        if not prefills and gain_s >= running * attention_s:
            return engine.align(min(most, free_tokens - running))
        return 0

    def _aligned(self, tokens: int) -> int:
        return max(self._engine.align(tokens), self._engine.alignment_tokens)
