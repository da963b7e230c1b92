"""Answers vLLM's questions about a waiting request. Nothing here changes any state."""

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.cache.extent import Span, disk_bytes, total_blocks
from strata_vllm.cache.index import Index, Match
from strata_vllm.config import Settings
from strata_vllm.scheduler import coalescing
from strata_vllm.scheduler.costs import CostModel
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.loads import SPLIT_SLOWNESS, Loads
from strata_vllm.scheduler.polls import WorkerPolls
from strata_vllm.scheduler.request import (
    LOADING,
    POLLING,
    PREFILLING,
    WAITING,
    Offer,
    Request,
    RequestTable,
    Wait,
    WaitForCache,
    WaitForLoad,
    WaitForPoll,
    WaitForPrefill,
    WaitForRoom,
    WaitForWeights,
)
from strata_vllm.scheduler.split import Splitter

# No request waits for another's work, or for room to load, for longer than this.
_MAX_WAIT_S = 60.0


class Lookup:
    def __init__(
        self,
        settings: Settings,
        engine: EngineConfig,
        gpu: GpuPool,
        index: Index,
        requests: RequestTable,
        polls: WorkerPolls,
        loads: Loads,
        costs: CostModel,
        splitter: Splitter,
    ) -> None:
        self._coalesce, self._engine, self._gpu, self._index = settings.coalesce, engine, gpu, index
        self._layerwise = settings.layerwise if engine.can_layerwise else "never"
        self._requests, self._polls, self._loads, self._costs = requests, polls, loads, costs
        self._splitter = splitter

    def may_load_async(self, request: Request) -> bool:
        """True puts it in vLLM's `async_kv_waiting`, where a false positive delays other loads."""
        tokens = request.stored_tokens
        if not (tokens and request.may_load) or self._layerwise == "always":
            return False
        return not all(
            self._gpu.is_cached(
                group.id, request.block_hash(group, tokens // group.block_tokens - 1)
            )
            for group in self._engine.groups
        )

    def answer(
        self, request: Request, local: int, tokens: int, fork_tokens: int, now: float
    ) -> Offer | Wait:
        """What to load, or why to wait. The GPU holds the first `local` of its `tokens`.

        `fork_tokens` is where vLLM has seen the prompt leave a cached one, or 0.
        """
        if request.state is POLLING:
            return WaitForPoll()
        waited_s = now - (request.waiting_since or now)
        may_wait = waited_s < _MAX_WAIT_S
        # vLLM asks about every waiting request in every step, so this comes before any lookup.
        if (wait := request.wait) is not None and self._continues(request, wait, local, may_wait):
            return wait
        miss = Offer(local, Match(local, [], local), fork_tokens=fork_tokens)
        if not request.may_load:
            return miss
        # It waits for one check at a time, so that a stream of them cannot starve it.
        if self._polls.weights_unknown and not isinstance(wait, WaitForWeights):
            return WaitForWeights()
        limit = self._engine.longest_hit(tokens)
        match = self._worth_loading(request, local, limit, now)
        if may_wait and (leader := self._find_leader(request, match)):
            return leader
        if any(span.pending for span in match.spans):
            if waited_s < self._costs.read_timeout_s(local, match.tokens):
                return WaitForCache()
            match = self._worth_loading(request, local, limit, now, ready_only=True)
        offer = Offer(local, match, fork_tokens=self._fork(request, match, fork_tokens))
        if not match.spans:
            return offer
        if self._goes_layerwise(match, tokens):
            return offer._replace(layerwise=True)
        blocks, size = total_blocks(match.spans), disk_bytes(match.spans)
        if self._loads.has_room(request, blocks, from_disk=size > 0):
            return offer
        last_read = next((span for span in reversed(match.spans) if span.disk_blocks), None)
        return WaitForRoom(local, blocks, size, last_read) if may_wait else miss

    def match(self, request: Request, local: int, limit: int, ready_only: bool = False) -> Match:
        if request.weights_digest is None:
            return Match(local, [], local)
        return self._index.match(request, local, limit, ready_only)

    def find_prefill(self, request: Request, match: Match) -> WaitForPrefill | None:
        leaders = self._requests.of(PREFILLING, LOADING) if self._coalesce else ()
        return coalescing.find_leader(self._engine, request, match.tokens, leaders)

    def _continues(self, request: Request, wait: Wait, local: int, may_wait: bool) -> bool:
        """Whether the last lookup's reason to wait surely still holds."""
        if isinstance(wait, WaitForRoom):
            # Look it up again if a prefetch has finished, since loads from DRAM have their own
            # share of GPU blocks, or if its hit on the GPU has changed.
            read = wait.last_read
            return (
                may_wait
                and wait.local_tokens == local
                and read is not None
                and read.stop > read.extent.dram_stop
                and not self._loads.has_room(request, wait.blocks, from_disk=True)
            )
        if isinstance(wait, WaitForLoad):
            return may_wait and wait.leader.state is LOADING
        if isinstance(wait, WaitForPrefill):
            return may_wait and coalescing.will_supply(self._engine, wait)
        return isinstance(wait, WaitForWeights) and request.awaited_poll > self._polls.answered

    def _worth_loading(
        self, request: Request, local: int, limit: int, now: float, ready_only: bool = False
    ) -> Match:
        """The match, cut back to what DRAM holds if the rest is computed sooner than read."""
        match = self.match(request, local, limit, ready_only)
        cold = [span for span in match.spans if span.disk_blocks and span.extent.on_disk]
        # What another request is loading costs this one no read.
        if cold and not self._load_leader(cold):
            warm = min((s.stop - s.disk_blocks) * s.extent.group.block_tokens for s in cold)
            if self._disk_is_slower(request, cold, max(local, warm), match.tokens, now):
                return self.match(request, local, warm, ready_only)
        return match

    def _disk_is_slower(
        self, request: Request, spans: list[Span], start: int, stop: int, now: float
    ) -> bool:
        """Whether reading the spans is a loss against computing the tokens that they hold."""
        costs, size = self._costs, disk_bytes(spans)
        miss_s = costs.recompute_seconds(start, stop)
        if self._splitter.may_help(request, stop - start):
            # A helper takes over whatever the drive's queue holds up, except windows and states.
            fixed = disk_bytes([span for span in spans if not span.extent.group.full_attention])
            return costs.recent_disk_seconds(max(fixed, size // SPLIT_SLOWNESS), now) > miss_s
        # Where there are helpers, they put an idle GPU to better use than a whole recompute would.
        if not request.may_split:
            size += sum(load.unread_bytes for load in self._loads.reading())
            miss_s += costs.backlog_seconds(self._requests[PREFILLING])
        return costs.recent_disk_seconds(size, now) > miss_s

    def _find_leader(self, request: Request, match: Match) -> WaitForLoad | WaitForPrefill | None:
        if leader := self._load_leader(match.spans):
            return WaitForLoad(leader)
        return self.find_prefill(request, match)

    def _load_leader(self, spans: list[Span]) -> Request | None:
        return next(filter(None, map(self._loads.leader_of, spans if self._coalesce else ())), None)

    def _fork(self, request: Request, match: Match, vllm_fork: int) -> int:
        """Where past its hit a hybrid model's request should leave a window or state for others."""
        if match.full_attention_tokens > match.tokens:
            return match.full_attention_tokens
        if self._coalesce and self._engine.is_hybrid and vllm_fork <= match.tokens:
            queued = self._requests.of(WAITING, POLLING)
            return coalescing.next_fork(self._engine, request, match.tokens, queued)
        return vllm_fork

    def _goes_layerwise(self, match: Match, tokens: int) -> bool:
        if self._layerwise != "auto":
            return self._layerwise == "always"
        alone = len(self._requests) == 1
        return self._loads.fits_in_step(match, tokens, alone)
