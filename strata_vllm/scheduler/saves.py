"""Which computed blocks are stored, and their pins in vLLM's pool meanwhile."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from strata_vllm.protocol import Save
from strata_vllm.scheduler.index import Extent
from strata_vllm.scheduler.jobs import OnEnd
from strata_vllm.scheduler.shape import Engine, GpuPool, Group, Sequence
from strata_vllm.scheduler.tiers import Intake, Tiers

# Generated blocks wait on the GPU, at most this long, so that they make one file and not many.
_OPEN_EXTENT_S = 30.0


class _Held(NamedTuple):
    intake: Intake
    # The newest job at the time. Layer-wise loads up to it may be what these blocks rest on.
    after_job: int


class Saves:
    def __init__(self, engine: Engine, gpu: GpuPool, tiers: Tiers) -> None:
        self._engine, self._gpu, self._tiers = engine, gpu, tiers
        self._held: deque[_Held] = deque()
        self.pinned_blocks = 0
        # Of those, the ones bound for DRAM, which come back within milliseconds.
        self.briefly_pinned_blocks = 0
        # Set to hear which request each new extent came from, for KV events.
        self.on_create: Callable[[Extent, Sequence], None] | None = None

    def consider(self, sequence: Sequence, now: float, final: bool, crowded: bool) -> None:
        """Stores what is due of the request's computed blocks. `final` is the last call."""
        if sequence.salt is None:
            return
        tokens = min(sequence.computed_tokens, sequence.store_tokens)
        prompt_end = self._engine.align(min(sequence.prompt_tokens, sequence.store_tokens))
        overdue = now - sequence.stored_at > _OPEN_EXTENT_S
        for group in self._engine.groups:
            if group.offered_only:
                continue
            first = sequence.cursors.get(group.id, 0)
            stop = min(tokens // group.block_tokens, sequence.hashed_blocks(group))
            if not group.dense:
                self._keep_windows(sequence, group, first, stop, final)
                sequence.cursors[group.id] = stop
                continue
            ends_prompt = first < prompt_end // group.block_tokens <= stop
            if not (final or overdue or ends_prompt):
                stop -= (stop - first) % group.extent_blocks
            if stop <= first:
                continue
            held_by_disk = self.pinned_blocks - self.briefly_pinned_blocks
            if crowded and held_by_disk > self._engine.gpu_blocks // 2:
                if final:
                    self._tiers.counts["dropped_blocks", "gpu_pins"] += stop - first
                continue
            self._keep(sequence, group, first, stop)
            sequence.cursors[group.id], sequence.stored_at = stop, now

    def offer_state(self, sequence: Sequence, group: Group, tokens: int, block: int) -> None:
        """vLLM has put the recurrent state after `tokens` in `block`, and leaves it there."""
        position = tokens // group.block_tokens - 1
        usable = tokens == self._engine.align(tokens) and position < sequence.hashed_blocks(group)
        if usable and sequence.salt is not None and tokens <= sequence.store_tokens:
            self._keep(sequence, group, position, position + 1, lambda first, stop: [block])

    def release(self, oldest_unverified_job: int | None) -> None:
        """Sends the saves that rest on no layer-wise load whose outcome is still open."""
        while self._held and (
            oldest_unverified_job is None or self._held[0].after_job < oldest_unverified_job
        ):
            self._tiers.jobs.send(*self._held.popleft().intake)

    def drop_held(self, cause: str) -> None:
        while self._held:
            job, on_end = self._held.popleft().intake
            self._tiers.counts["dropped_blocks", cause] += len(
                job.copy.blocks if isinstance(job, Save) else job.sources
            )
            on_end(False)

    def _keep_windows(
        self, sequence: Sequence, group: Group, first: int, stop: int, final: bool
    ) -> None:
        """Stores just the windows that end where a later request is likely to resume."""
        engine, size = self._engine, group.block_tokens
        prompt = sequence.prompt_tokens
        ends = {prompt - engine.reserved_tokens, prompt, sequence.junction_tokens}
        for end in sorted(engine.align(min(end, sequence.store_tokens)) for end in ends):
            self._keep(sequence, group, max(first, group.first_needed(end)), min(stop, end // size))
        if final:
            end = engine.align(stop * size)
            self._keep(sequence, group, group.first_needed(end), end // size)

    def _keep(
        self,
        sequence: Sequence,
        group: Group,
        first: int,
        stop: int,
        table: Callable[[int, int], list[int]] | None = None,
    ) -> None:
        """Stores those of the blocks [first, stop) that are not stored yet."""
        tiers, index = self._tiers, self._tiers.index
        table = table or (lambda a, b: self._gpu.blocks(sequence.id, group.id, a, b))
        if self._engine.has_neighbours and not sequence.borrowed:
            self._replace_borrowed(sequence, group, first, stop)
        while first < stop:
            spans = list(index.spans(sequence, group, first, stop))
            tiers.use(sequence, [span.extent for span in spans])
            for extent, _, end in spans:
                came_from_disk = end * group.block_tokens > sequence.local_tokens
                if came_from_disk and extent.on_disk and not (extent.incoming or sequence.borrowed):
                    blocks = table(extent.dram_stop, end) if first <= extent.dram_stop < end else []
                    if blocks and all(blocks):
                        self._hold(tiers.promote(extent, blocks, sequence), blocks, sequence)
                first = end
            end, limit = first, min(stop, first + group.extent_blocks)
            while end < limit and not index.find(sequence, group, end):
                end += 1
            if end > first and all(blocks := table(first, end)):
                keys = [sequence.key(group, block) for block in range(first, end)]
                extent = Extent(group, first, keys)
                if self._hold(tiers.create(extent, sequence, blocks), blocks, sequence):
                    if self.on_create:
                        self.on_create(extent, sequence)
                else:
                    tiers.counts["dropped_blocks", "no_room"] += len(blocks)
            first = end

    def _replace_borrowed(self, sequence: Sequence, group: Group, first: int, stop: int) -> None:
        """The request's own blocks can go to the disk, so another connector's make way."""
        for block in range(first, stop):
            if (extent := self._tiers.index.find(sequence, group, block)) and extent.borrowed:
                self._tiers.drop_from_dram(extent)

    def _hold(self, intake: Intake | None, blocks: list[int], sequence: Sequence) -> bool:
        if not intake:
            return False
        intake.job.revisions = sequence.revisions
        on_end = self._pin(blocks, isinstance(intake.job, Save), intake.on_end)
        self._held.append(_Held(Intake(intake.job, on_end), self._tiers.jobs.last_id))
        return True

    def _pin(self, blocks: list[int], briefly: bool, on_end: OnEnd) -> OnEnd:
        self._gpu.pin(blocks)
        self.pinned_blocks += len(blocks)
        self.briefly_pinned_blocks += briefly * len(blocks)

        def unpin(ok: bool) -> None:
            self._gpu.unpin(blocks)
            self.pinned_blocks -= len(blocks)
            self.briefly_pinned_blocks -= briefly * len(blocks)
            on_end(ok)

        return unpin
