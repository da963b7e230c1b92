"""Splits a disk hit between the drive and the GPU, so that their rates add up.

The drive reads the prefix from its end. A helper request computes it from its start, where tokens
are cheapest, and each read that it overtakes is dropped. If the helper gets no time on the GPU,
the load simply reads everything.
"""

from dataclasses import dataclass
from typing import NamedTuple

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.scheduler.costs import CostModel
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.loads import Loads, PendingLoad
from strata_vllm.scheduler.request import DECODING, PREFILLING, WAITING, RequestTable

# While the helper runs, a step takes at most this many times as long as a decode step. Every
# request needs a few steps to be admitted, so longer ones would delay all first tokens.
_LONGEST_STEP = 3
# A prefill of unknown speed is tried only beside a read that lasts for this many decode steps.
_TRIAL_STEPS = 16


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

    def plan_step(self, other_readers: int) -> Helper | None:
        """`other_readers` counts the requests that need the drive and are not loading yet."""
        helper = self.helper
        if helper and not (self._loads.can_split(helper.load) and self._has_room(helper)):
            self.stop()
            helper = None
        if not (reading := self._loads.reading()):
            return None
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
        room = self._spare_blocks() / 2 / self._blocks_per_token()
        max_tokens = self._engine.align(min(load.offer.match.tokens, local + int(room)))
        return Helper(f"strata-helper-{load.job.id}", load, max_tokens, local)

    def _has_room(self, helper: Helper) -> bool:
        """It must neither keep a request waiting for blocks, nor get one preempted."""
        needed = (helper.max_tokens - helper.computed_tokens) * self._blocks_per_token()
        has_slot = len(self._requests) < self._engine.max_num_seqs
        return has_slot and needed <= self._spare_blocks()

    def _spare_blocks(self) -> float:
        requests, groups = self._requests, len(self._engine.groups)
        tokens = sum(r.prompt_tokens - r.computed_tokens for r in requests[PREFILLING])
        if first := next(iter(requests[WAITING]), None):
            tokens += first.prompt_tokens
        needed = tokens * self._blocks_per_token() + groups * len(requests)
        return max(0, self._gpu.num_free_blocks() - needed)

    def _blocks_per_token(self) -> float:
        return sum(1 / group.block_tokens for group in self._engine.groups if group.full_attention)

    def _plan_chunk(self, helper: Helper, readers: int) -> bool:
        """Sets what the helper computes in the next step. False if that is nothing."""
        if not self._costs.knows_prefill:
            return self._plan_trial(helper)
        queued_s = self._costs.backlog_seconds(self._requests[PREFILLING])
        head = self._longest_head(helper, queued_s)
        helper.goal_tokens = head.tokens
        helper.chunk_tokens = self._chunk(helper, head, readers, queued_s) if head.drive_s else 0
        return helper.chunk_tokens > 0

    def _plan_trial(self, helper: Helper) -> bool:
        """A server that has only had hits has timed no prefill. One small chunk gives it one."""
        costs, load = self._costs, helper.load
        read_s = costs.disk_seconds(load.unread_bytes) or 0
        if 0 < _TRIAL_STEPS * costs.decode_step_seconds() < read_s:
            helper.chunk_tokens = self._aligned(2 * costs.tokens_in_decode_step())
            goal = load.offer.local_tokens + helper.chunk_tokens
            helper.goal_tokens = min(goal, helper.max_tokens)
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

    def _chunk(self, helper: Helper, head: _Head, readers: int, queued_s: float) -> int:
        """Each reader gains the time that the drive saves. Each running request loses the GPU's."""
        engine, costs, load = self._engine, self._costs, helper.load
        prefills = len(self._requests[PREFILLING])
        running = prefills + len(self._requests[DECODING])
        gain_s = readers * head.drive_s
        # A decode step only waits for the weights to be read, so a few tokens ride along with it.
        free_tokens = costs.tokens_in_decode_step()
        if gain_s >= running * head.gpu_s:
            return engine.step_tokens if prefills else self._aligned(_LONGEST_STEP * free_tokens)
        # As a miss, the request would have taken the GPU whatever the others lose.
        miss_s = queued_s + costs.recompute_seconds(helper.computed_tokens, load.offer.match.tokens)
        if (costs.disk_seconds(load.unread_bytes) or 0) > miss_s:
            return engine.step_tokens
        attention_s = head.gpu_s - costs.dense_seconds(head.tokens - helper.computed_tokens)
        if not prefills and gain_s >= running * attention_s:
            return engine.align(free_tokens - running)
        return 0

    def _aligned(self, tokens: int) -> int:
        return max(self._engine.align(tokens), self._engine.alignment_tokens)
