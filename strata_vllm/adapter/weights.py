"""Notices when the weights that a rank computes with change: adapters, and live updates."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch

from strata_vllm.adapter.reach import call_after
from strata_vllm.device import Device, host
from strata_vllm.device.pages import PAGE_GRAIN, page_table
from strata_vllm.protocol import BASE_MODEL, Weights

_PIECE_BYTES = 1 << 20


class LiveWeights:
    """Digests come from the tensors in use, since a file can change after it was loaded."""

    def __init__(self, runner: Any, lora_config: Any, device: Device, rank: int) -> None:
        self._runner, self._device, self._rank = runner, device, rank
        self._stream = device.stream()
        self._lora_settings = lora_config and repr(
            [
                getattr(lora_config, name)
                for name in ("target_modules", "enable_tower_connector_lora")
            ]
        )
        self.revision = 0
        self._digests = {BASE_MODEL: b""}
        self._as_loaded = self._model_digest()
        self._replaced = False
        self._adapters: dict[int, weakref.ref[Any]] = {}
        call_after(runner, "on_target_weights_replaced", self._on_replaced)

    def changes(self, check_model: bool) -> Weights | None:
        if not (check_model or self._replaced or self._lora_settings):
            return None
        before = dict(self._digests)
        if check_model or self._replaced:
            self._replaced = False
            digest = self._model_digest()
            self._digests[BASE_MODEL] = b"" if digest == self._as_loaded else digest
        if self._lora_settings:
            self._digest_adapters()
        if self._digests == before:
            return None
        if any(self._digests[part] != digest for part, digest in before.items()):
            self.revision += 1
        return Weights(self._rank, self.revision, dict(self._digests))

    def _on_replaced(self, result: None) -> None:
        self._replaced = True

    def _model_digest(self) -> bytes:
        models = (self._runner.get_model(), self._runner.get_draft_model())
        return self._digest(
            [p for model in models if model is not None for p in model.parameters()]
        )

    def _digest_adapters(self) -> None:
        for (
            adapter_id,
            adapter,
        ) in self._runner.lora_manager._adapter_manager.list_adapters().items():
            known = self._adapters.get(adapter_id)
            if known and known() is adapter:
                continue
            self._adapters[adapter_id] = weakref.ref(adapter)
            parts = [[name, lora.scaling] for name, lora in sorted(adapter.loras.items())]
            tensors = [
                tensor
                for _, lora in sorted(adapter.loras.items())
                for matrices in (lora.lora_a, lora.lora_b)
                for tensor in (matrices if isinstance(matrices, list) else [matrices])
                if tensor is not None
            ]
            self._digests[adapter_id] = self._digest(tensors, f"{self._lora_settings}{parts}")

    def _digest(self, tensors: list[torch.Tensor], label: str = "") -> bytes:
        """Runs at the speed of the memory that the tensors are in."""
        digest = hashlib.sha256(label.encode())
        flat = [_bytes_of(tensor.detach()) for tensor in tensors if not tensor.is_meta]
        self._device.mark().synchronize()
        for on_gpu in (False, True):
            if not (own := [data for data in flat if data.is_cuda == on_gpu]):
                continue
            tables = []
            for data in own:
                whole = len(data) // PAGE_GRAIN * PAGE_GRAIN
                starts = np.arange(0, whole, _PIECE_BYTES)
                sizes = np.minimum(_PIECE_BYTES, whole - starts)
                tables.append(page_table(data.data_ptr() + starts, 0, sizes))
            if (pages := np.hstack(tables)).size:
                sums = self._stream.checksum(pages) if on_gpu else host.copy_pages(pages)
                digest.update(sums.tobytes())
            for data in own:
                if odd_bytes := len(data) % PAGE_GRAIN:
                    digest.update(data[-odd_bytes:].cpu().numpy())
        return digest.digest()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In place for a dense tensor, in whatever order its dimensions lie."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    # A contiguous tensor of one element, or of none, may still have any stride.
    dense = tensor.permute(order).contiguous().as_strided([tensor.numel()], [1])
    data = dense.view(torch.uint8)
    return data.clone() if data.data_ptr() % PAGE_GRAIN else data
