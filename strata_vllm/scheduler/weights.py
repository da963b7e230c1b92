"""Keeps the KV of different LoRA adapters, and of updated weights, under different keys."""

import hashlib

from strata_vllm.protocol import BASE_MODEL, RankWeights


class WeightDigests:
    def __init__(self, ranks: int) -> None:
        self._ranks = [RankWeights(rank, 0, {BASE_MODEL: b""}) for rank in range(ranks)]
        self.revisions = (0,) * ranks

    def update(self, reported: list[RankWeights]) -> bool:
        """Returns whether weights have changed under KV that was already computed."""
        for weights in reported:
            self._ranks[weights.rank] = weights
        before, self.revisions = self.revisions, tuple(rank.revision for rank in self._ranks)
        return before != self.revisions

    def digest(self, lora_id: int) -> bytes | None:
        """Empty for the model as it was loaded. None if some rank has not loaded the adapter."""
        if any(lora_id not in rank.digests for rank in self._ranks):
            return None
        digests = [rank.digests[part] for rank in self._ranks for part in (BASE_MODEL, lora_id)]
        return hashlib.sha256(b"/".join(digests)).digest() if any(digests) else b""
