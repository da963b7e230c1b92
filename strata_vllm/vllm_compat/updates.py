"""Notices engine calls that can replace weights, and evicts encoder outputs of old weights."""

from collections.abc import Callable
from typing import Any

from strata_vllm.vllm_compat.patching import call_before


class WeightCalls:
    """Calls `check_weights` with True if the model may have changed, or False for an adapter."""

    def __init__(self, engine: Any, check_weights: Callable[[bool], None]) -> None:
        self._engine = engine
        self._removed: set[int] = set()
        self._to_reload: dict[int, Any] = {}

        def on_rpc(method: Any, *_: Any, **__: Any) -> None:
            if method != "has_incomplete_weight_update":  # a readiness probe
                check_weights(True)

        if hasattr(engine, "add_lora"):
            # Reloads, weight transfers and a trainer's own methods all go through this.
            call_before(engine, "collective_rpc", on_rpc)
            call_before(engine, "add_lora", lambda *_, **__: check_weights(False))
            call_before(engine, "remove_lora", lambda lora_id: self._removed.add(lora_id))

    def expect(self, lora: Any) -> None:
        """Notes a new request's adapter, if vLLM would reload it only after the lookup."""
        if lora.load_inplace or lora.lora_int_id in self._removed:
            self._removed.discard(lora.lora_int_id)
            self._to_reload[lora.lora_int_id] = lora

    def load_adapters(self) -> None:
        """Reloads those adapters now, so that a lookup sees their weights. Not during a sleep."""
        while self._to_reload:
            self._engine.add_lora(self._to_reload.popitem()[1])


class EncoderOutputs:
    """vLLM's encoder cache is keyed by the input alone, so new weights make its entries stale."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Entries of old weights that a running request still holds.
        self.stale: set[str] = set()
        self._evicted: list[str] = []

    def forget_all(self) -> None:
        self.stale.update(self._scheduler.encoder_cache_manager.cached)
        self._evict()

    def are_stale(self, request: Any) -> bool:
        self._evict()
        return any(item.identifier in self.stale for item in request.mm_features)

    def tell_workers(self, output: Any) -> None:
        """Has the workers free evicted entries. vLLM skips any that the step schedules again."""
        if self._evicted:
            output.free_encoder_mm_hashes += self._evicted
            self._evicted = []

    def _evict(self) -> None:
        cache = self._scheduler.encoder_cache_manager
        for name in [name for name in self.stale if not cache.cached.get(name)]:
            self.stale.remove(name)
            self._evicted.append(name)
            if name in cache.freeable:
                cache._evict(name, report=True)
