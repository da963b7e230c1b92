"""From a block's key to an extent that holds it, whatever the tier."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from strata_vllm.cache.engine import CacheGroup, EngineConfig, HashedRequest
from strata_vllm.cache.extent import Extent, Span


class Match(NamedTuple):
    """A hit of `tokens`, and the spans that it loads."""

    tokens: int
    spans: list[Span]
    # How far it would reach if windows and states were not needed.
    full_attention_tokens: int


class Index:
    """Replicas write extents that overlap. A key leads to the earliest of those that hold it."""

    def __init__(self, engine: EngineConfig) -> None:
        self._engine = engine
        self._tables: dict[int, dict[bytes, Extent]] = {group.id: {} for group in engine.groups}
        # By group and key, the later extents that hold it too.
        self._overlaps: dict[int, dict[bytes, list[Extent]]] = {id: {} for id in self._tables}

    def add(self, extent: Extent) -> None:
        table, overlaps = self._tables[extent.group.id], self._overlaps[extent.group.id]
        for key in extent.keys:
            if table.setdefault(key, extent) is not extent:
                overlaps.setdefault(key, []).append(extent)

    def remove(self, extent: Extent) -> None:
        table, overlaps = self._tables[extent.group.id], self._overlaps[extent.group.id]
        for key in extent.keys:
            if key not in overlaps:
                table.pop(key, None)
                continue
            table[key], *others = (e for e in (table[key], *overlaps.pop(key)) if e is not extent)
            if others:
                overlaps[key] = others

    def get(self, group: CacheGroup, key: bytes) -> Extent | None:
        return self._tables[group.id].get(key)

    def find(self, request: HashedRequest, group: CacheGroup, block: int) -> Extent | None:
        return self.get(group, request.key(group, block))

    def spans(
        self, request: HashedRequest, group: CacheGroup, first: int, stop: int
    ) -> Iterator[Span]:
        """The stored run that starts at `first`, with one probe an extent."""
        # `HashedRequest.key`, spelled out: this loop is most of what a lookup costs.
        table, hashes, digest = (
            self._tables[group.id],
            request.hashes,
            request.weights_digest or b"",
        )
        step = group.hashes_per_block
        while first < stop and (extent := table.get(hashes[(first + 1) * step - 1] + digest)):
            if (end := extent.start + len(extent.keys)) > stop:
                end = stop
            if extent.keys[end - 1 - extent.start] != hashes[end * step - 1] + digest:
                end = _fork(request, extent, first, end)
            yield Span(extent, first, end)
            first = end

    def match(
        self, request: HashedRequest, local: int, limit: int, ready_only: bool = False
    ) -> Match:
        """The longest hit in (local, limit] that every group can serve, or else an empty one."""
        engine = self._engine
        for group in engine.groups:
            limit = min(limit, request.hashed_blocks(group) * group.block_tokens)
        full_tokens = engine.align(limit)
        full: list[Span] = []
        for group in engine.groups:
            if group.full_attention:
                run, reached = self._stored_run(request, group, local, full_tokens, ready_only)
                full += run
                full_tokens = engine.align(reached)
        tokens, others = self._windows_and_states(request, local, full_tokens, ready_only)
        if tokens <= local:
            return Match(local, [], full_tokens)
        if len(engine.groups) > 1 or engine.alignment_tokens > engine.groups[0].block_tokens:
            full = [cut for span in full if (cut := _cut(span, tokens))]
        return Match(tokens, full + others, full_tokens)

    def _stored_run(
        self, request: HashedRequest, group: CacheGroup, local: int, tokens: int, ready_only: bool
    ) -> tuple[list[Span], int]:
        """What is stored of the blocks that a hit of `tokens` needs, and the token reached."""
        first = max(local // group.block_tokens, group.first_needed(tokens))
        run = []
        for span in self.spans(request, group, first, tokens // group.block_tokens):
            if ready_only and span.disk_blocks and not span.extent.on_disk:
                break
            run.append(span)
        return run, min(tokens, (run[-1].stop if run else first) * group.block_tokens)

    def _windows_and_states(
        self, request: HashedRequest, local: int, tokens: int, ready_only: bool
    ) -> tuple[int, list[Span]]:
        groups = [group for group in self._engine.groups if not group.full_attention]
        while tokens > local:
            spans: list[Span] = []
            for group in groups:
                run, reached = self._stored_run(request, group, local, tokens, ready_only)
                if reached < tokens:
                    tokens = self._last_stored_boundary(request, group, local, reached)
                    break
                spans += run
            else:
                return tokens, spans
        return tokens, []

    def _last_stored_boundary(
        self, request: HashedRequest, group: CacheGroup, local: int, tokens: int
    ) -> int:
        table, size = self._tables[group.id], group.block_tokens
        for boundary in range(self._engine.align(tokens), local, -self._engine.alignment_tokens):
            if request.key(group, boundary // size - 1) in table:
                return boundary
        return local


def _fork(request: HashedRequest, extent: Extent, first: int, stop: int) -> int:
    """The first block at which the request leaves the extent. Chained keys never rejoin."""

    def differs(block: int) -> bool:
        return extent.keys[block - extent.start] != request.key(extent.group, block)

    return bisect_left(range(stop), True, first, key=differs)


def _cut(span: Span, tokens: int) -> Span | None:
    stop = min(span.stop, tokens // span.extent.group.block_tokens)
    return Span(span.extent, span.first, stop) if stop > span.first else None
