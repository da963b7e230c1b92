"""Follows the engine's calls that can replace weights, and what the old weights left behind."""

from collections.abc import Callable
from typing import Any

from strata_vllm.vllm_compat.reach import call_before


class WeightCalls:
    """Calls `doubt` when an adapter may have changed, and with True if the model may have."""

    def __init__(self, engine: Any, doubt: Callable[[bool], None]) -> None:
        self._engine = engine
        self._removed: set[int] = set()
        self._due: dict[int, Any] = {}

        def on_rpc(method: Any, *_: Any, **__: Any) -> None:
            if method != "has_incomplete_weight_update":  # a readiness probe
                doubt(True)

        if hasattr(engine, "add_lora"):
            # Reloads, weight transfers and a trainer's own methods all go through this.
            call_before(engine, "collective_rpc", on_rpc)
            call_before(engine, "add_lora", lambda *_, **__: doubt(False))
            call_before(engine, "remove_lora", lambda lora_id: self._removed.add(lora_id))

    def expect(self, lora: Any) -> None:
        """vLLM may read this request's adapter anew in its first step, after its lookup."""
        if lora.load_inplace or lora.lora_int_id in self._removed:
            self._removed.discard(lora.lora_int_id)
            self._due[lora.lora_int_id] = lora

    def load_adapters(self) -> None:
        """Has them read now, so that a lookup knows their weights. The engine must be awake."""
        while self._due:
            self._engine.add_lora(self._due.popitem()[1])


class EncoderOutputs:
    """vLLM finds an encoder's output by its input, whatever weights computed it."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Of old weights, and still held for a running request.
        self.stale: set[str] = set()
        self._evicted: list[str] = []

    def forget_all(self) -> None:
        self.stale.update(self._scheduler.encoder_cache_manager.cached)
        self._evict()

    def are_stale(self, request: Any) -> bool:
        self._evict()
        return any(item.identifier in self.stale for item in request.mm_features)

    def tell_workers(self, output: Any) -> None:
        """vLLM would not, for an item that is scheduled again in the same step."""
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
