"""Ranks eviction groups by how soon others of their class and age were used again.

Age counts requests and not seconds, so neither load nor an idle night changes a rank. A cell is
a class and an age bucket. Evicted prompts stay as ghost entries, to avoid survivorship bias.
The order is LRU's except while the learned one is doing better.
"""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from itertools import chain

import numpy as np

from strata_vllm.cache.engine import HashedRequest
from strata_vllm.cache.extent import EvictionGroup, Tier
from strata_vllm.cache.policies.hazard import AGE_ENDS, LruComparison, fit_values
from strata_vllm.cache.policies.history import History, Segment
from strata_vllm.cache.policies.order import LruOrder

_SAMPLE_TOKENS = 256
# A class is a request's turn in its conversation, crossed with the tokens that it adds.
_TURN_EDGES = (1, 2, 4, 8)
_NEW_TOKEN_EDGES = (1536, 4608)
_SIZES = len(_NEW_TOKEN_EDGES) + 1
_SHARED = (len(_TURN_EDGES) + 1) * _SIZES
_QUEUED, _FOUND, _CLASSES = _SHARED + 1, _SHARED + 2, _SHARED + 3
# A prompt that starts like this many others is a branch from a common prefix, not a next turn.
_BRANCH_USES = 4
# A queued request's extents are evicted last, until this many other requests have been admitted.
# By then it was aborted, or is too far back in the queue.
_QUEUE_REQUESTS = 32

_AGES = len(AGE_ENDS)
# Values are refitted this often, and at each power of two before: a small cache is soon full.
_REFIT_REQUESTS = 32
_HALF_LIFE_REQUESTS = 8192
# Until this many requests have come back, nothing has a value.
_LEAST_RETURNS = 4


class LearnedOrder(LruOrder):
    def __init__(self, hash_tokens: int, capacity_tokens: int, history_bytes: int) -> None:
        super().__init__()
        self._stride = max(1, _SAMPLE_TOKENS // hash_tokens)
        self._sample_tokens = self._stride * hash_tokens
        self._history = History(history_bytes)
        self._now = 0
        # Whether the last request admitted had queued behind many others.
        self.backlogged = False
        # Groups with their times of birth, by age bucket.
        self._aging: list[deque[tuple[int, EvictionGroup]]] = [deque() for _ in AGE_ENDS]
        self._cells: list[list[dict[EvictionGroup, None]]] = [
            [{} for _ in range(_CLASSES * _AGES)] for _ in Tier
        ]
        # By cell: the tokens now in it, their exposure in tokens x requests, the tokens reused
        # up to the last fit, and the tokens reused since.
        self._waiting, self._exposed, self._reused, self._just_reused = np.zeros(
            (4, _CLASSES * _AGES)
        )
        self._returns = self._returned_tokens = 0
        self._comparison = LruComparison(capacity_tokens)
        self._values = [0.0] * (_CLASSES * _AGES)
        self.typical_value = 0.0
        # Each tier's cells, worst first. Empty while the order is LRU's.
        self._ranked: list[list[dict[EvictionGroup, None]]] = []

    def value(self, group: EvictionGroup) -> float:
        """Hits per token held per request, at the best holding time. 0 if not yet known."""
        return self._values[group.cell]

    def groups(self, tier: Tier) -> Iterable[EvictionGroup]:
        if not self._ranked:
            yield from super().groups(tier)
            return
        heads = []
        for group in chain.from_iterable(filter(None, self._ranked[tier])):
            if group.tail and group.tail.members[tier]:
                heads.append(group)  # whatever its class, it stays while its tail does
            else:
                yield group
        yield from heads

    def on_new_request(self) -> EvictionGroup:
        return self._start(super().on_new_request(), _QUEUED)

    def on_admitted(self, request: HashedRequest) -> EvictionGroup:
        group = super().on_admitted(request)
        # Both arrivals and admissions take a number.
        self.backlogged = group.number - request.eviction_group.number > 2 * _QUEUE_REQUESTS
        self._pass_time()
        hashes = request.hashes[self._stride - 1 :: self._stride]
        samples = array("q", map(hash, hashes[: request.prompt_tokens // self._sample_tokens]))
        path = self._history.walk(samples)
        known = sum(len(segment.samples) for segment in path)
        turn = path[-1].turn + 1 if path and path[-1].uses < _BRANCH_USES else 0
        new_tokens = (len(samples) - known) * self._sample_tokens
        self._start(group, self._classify(turn, new_tokens))
        self._reuse(path, group, turn)
        if new_tokens:
            self._history.add(Segment(samples[known:], 1, turn, group))
            self._count(group, new_tokens)
        for segment in self._history.trim():
            self._count(segment.group, -len(segment.samples) * self._sample_tokens)
        due = not self._now % _REFIT_REQUESTS or self._now.bit_count() == 1
        if due and self._returns >= _LEAST_RETURNS:
            self._refit()
        return group

    def _classify(self, turn: int, new_tokens: int) -> int:
        return bisect_right(_TURN_EDGES, turn) * _SIZES + bisect_right(_NEW_TOKEN_EDGES, new_tokens)

    def _reuse(self, path: list[Segment], group: EvictionGroup, turn: int) -> None:
        """Credits the groups that last had the path, and hands it to this one."""
        lost: dict[EvictionGroup, int] = {}
        for segment in path:
            tokens = len(segment.samples) * self._sample_tokens
            lost[segment.group] = lost.get(segment.group, 0) + tokens
            segment.group = group
            # More uses than this conversation can account for. Uses only fall along a path.
            if segment.uses > 2 * turn + 2:
                segment.group = group.shared = group.shared or self._start(
                    EvictionGroup(group.number, tail=group), _SHARED
                )
                group.shared_tokens += tokens
            segment.uses += 1
        for old, tokens in lost.items():
            self._just_reused[old.cell] += tokens
            self._count(old, -tokens)
        total = sum(lost.values())
        self._count(group, total - group.shared_tokens)
        if group.shared:
            self._count(group.shared, group.shared_tokens)
        self._returns += bool(total)
        self._returned_tokens += total

    def _count(self, group: EvictionGroup, tokens: int) -> None:
        group.tokens += tokens
        self._waiting[group.cell] += tokens

    def _start(self, group: EvictionGroup, kind: int) -> EvictionGroup:
        group.cell, group.aging = kind * _AGES, True
        self._aging[0].append((self._now, group))
        return group

    def _pass_time(self) -> None:
        self._now += 1
        for end, groups, older in zip(AGE_ENDS, self._aging, self._aging[1:], strict=False):
            while groups and groups[0][0] + end < self._now:
                born, group = groups.popleft()
                group.aging = bool(group.tokens or any(group.members))
                if group.aging:
                    older.append((born, group))
                    self._age(group)
        self._aging[-1].clear()
        self._exposed += self._waiting

    def _age(self, group: EvictionGroup) -> None:
        for members, cells in zip(group.members, self._cells, strict=True):
            if members:
                cells[group.cell + 1][group] = cells[group.cell].pop(group)
        self._waiting[group.cell] -= group.tokens
        self._waiting[group.cell + 1] += group.tokens
        group.cell += 1

    def _refit(self) -> None:
        self._reused += self._just_reused
        waiting, exposed, reused, just_reused = (
            counts.reshape(_CLASSES, _AGES)
            for counts in (self._waiting, self._exposed, self._reused, self._just_reused)
        )
        a_return = self._returned_tokens / self._returns
        # Shared prefixes come back far sooner than the rest, and would skew the pool.
        values = fit_values(reused / a_return, exposed / a_return, pool=slice(_SHARED))
        self._comparison.update(just_reused, waiting, values)
        values[_QUEUED, : bisect_right(AGE_ENDS, _QUEUE_REQUESTS)] = values.max() * 2
        if self._comparison.lead > 0:
            order = np.lexsort((-(np.arange(values.size) % _AGES), values.ravel())).tolist()
            self._ranked = [[cells[cell] for cell in order] for cells in self._cells]
        else:
            # Found extents have no counts of their own, so theirs are the pool's values.
            values[:_SHARED], self._ranked = np.minimum.accumulate(values[_FOUND]), []
        self._values = values.ravel().tolist()
        self.typical_value = float(np.median(values[:_SHARED, 0]))
        just_reused.fill(0)
        for counts in (reused, exposed):
            counts *= 0.5 ** (_REFIT_REQUESTS / _HALF_LIFE_REQUESTS)

    def _new_found_group(self) -> EvictionGroup:
        return self._start(super()._new_found_group(), _FOUND)

    def _list(self, group: EvictionGroup, tier: Tier) -> None:
        if not group.aging:  # its request was slow to store anything
            self._start(group, group.cell // _AGES)
        super()._list(group, tier)
        self._cells[tier][group.cell][group] = None

    def _unlist(self, group: EvictionGroup, tier: Tier) -> None:
        super()._unlist(group, tier)
        del self._cells[tier][group.cell][group]
