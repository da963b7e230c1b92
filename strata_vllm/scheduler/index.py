"""From a block's key to the extent that holds it, whatever the tier."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strata_vllm.protocol import extent_name
from strata_vllm.scheduler.shape import Engine, Group, Sequence


@dataclass(slots=True, eq=False)
class Extent:
    """Consecutive blocks of one prefix and one group: the unit of placement and of a file."""

    group: Group
    start: int
    keys: list[bytes]
    name: str = ""
    # DRAM holds the first len(slots) blocks; the disk holds all or none.
    slots: list[int] = field(default_factory=list)
    on_disk: bool = False
    # What DRAM holds goes back to another connector's KV, and is never written.
    borrowed: bool = False
    # Blocks that a job in flight will add to `slots`, and whether one is writing the file.
    incoming: int = 0
    writing: bool = False
    # Jobs and queued requests that rely on it. It is evicted from neither tier meanwhile.
    pins: int = 0
    used_at: float = 0.0
    # Whether a second request has had it. Then other prompts' extents may go on from it.
    reused: bool = False
    # The placement policy's handle on it.
    rank: Any = None
    # Where it stands in its prefix: the first token of full attention, or the end of a window
    # or a state, which is of no use without all that comes before it.
    depth_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.name or extent_name(
            self.group.id, self.start, len(self.keys), self.keys[-1]
        )
        group = self.group
        self.depth_tokens = (self.start if group.dense else self.stop) * group.block_tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.keys)

    @property
    def end_tokens(self) -> int:
        return self.stop * self.group.block_tokens

    @property
    def dram_stop(self) -> int:
        return self.start + len(self.slots)

    @property
    def disk_bytes(self) -> int:
        return len(self.keys) * self.group.disk_block_bytes + self.group.disk_extent_bytes


class Span(NamedTuple):
    """The blocks [first, stop) of a request, all in one extent."""

    extent: Extent
    first: int
    stop: int

    @property
    def disk_blocks(self) -> int:
        """How many of them DRAM lacks."""
        extent, first, stop = self
        warm = extent.start + len(extent.slots)
        return 0 if stop <= warm else stop - (first if first > warm else warm)

    @property
    def pending(self) -> bool:
        """Whether some are still on their way to a tier, and best waited for."""
        extent = self.extent
        if self.stop <= extent.start + len(extent.slots):
            return False
        arriving = extent.incoming and self.first < extent.dram_stop + extent.incoming
        return bool(arriving) or not extent.on_disk


class Match(NamedTuple):
    """A resume at `tokens` takes `spans`. Full attention alone would reach `dense_tokens`."""

    tokens: int
    spans: list[Span]
    dense_tokens: int


class Index:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tables: dict[int, dict[bytes, Extent]] = {group.id: {} for group in engine.groups}
        self.by_name: dict[str, Extent] = {}

    def add(self, extent: Extent) -> None:
        self.by_name[extent.name] = extent
        self._tables[extent.group.id].update(dict.fromkeys(extent.keys, extent))

    def remove(self, extent: Extent) -> None:
        del self.by_name[extent.name]
        table = self._tables[extent.group.id]
        for key in extent.keys:
            # Servers that share a folder can write extents that overlap.
            if table.get(key) is extent:
                del table[key]

    def holds(self, extent: Extent) -> bool:
        return self.by_name.get(extent.name) is extent

    def get(self, group: Group, key: bytes) -> Extent | None:
        return self._tables[group.id].get(key)

    def find(self, sequence: Sequence, group: Group, block: int) -> Extent | None:
        return self.get(group, sequence.key(group, block))

    def spans(self, sequence: Sequence, group: Group, first: int, stop: int) -> Iterator[Span]:
        """The stored run that starts at `first`, with one probe an extent."""
        # `Sequence.key`, spelled out: this loop is most of what a lookup costs.
        table, hashes, salt = self._tables[group.id], sequence.hashes, sequence.salt or b""
        step = group.hashes_per_block
        while first < stop and (extent := table.get(hashes[(first + 1) * step - 1] + salt)):
            if (end := extent.start + len(extent.keys)) > stop:
                end = stop
            if extent.keys[end - 1 - extent.start] != hashes[end * step - 1] + salt:
                end = _fork(sequence, extent, first, end)
            yield Span(extent, first, end)
            first = end

    def match(self, sequence: Sequence, local: int, limit: int, ready_only: bool = False) -> Match:
        """The deepest resume in (local, limit] that every group can serve, or one at `local`."""
        engine = self._engine
        for group in engine.groups:
            limit = min(limit, sequence.hashed_blocks(group) * group.block_tokens)
        dense_tokens = engine.align(limit)
        dense: list[Span] = []
        for group in engine.groups:
            if group.dense:
                run, reached = self._run(sequence, group, local, dense_tokens, ready_only)
                dense += run
                dense_tokens = engine.align(reached)
        tokens, sparse = self._sparse_resume(sequence, local, dense_tokens, ready_only)
        if tokens <= local:
            return Match(local, [], dense_tokens)
        if len(engine.groups) > 1 or engine.alignment_tokens > engine.groups[0].block_tokens:
            dense = [cut for span in dense if (cut := _cut(span, tokens))]
        return Match(tokens, dense + sparse, dense_tokens)

    def _run(
        self, sequence: Sequence, group: Group, local: int, tokens: int, ready_only: bool
    ) -> tuple[list[Span], int]:
        """What is stored of the blocks that a resume at `tokens` needs, and the token reached."""
        first = max(local // group.block_tokens, group.first_needed(tokens))
        run = []
        for span in self.spans(sequence, group, first, tokens // group.block_tokens):
            if ready_only and span.disk_blocks and not span.extent.on_disk:
                break
            run.append(span)
        return run, min(tokens, (run[-1].stop if run else first) * group.block_tokens)

    def _sparse_resume(
        self, sequence: Sequence, local: int, tokens: int, ready_only: bool
    ) -> tuple[int, list[Span]]:
        groups = [group for group in self._engine.groups if not group.dense]
        while groups and tokens > local:
            spans: list[Span] = []
            for group in groups:
                run, reached = self._run(sequence, group, local, tokens, ready_only)
                if reached < tokens:
                    tokens = self._last_stored_boundary(sequence, group, local, reached)
                    break
                spans += run
            else:
                return tokens, spans
        return tokens, []

    def _last_stored_boundary(
        self, sequence: Sequence, group: Group, local: int, tokens: int
    ) -> int:
        table, size = self._tables[group.id], group.block_tokens
        for boundary in range(self._engine.align(tokens), local, -self._engine.alignment_tokens):
            if sequence.key(group, boundary // size - 1) in table:
                return boundary
        return local


def _fork(sequence: Sequence, extent: Extent, first: int, stop: int) -> int:
    """The first block at which the request leaves the extent. Chained keys never rejoin."""

    def differs(block: int) -> bool:
        return extent.keys[block - extent.start] != sequence.key(extent.group, block)

    return bisect_left(range(stop), True, first, key=differs)


def _cut(span: Span, tokens: int) -> Span | None:
    stop = min(span.stop, tokens // span.extent.group.block_tokens)
    return Span(span.extent, span.first, stop) if stop > span.first else None
