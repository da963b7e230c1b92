"""Keeps the KV of different adapters, and of updated weights, under different keys."""

import hashlib

from strata_vllm.protocol import BASE_MODEL, RankWeights


class Salts:
    def __init__(self, ranks: int) -> None:
        self._ranks = [RankWeights(rank, 0, {BASE_MODEL: b""}) for rank in range(ranks)]
        self.revisions = (0,) * ranks

    def hear(self, weights: RankWeights) -> bool:
        """Returns whether weights have changed under KV that was already computed."""
        self._ranks[weights.rank] = weights
        before, self.revisions = self.revisions, tuple(rank.revision for rank in self._ranks)
        return before != self.revisions

    def salt(self, adapter: int) -> bytes | None:
        """Empty for the model as it was loaded. None if some rank has not loaded the adapter."""
        if any(adapter not in rank.digests for rank in self._ranks):
            return None
        digests = [rank.digests[part] for rank in self._ranks for part in (BASE_MODEL, adapter)]
        return hashlib.sha256(b"/".join(digests)).digest() if any(digests) else b""
