"""Ranks runs by how soon others of their class and age were used again.

Age counts requests and not seconds, so neither load nor an idle night changes a rank. A cell is
a class and an age bucket. Evicted prompts are followed too, or only what was kept would teach.
The order is LRU's except while the learned one is doing better.
"""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from itertools import chain

import numpy as np

from strata_vllm.scheduler.hazard import AGE_ENDS, Duel, fit_values
from strata_vllm.scheduler.history import History, Stretch
from strata_vllm.scheduler.policy import Lru, Run, Tier
from strata_vllm.scheduler.shape import Sequence

_SAMPLE_TOKENS = 256
# A class is a request's turn in its conversation, crossed with the tokens that it adds.
_TURN_EDGES = (1, 2, 4, 8)
_NEW_TOKEN_EDGES = (1536, 4608)
_SIZES = len(_NEW_TOKEN_EDGES) + 1
_SHARED = (len(_TURN_EDGES) + 1) * _SIZES
_QUEUED, _FOUND, _CLASSES = _SHARED + 1, _SHARED + 2, _SHARED + 3
# A prompt that starts like this many others is a branch from a common prefix, not a next turn.
_BRANCH_USES = 4
# A request that has let this many pass was aborted, or its turn is too far off to hold room.
_QUEUE_REQUESTS = 32

_AGES = len(AGE_ENDS)
# Values are refitted this often, and at each power of two before: a small cache is soon full.
_REFIT_REQUESTS = 32
_HALF_LIFE_REQUESTS = 8192
# Until this many requests have come back, nothing has a value.
_LEAST_RETURNS = 4


class Learned(Lru):
    def __init__(self, hash_tokens: int, capacity_tokens: int, history_bytes: int) -> None:
        super().__init__()
        self._stride = max(1, _SAMPLE_TOKENS // hash_tokens)
        self._sample_tokens = self._stride * hash_tokens
        self._history = History(history_bytes)
        self._now = 0
        # Whether the last request admitted had queued behind many others.
        self.backlogged = False
        # Runs with their times of birth, by age bucket.
        self._aging: list[deque[tuple[int, Run]]] = [deque() for _ in AGE_ENDS]
        self._cells: list[list[dict[Run, None]]] = [
            [{} for _ in range(_CLASSES * _AGES)] for _ in Tier
        ]
        # By cell: the tokens in it, those times the requests that they sat through, and those
        # reused, before and since the last fit.
        self._waiting, self._exposed, self._reused, self._just_reused = np.zeros(
            (4, _CLASSES * _AGES)
        )
        self._returns = self._returned_tokens = 0
        self._duel = Duel(capacity_tokens)
        self._values = [0.0] * (_CLASSES * _AGES)
        self.typical_value = 0.0
        # Each tier's cells, worst first. Empty while the order is LRU's.
        self._ranked: list[list[dict[Run, None]]] = []

    def value(self, run: Run) -> float:
        """Hits per token held per request, at the best holding time. 0 if not yet known."""
        return self._values[run.cell]

    def runs(self, tier: Tier) -> Iterable[Run]:
        if not self._ranked:
            yield from super().runs(tier)
            return
        heads = []
        for run in chain.from_iterable(filter(None, self._ranked[tier])):
            if run.tail and run.tail.members[tier]:
                heads.append(run)  # whatever its class, it stays while its tail does
            else:
                yield run
        yield from heads

    def arrive(self, sequence: Sequence) -> None:
        super().arrive(sequence)
        self._start(sequence.visit, _QUEUED)

    def admit(self, sequence: Sequence) -> None:
        queued = sequence.visit
        super().admit(sequence)
        # Both arrivals and admissions take an order.
        self.backlogged = sequence.visit.order - queued.order > 2 * _QUEUE_REQUESTS
        self._pass_time()
        hashes = sequence.hashes[self._stride - 1 :: self._stride]
        samples = array("q", map(hash, hashes[: sequence.prompt_tokens // self._sample_tokens]))
        path = self._history.walk(samples)
        known = sum(len(stretch.samples) for stretch in path)
        turn = path[-1].turn + 1 if path and path[-1].uses < _BRANCH_USES else 0
        new_tokens = (len(samples) - known) * self._sample_tokens
        run = sequence.visit
        self._start(run, self._classify(turn, new_tokens))
        self._reuse(path, run, turn)
        if new_tokens:
            self._history.add(Stretch(samples[known:], 1, turn, run))
            self._count(run, new_tokens)
        for stretch in self._history.trim():
            self._count(stretch.run, -len(stretch.samples) * self._sample_tokens)
        due = not self._now % _REFIT_REQUESTS or self._now.bit_count() == 1
        if due and self._returns >= _LEAST_RETURNS:
            self._refit()

    def _classify(self, turn: int, new_tokens: int) -> int:
        return bisect_right(_TURN_EDGES, turn) * _SIZES + bisect_right(_NEW_TOKEN_EDGES, new_tokens)

    def _reuse(self, path: list[Stretch], run: Run, turn: int) -> None:
        """Credits the runs that last had the path, and hands it to this one."""
        lost: dict[Run, int] = {}
        shared = True
        for stretch in path:
            tokens = len(stretch.samples) * self._sample_tokens
            lost[stretch.run] = lost.get(stretch.run, 0) + tokens
            # More uses than this conversation can account for.
            shared = shared and stretch.uses > 2 * turn + 2
            if shared:
                run.shared = run.shared or self._start(Run(run.order, tail=run), _SHARED)
                run.shared_tokens += tokens
            stretch.run = run.shared if shared and run.shared else run
            stretch.uses += 1
        for old, tokens in lost.items():
            self._just_reused[old.cell] += tokens
            self._count(old, -tokens)
        total = sum(lost.values())
        self._count(run, total - run.shared_tokens)
        if run.shared:
            self._count(run.shared, run.shared_tokens)
        self._returns += bool(total)
        self._returned_tokens += total

    def _count(self, run: Run, tokens: int) -> None:
        run.tokens += tokens
        self._waiting[run.cell] += tokens

    def _start(self, run: Run, kind: int) -> Run:
        run.cell, run.aging = kind * _AGES, True
        self._aging[0].append((self._now, run))
        return run

    def _pass_time(self) -> None:
        self._now += 1
        for end, runs, older in zip(AGE_ENDS, self._aging, self._aging[1:], strict=False):
            while runs and runs[0][0] + end < self._now:
                born, run = runs.popleft()
                run.aging = bool(run.tokens or any(run.members))
                if run.aging:
                    older.append((born, run))
                    self._age(run)
        self._aging[-1].clear()
        self._exposed += self._waiting

    def _age(self, run: Run) -> None:
        for members, cells in zip(run.members, self._cells, strict=True):
            if members:
                cells[run.cell + 1][run] = cells[run.cell].pop(run)
        if run.tokens:
            self._waiting[run.cell] -= run.tokens
            self._waiting[run.cell + 1] += run.tokens
        run.cell += 1

    def _refit(self) -> None:
        self._reused += self._just_reused
        waiting, exposed, reused, just_reused = (
            counts.reshape(_CLASSES, _AGES)
            for counts in (self._waiting, self._exposed, self._reused, self._just_reused)
        )
        a_return = self._returned_tokens / self._returns
        # Shared prefixes come back far sooner than the rest, and would skew the pool.
        values = fit_values(reused / a_return, exposed / a_return, pool=slice(_SHARED))
        self._duel.round(just_reused, waiting, values)
        values[_QUEUED, : bisect_right(AGE_ENDS, _QUEUE_REQUESTS)] = values.max() * 2
        if self._duel.lead > 0:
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

    def _open_found(self) -> Run:
        return self._start(super()._open_found(), _FOUND)

    def _file(self, run: Run, tier: Tier) -> None:
        if not run.aging:  # its request was slow to store anything
            self._start(run, run.cell // _AGES)
        super()._file(run, tier)
        self._cells[tier][run.cell][run] = None

    def _unfile(self, run: Run, tier: Tier) -> None:
        super()._unfile(run, tier)
        del self._cells[tier][run.cell][run]
