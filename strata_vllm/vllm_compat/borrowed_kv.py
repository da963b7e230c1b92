"""Follows the KV that another connector supplies, and all that is computed on top of it.

Such KV is called borrowed. The other connector may not key its entries by the weights, so it may
be stale. It stays off the disk, where it would outlive the other connector's entry.
"""

from typing import Any

from vllm.utils.cache import LRUCache

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.scheduler.request import Request
from strata_vllm.vllm_compat.patching import call_before

_REMEMBERED_PREFIXES = 1 << 12


class BorrowedKv:
    """Under MultiConnector only. A place is an index into a request's block hashes."""

    def __init__(self, multi_connector: Any, pool: Any, engine: EngineConfig) -> None:
        self._pool, self._engine = pool, engine
        self._external_tokens = 0
        # Requests that hold borrowed KV, and the place where their own blocks begin.
        self._borrowers: dict[Request, int] = {}
        # The hashes that such requests have left in vLLM's prefix cache.
        self._cached_hashes: set[bytes] = set()
        self._prune_at = 0
        # By a prefix's first borrowed hash, the tokens computed on it that no file holds.
        self._unwritten_tokens = LRUCache(_REMEMBERED_PREFIXES)
        call_before(multi_connector, "update_state_after_alloc", self._note_external)

    def on_new_request(self, vllm_request: Any) -> None:
        """Recomputes a borrowed prefix once it has kept a prompt's worth of KV off the disk.

        Otherwise one borrowed system prompt would keep every conversation off it for good.
        """
        hashes, unwritten = vllm_request.block_hashes, self._unwritten_tokens
        for first in self._counted_prefixes(hashes):
            if unwritten[first] >= vllm_request.num_prompt_tokens:
                del unwritten[first]
                vllm_request.prefix_cache_hit_limit = 0
                for block_hash in self._cached_hashes.intersection(hashes):
                    while blocks := self._cached_blocks(block_hash):
                        self._pool.evict_blocks(blocks)

    def before_lookup(self, request: Request) -> None:
        self.release(request)
        # What the GPU has lost may be computed anew.
        self._drop_evicted(
            self._cached_hashes.intersection(request.hashes) if self._cached_hashes else set()
        )

    def update_state_after_alloc(
        self, request: Request, tokens: int, own_external_tokens: int
    ) -> None:
        if request in self._borrowers:
            return
        own = request.local_tokens // self._pool.hash_block_size
        first = self._first_borrowed_hit(request)
        request.borrowed |= first is not None or self._external_tokens > own_external_tokens
        if request.borrowed:
            self._borrowers[request] = own
            new = tokens - request.local_tokens - self._external_tokens
            for name in request.hashes[own if first is None else first :][:1]:
                self._unwritten_tokens[name] = self._unwritten_tokens.get(name, 0) + new
        else:
            for name in self._counted_prefixes(request.hashes):
                del self._unwritten_tokens[name]  # this request brings the prefix to the disk

    def release(self, request: Request) -> None:
        """The request has ended, or has lost its blocks."""
        request.borrowed = False
        if (own := self._borrowers.pop(request, None)) is not None:
            if len(self._cached_hashes) > self._prune_at:
                self._drop_evicted(set(self._cached_hashes))
                self._prune_at = 2 * len(self._cached_hashes) + self._engine.gpu_blocks
            self._cached_hashes.update(request.hashes[own:])

    def _note_external(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Strata's own hook is told of no tokens but its own."""
        self._external_tokens = num_external_tokens

    def _counted_prefixes(self, hashes: list[bytes]) -> set[bytes]:
        return self._unwritten_tokens.keys() & hashes if self._unwritten_tokens else set()

    def _first_borrowed_hit(self, request: Request) -> int | None:
        if not (self._cached_hashes or self._borrowers):
            return None
        # vLLM tells connectors of whole blocks, and may hit a part of the next.
        reach = request.local_tokens + self._engine.alignment_tokens - 1
        hit = request.hashes[: reach // self._pool.hash_block_size]
        held = {h for other, own in self._borrowers.items() for h in other.hashes[own : own + 1]}
        return next((at for at, h in enumerate(hit) if h in self._cached_hashes or h in held), None)

    def _drop_evicted(self, hashes: set[bytes]) -> None:
        self._cached_hashes.difference_update(h for h in hashes if not self._cached_blocks(h))

    def _cached_blocks(self, block_hash: bytes) -> set[int]:
        found = (self._pool.get_cached_block(block_hash, [g.id]) for g in self._engine.groups)
        return {blocks[0].block_id for blocks in found if blocks}
