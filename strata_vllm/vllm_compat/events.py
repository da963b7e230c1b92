"""Tells routers what DRAM and the disk hold, through vLLM's KV events.

Routers count a block's stores against its removals, so each extent's record says what they were
told, and the events are the difference between that and the tiers.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
)
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from strata_vllm.cache.engine import CacheGroup
from strata_vllm.cache.extent import Extent
from strata_vllm.protocol import BASE_MODEL
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import Request
from strata_vllm.vllm_compat.patching import call_after

# Announcing a full disk takes many steps, so that it holds up none of them.
_BLOCKS_PER_STEP = 4096


@dataclass(slots=True)
class _Origin:
    """What a request says of an extent's leading blocks. Routers derive their own keys from it."""

    blocks: int = 0
    parent: bytes | None = None
    # Followed by the tokens beyond the last block that went into its hash, under a drafter.
    tokens: array[int] = field(default_factory=lambda: array("I"))
    extra_keys: list[Any] = field(default_factory=list)
    lora: Any = None


@dataclass(slots=True)
class _Record:
    origin: _Origin = field(default_factory=_Origin)
    # By medium, how many leading blocks routers believe to be there.
    told: dict[str, int] = field(default_factory=dict)
    # They were told with fewer tokens than are known now.
    outdated: bool = False


class KvEvents:
    def __init__(
        self,
        planner: Planner,
        manager: Any,
        requests: Mapping[str, tuple[Any, Request]],
        hash_algorithm: str,
    ) -> None:
        self._cache, self._requests = planner.cache, requests
        self._pool, self._specs = manager.block_pool, manager.kv_cache_event_metadata
        self._hash_bytes = len(get_hash_fn_by_name(hash_algorithm)(b""))
        self._records: dict[Extent, _Record] = {}
        self._due: OrderedDict[Extent, None] = OrderedDict()
        # New weights leave vLLM's hashes as they were, so the blocks of old ones are withdrawn.
        self._digests = {BASE_MODEL: b""}
        self._old_digests: set[bytes] = set()
        # Whether the last step left some for the next.
        self.behind = False
        planner.cache.on_change = self._mark
        planner.saver.on_create = lambda extent, request: self._describe(
            extent, request, extent.stop
        )
        call_after(manager, "take_events", self._after_gpu_events)
        self._mark_all()

    def on_admitted(self, request: Request, groups: list[CacheGroup]) -> None:
        """Files hold no tokens: the first request on an extent found on disk supplies them."""
        if request.weights_digest is not None:
            self._note_digest(request)
            for group in groups:
                for span in self._cache.index.spans(
                    request, group, 0, request.hashed_blocks(group)
                ):
                    self._describe(span.extent, request, span.stop)

    def take(self) -> list[Any]:
        events: list[Any] = []
        budget = _BLOCKS_PER_STEP
        while self._due and budget > 0:
            extent, _ = self._due.popitem(last=False)
            if changes := list(self._tell(extent, self._records[extent])):
                events += changes
                budget -= len(extent.keys)
            if not self._cache.holds(extent):
                del self._records[extent]
        self.behind = bool(self._due)
        return events

    def _mark(self, extent: Extent) -> None:
        self._due[extent] = None
        if extent not in self._records:
            self._records[extent] = _Record()

    def _mark_all(self) -> None:
        # Routers drop a block whose parent they have not heard of.
        for extent in sorted(self._cache.extents.values(), key=lambda extent: extent.start):
            self._mark(extent)
            self._due.move_to_end(extent)

    def _after_gpu_events(self, events: list[Any]) -> list[Any]:
        """When vLLM clears the GPU's cache, routers forget every tier of this server."""
        if any(isinstance(event, AllBlocksCleared) for event in events):
            for record in self._records.values():
                record.told.clear()
            self._mark_all()
        return events

    def _note_digest(self, request: Request) -> None:
        digest = request.weights_digest or b""
        before, self._digests[request.lora_id] = self._digests.get(request.lora_id, digest), digest
        if before != digest or digest in self._old_digests:
            self._old_digests = (self._old_digests | {before}) - set(self._digests.values())
            self._mark_all()

    def _describe(self, extent: Extent, request: Request, stop: int) -> None:
        """The request shares the extent's blocks up to `stop`."""
        record = self._records.get(extent)
        if record and record.origin.blocks >= stop - extent.start:
            return
        vllm_request, size = self._requests[request.id][0], extent.group.block_tokens
        extra_keys, media = [], 0
        for at in range(extent.start * size, stop * size, size):
            keys, media = self._pool.generate_event_extra_keys(vllm_request, at, at + size, media)
            extra_keys.append(keys)
        end = stop * size + self._pool.num_hash_lookahead_tokens
        self._mark(extent)
        self._records[extent].outdated = True
        self._records[extent].origin = _Origin(
            stop - extent.start,
            request.block_hash(extent.group, extent.start - 1) if extent.start else None,
            array("I", vllm_request.all_token_ids[extent.start * size : end]),
            to_event_extra_keys(extra_keys),
            vllm_request.lora_request,
        )

    def _tell(self, extent: Extent, record: _Record) -> Iterator[Any]:
        usable = extent.indexed and extent.keys[0][self._hash_bytes :] not in self._old_digests
        held = {MEDIUM_CPU: len(extent.slots), MEDIUM_STORAGE: len(extent.keys) * extent.on_disk}
        for medium, blocks in held.items():
            told, blocks = record.told.get(medium, 0), blocks if usable else 0
            kept = 0 if record.outdated else min(told, blocks)
            if kept < told:
                yield BlockRemoved(self._hashes(extent, kept, told), medium, extent.group.id)
            known = min(max(kept, record.origin.blocks), blocks)
            if kept < known:
                yield self._stored(extent, medium, kept, known, record.origin)
            if known < blocks:
                yield self._stored(extent, medium, known, blocks, _Origin())
            record.told[medium] = blocks
        record.outdated = False

    def _stored(self, extent: Extent, medium: str, first: int, stop: int, origin: _Origin) -> Any:
        size, tokens = extent.group.block_tokens, origin.tokens
        parent = extent.keys[first - 1][: self._hash_bytes] if first else origin.parent
        kind, window = self._specs[extent.group.id]
        ahead = self._pool.num_hash_lookahead_tokens if tokens else 0
        ends = range((first + 1) * size, stop * size + 1, size) if ahead else ()
        return BlockStored(
            block_hashes=self._hashes(extent, first, stop),
            parent_block_hash=parent and maybe_convert_block_hash(parent),
            token_ids=tokens[first * size : stop * size].tolist(),
            block_size=size,
            lora_id=origin.lora and origin.lora.adapter_id,
            medium=medium,
            lora_name=origin.lora and origin.lora.name,
            extra_keys=origin.extra_keys[first:stop] or None,
            group_idx=extent.group.id,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=[tokens[end : end + ahead].tolist() for end in ends] or None,
        )

    def _hashes(self, extent: Extent, first: int, stop: int) -> list[Any]:
        keys = extent.keys[first:stop]
        return [maybe_convert_block_hash(key[: self._hash_bytes]) for key in keys]
