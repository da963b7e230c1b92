"""Chooses which of a request's computed blocks are stored, and cuts them into extents."""

from collections.abc import Callable

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import Extent, Span
from strata_vllm.cache.manager import CacheManager
from strata_vllm.protocol import Counts
from strata_vllm.scheduler.gpu_pool import GpuPool
from strata_vllm.scheduler.request import Request
from strata_vllm.scheduler.save_queue import SaveQueue

# Generated blocks wait on the GPU, at most this long, so that they make one file and not many.
_OPEN_EXTENT_S = 30.0
# A chat template may end a prompt with tokens that the next turn leaves out, such as "<think>".
_REWRITTEN_TOKENS = 8

# Gives the GPU blocks [first, stop) of a request and a cache group, with 0 where there is none.
_BlockTable = Callable[[int, int], list[int]]


def next_checkpoint(engine: EngineConfig, request: Request, fork: int, computed: int) -> int:
    """Where vLLM should next keep a recurrent state, which it does unasked only near the end."""
    before_rewrite = engine.align(request.prompt_tokens - _REWRITTEN_TOKENS)
    rewrite_is_next = fork <= computed < before_rewrite < engine.longest_hit(request.prompt_tokens)
    recurrent = any(group.recurrent for group in engine.groups)
    return before_rewrite if rewrite_is_next and recurrent else fork


class Saver:
    def __init__(
        self,
        engine: EngineConfig,
        gpu: GpuPool,
        cache: CacheManager,
        queue: SaveQueue,
        counts: Counts,
    ) -> None:
        self._engine, self._gpu, self._cache = engine, gpu, cache
        self._queue, self._counts = queue, counts
        # Set to be told which request each new extent came from, for KV events.
        self.on_create: Callable[[Extent, Request], None] = lambda extent, request: None

    def save_computed(self, request: Request, now: float, final: bool) -> None:
        """Stores what is due of the request's computed blocks. `final` marks its last call."""
        if request.weights_digest is None:
            return
        tokens = min(request.computed_tokens, request.max_save_tokens)
        prompt_end = self._engine.align(min(request.prompt_tokens, request.max_save_tokens))
        overdue = now - request.saved_at > _OPEN_EXTENT_S
        for group in self._engine.groups:
            if group.recurrent:
                continue
            first = request.next_to_save.get(group.id, 0)
            stop = min(tokens // group.block_tokens, request.hashed_blocks(group))
            if not group.full_attention:
                self._save_windows(request, group, first, stop, final)
                request.next_to_save[group.id] = stop
                continue
            ends_prompt = first < prompt_end // group.block_tokens <= stop
            if not (final or overdue or ends_prompt):
                stop -= (stop - first) % group.extent_blocks
            if stop <= first:
                continue
            if self._queue.blocks_pinned_by_others(request) > self._engine.gpu_blocks // 2:
                if final:
                    self._counts["dropped_blocks", "gpu_pins"] += stop - first
                continue
            self._save(request, group, first, stop)
            request.next_to_save[group.id], request.saved_at = stop, now

    def save_state(self, request: Request, group: CacheGroup, tokens: int, block: int) -> None:
        """vLLM has put the recurrent state after `tokens` in `block`, and leaves it there."""
        position = tokens // group.block_tokens - 1
        usable = tokens == self._engine.align(tokens) and position < request.hashed_blocks(group)
        if usable and request.weights_digest is not None and tokens <= request.max_save_tokens:
            self._save(request, group, position, position + 1, lambda first, stop: [block])

    def _save_windows(
        self, request: Request, group: CacheGroup, first: int, stop: int, final: bool
    ) -> None:
        """Stores just the windows that end where a later request is likely to resume."""
        engine, size, prompt = self._engine, group.block_tokens, request.prompt_tokens
        ends = (
            request.fork_tokens,
            prompt - _REWRITTEN_TOKENS,
            prompt - engine.reserved_tokens,
            prompt,
        )
        tokens = sorted({engine.align(min(end, request.max_save_tokens)) for end in ends})
        starts = [group.first_needed(end) for end in tokens]
        # Each window starts an extent, since DRAM can take back only an extent's leading blocks.
        for start, end, next_start in zip(starts, tokens, [*starts[1:], stop], strict=True):
            self._save(request, group, max(first, start), min(stop, end // size, next_start))
        if final:
            end = engine.align(stop * size)
            self._save(request, group, group.first_needed(end), end // size)

    def _save(
        self,
        request: Request,
        group: CacheGroup,
        first: int,
        stop: int,
        table: _BlockTable | None = None,
    ) -> None:
        """Stores those of the blocks [first, stop) that are not stored yet."""
        cache, index = self._cache, self._cache.index
        table = table or (lambda first, stop: self._gpu.blocks(request.id, group.id, first, stop))
        if self._engine.has_other_connectors and not request.borrowed:
            # This request's blocks can go to the disk, so they replace another connector's.
            stored = {index.find(request, group, block) for block in range(first, stop)}
            cache.drop_from_dram(extent for extent in stored if extent and extent.borrowed)
        while first < stop:
            spans = list(index.spans(request, group, first, stop))
            cache.touch(request, (span.extent for span in spans))
            for span in spans:
                self._promote(request, span, table)
                first = span.stop
            end, limit = first, min(stop, first + group.extent_blocks)
            while end < limit and not index.find(request, group, end):
                end += 1
            if end > first and all(blocks := table(first, end)):
                if reservation := cache.reserve(request, group, first, end):
                    self._queue.add(request, blocks, reservation)
                    self.on_create(reservation.extent, request)
                else:
                    self._counts["dropped_blocks", "no_room"] += len(blocks)
            first = end

    def _promote(self, request: Request, span: Span, table: _BlockTable) -> None:
        """Copies to DRAM what a disk hit has brought to the GPU."""
        extent, first, stop = span
        if (
            first <= extent.dram_stop < stop
            and stop * extent.group.block_tokens > request.local_tokens
            and extent.on_disk
            and not (extent.incoming or request.borrowed)
            and self._cache.policy.promotes(extent)
            and all(blocks := table(extent.dram_stop, stop))
            and (fill := self._cache.reserve_dram(extent, len(blocks), request))
        ):
            self._queue.add(request, blocks, fill)
