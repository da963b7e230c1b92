"""The `tiered` placement: learned ranks, and a second copy only while space is cheap."""

from collections.abc import Iterator

from strata_vllm.protocol import Counts, Write
from strata_vllm.scheduler.index import Extent, Index
from strata_vllm.scheduler.jobs import Jobs, OnEnd
from strata_vllm.scheduler.learned import Learned
from strata_vllm.scheduler.policy import DISK, DRAM, Run
from strata_vllm.scheduler.shape import Engine, Sequence
from strata_vllm.scheduler.tiers import Intake, Room, Tiers, awaits_write

# A full disk takes an extent only if it is worth this many times what it would evict.
_GATE = 1.5
# Space is cheap for an extent that is worth this many times what the disk is losing.
_CHEAP = 64
# This share of DRAM, or two steps' blocks, is kept free or ready to leave, so that no save waits
# for a write. Those are second copies, so they take at most this share of both tiers.
_READY_SHARE = 1 / 64
_HISTORY_BYTES_PER_BLOCK = 40
_LEAST_HISTORY_BYTES = 16 << 20


class Tiered(Tiers):
    policy: Learned

    def __init__(
        self, index: Index, jobs: Jobs, counts: Counts, room: Room, engine: Engine
    ) -> None:
        super().__init__(index, jobs, counts, room, engine)
        group = min(engine.groups, key=lambda group: (not group.dense, group.block_tokens))
        blocks = room.slots + room.disk_bytes // group.disk_block_bytes
        self.policy = Learned(
            group.block_tokens // group.hashes_per_block,
            blocks * group.block_tokens // max(1, sum(group.dense for group in engine.groups)),
            max(_LEAST_HISTORY_BYTES, blocks * _HISTORY_BYTES_PER_BLOCK),
        )
        # The value of the disk's worst, averaged over the last eighth of its size in writes.
        self._price = 0.0
        burst = 2 * sum(engine.step_tokens // group.block_tokens + 1 for group in engine.groups)
        self._burst_blocks = min(burst, engine.gpu_blocks // 2)
        wanted = max(burst, int(room.slots * _READY_SHARE))
        self._ready_slots = max(1, min(wanted, room.slots // 2, int(blocks * _READY_SHARE)))
        # Blocks on their way from the GPU straight to the disk, and how the last write went.
        self._bypassing_blocks, self._write_failed = 0, False
        self._demotion_due = self._stopping = False
        # The run that took room last. It cannot make way for its own next blocks.
        self._growing: Run | None = None

    def visit(self, sequence: Sequence, used: list[Extent]) -> None:
        if self.disk_used < self.room.disk_bytes / 2:
            self._price = 0.0  # it moves only on eviction, and somebody has emptied the disk
        # Behind a long queue, a prefetched copy would leave DRAM again before its turn.
        cheap = self.policy.typical_value >= _CHEAP * self._price
        self.prefetches = cheap and not self.policy.backlogged
        super().visit(sequence, used)

    def use(self, sequence: Sequence, extents: list[Extent]) -> None:
        super().use(sequence, extents)
        if not self._price or sequence.visit.queued:
            return
        for extent in extents:
            twice = extent.on_disk and len(extent.slots) == len(extent.keys)
            if twice and not (extent.pins or self._is_cheap(extent)):
                self.discard_file(extent.name)

    def promote(self, extent: Extent, blocks: list[int], sequence: Sequence) -> Intake | None:
        return super().promote(extent, blocks, sequence) if self._is_cheap(extent) else None

    def tick(self) -> None:
        if self._demotion_due:
            self._demotion_due = False
            self._demote()
        super().tick()

    def prepare_to_stop(self) -> None:
        """Single copies leave the best blocks in DRAM alone. They are written, best first."""
        if self.room.disk_bytes and not self._stopping:
            self._stopping = True
            due = [e for e in self.policy.victims(DRAM) if awaits_write(e) and self.index.holds(e)]
            self._unwritten = dict.fromkeys(reversed(due)) | self._unwritten
            self.tick()

    def _is_cheap(self, extent: Extent) -> bool:
        return self._stopping or self.policy.value(extent.rank) >= _CHEAP * self._price

    def _writes_behind(self, extent: Extent) -> bool:
        return self._is_cheap(extent) or self.disk_used + extent.disk_bytes <= self.room.disk_bytes

    def _demote(self) -> None:
        """Queues a write for whatever is next to leave DRAM and is nowhere else."""
        ready = len(self.free_slots)
        for extent in self.policy.victims(DRAM):
            if ready >= self._ready_slots:
                return
            if extent.writing or not extent.pins:
                ready += 0 if extent.rank is self._growing else len(extent.slots)
                if awaits_write(extent) and not extent.writing:
                    self._unwritten.setdefault(extent)

    def _dram_victims(self, incoming: Extent) -> Iterator[Extent]:
        """Ranks shift, so a few that await a write are passed over for those that do not."""
        self._demotion_due, self._growing = bool(self.room.disk_bytes), incoming.rank
        victims, passed, slots = self.policy.victims(DRAM), [], 0
        while self.room.disk_bytes and slots < 4 * self._ready_slots:
            if (victim := next(victims, None)) is None:
                break
            if awaits_write(victim):
                passed.append(victim)
                slots += 0 if victim.rank is incoming.rank else len(victim.slots)
            else:
                yield victim
        # A disk that keeps up takes the new blocks instead, and nothing is lost.
        if self._price and not self._write_failed and self._bypassing_blocks < self._burst_blocks:
            return
        yield from passed
        yield from victims

    def _disk_victims(self) -> Iterator[Extent]:
        """Whatever its class, the newest prompt stays whole until the next one comes."""
        return (e for e in self.policy.victims(DISK) if e.rank is not self._growing)

    def _write(self, extent: Extent, sources: list[int], from_gpu: bool) -> tuple[Write, OnEnd]:
        job, on_end = super()._write(extent, sources, from_gpu)
        self._bypassing_blocks += from_gpu * len(sources)

        def end(ok: bool) -> None:
            self._bypassing_blocks -= from_gpu * len(sources)
            self._write_failed = not ok
            on_end(ok)

        return job, end

    def _admits(self, extent: Extent, victims: list[Extent]) -> bool:
        """The write gate. It is for blocks that may never be used."""
        floor = max(self.policy.value(victim.rank) for victim in victims)
        self._price += (floor - self._price) * min(1, 8 * extent.disk_bytes / self.room.disk_bytes)
        run = extent.rank
        if not extent.slots:  # DRAM could not take it, so it has had no chance to prove itself
            run.worth_writing = True
        elif run.worth_writing is None:
            # The whole run follows, and will evict more than these few.
            least = floor if self._stopping else _GATE * max(floor, self._price)
            run.worth_writing = self.policy.value(run) >= least
        return run.worth_writing or extent.reused
