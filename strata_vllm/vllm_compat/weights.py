"""Digests of a rank's weights: as loaded, after live updates, and of its LoRA adapters."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch

from strata_vllm.device import Device, host
from strata_vllm.device.pages import PAGE_GRAIN, Pages, page_table
from strata_vllm.protocol import BASE_MODEL, RankWeights
from strata_vllm.vllm_compat.patching import call_after
from strata_vllm.vllm_compat.tensors import loaded_models, named_parameters, named_state

_PIECE_BYTES = 1 << 20

# A tensor's checksums, and its trailing bytes that are too few for the checksum kernel.
_Sums = tuple[bytes, bytes]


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
        self._loaded_state, self.as_loaded = self._read_models()[1:]
        self._dirty = False
        self._adapters: dict[int, weakref.ref[Any]] = {}
        call_after(runner, "on_target_weights_replaced", self.mark_dirty)
        # Training frameworks call this on the model itself, without telling the runner.
        for model in self.models:
            if hasattr(model, "load_weights"):
                call_after(model, "load_weights", self.mark_dirty)

    @property
    def models(self) -> list[Any]:
        return loaded_models(self._runner)

    def changes(self, check_model: bool) -> RankWeights | None:
        """The digests, if they have changed. The model is read only if asked for, or if dirty."""
        if not (check_model or self._dirty or self._lora_settings):
            return None
        before = dict(self._digests)
        if check_model or self._dirty:
            self._dirty = False
            self._digests[BASE_MODEL] = self._model_digest()
        if self._lora_settings:
            self._digest_adapters()
        if self._digests == before:
            return None
        if any(self._digests[part] != digest for part, digest in before.items()):
            self.revision += 1
        return RankWeights(self._rank, self.revision, dict(self._digests))

    def load_adapter(self, request: Any) -> None:
        """Reloads an adapter that vLLM has evicted, so that it is checked before its KV is loaded.

        vLLM would do so only in the request's first step. The scheduler is not told of evictions.
        """
        if request.lora_int_id not in self._runner.list_loras():
            self._runner.add_lora(request)

    def mark_dirty(self, result: Any = None) -> Any:
        """Makes the next `changes` read the model. Returns `result`, to suit `call_after`."""
        self._dirty = True
        return result

    def _model_digest(self) -> bytes:
        """Empty for the weights as they were loaded. It is part of the keys on disk."""
        parameters, state, by_model = self._read_models()
        if by_model == self.as_loaded:
            return b""
        # The namespace already covers the state that was loaded.
        return parameters + (b"" if state == self._loaded_state else state)

    def _read_models(self) -> tuple[bytes, bytes, list[bytes]]:
        """Digests of all parameters, of all other state, and of each model as a whole."""
        parameters: list[_Sums] = []
        state: list[_Sums] = []
        by_model = []
        for model in self.models:
            own, others = named_parameters(model), named_state(model)
            tensors = own | others
            sums = dict(zip(tensors, self._checksums(list(tensors.values())), strict=True))
            parameters += [sums[name] for name in own]
            state += [sums[name] for name in sorted(others)]
            names = sorted(tensors)
            shapes = [(name, tensors[name].dtype, *tensors[name].shape) for name in names]
            by_model.append(_digest([sums[name] for name in names], str(shapes)))
        return _digest(parameters), _digest(state), by_model

    def _digest_adapters(self) -> None:
        adapters = self._runner.lora_manager._adapter_manager.list_adapters()
        for adapter_id, adapter in adapters.items():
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
            label = f"{self._lora_settings}{parts}"
            self._digests[adapter_id] = _digest(self._checksums(tensors), label)

    def _checksums(self, tensors: list[torch.Tensor]) -> list[_Sums]:
        """Computed where each tensor lies, on the GPU or on the CPU."""
        flat = [_bytes_of(tensor.detach()) for tensor in tensors]
        tables = [_pieces(data) for data in flat]
        sums = [b""] * len(flat)
        self._device.mark().synchronize()
        for on_gpu in (False, True):
            if own := [
                i for i, data in enumerate(flat) if data.is_cuda == on_gpu and tables[i].size
            ]:
                pages = np.hstack([tables[i] for i in own])
                found = self._stream.checksum(pages) if on_gpu else host.copy_pages(pages)
                ends = np.cumsum([tables[i].shape[1] for i in own])
                for i, part in zip(own, np.split(found, ends[:-1]), strict=True):
                    sums[i] = part.tobytes()
        rests = (data[len(data) // PAGE_GRAIN * PAGE_GRAIN :].cpu().numpy() for data in flat)
        return [(own_sums, rest.tobytes()) for own_sums, rest in zip(sums, rests, strict=True)]


def _pieces(data: torch.Tensor) -> Pages:
    whole = len(data) // PAGE_GRAIN * PAGE_GRAIN
    starts = np.arange(0, whole, _PIECE_BYTES)
    return page_table(data.data_ptr() + starts, 0, np.minimum(_PIECE_BYTES, whole - starts))


def _digest(tensors: list[_Sums], label: str = "") -> bytes:
    parts = [label.encode(), *(sums for sums, _ in tensors), *(rest for _, rest in tensors)]
    return hashlib.sha256(b"".join(parts)).digest()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes in memory order. A dense tensor is not copied, even if it is transposed."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    # A contiguous tensor of one element, or of none, may still have any stride.
    dense = tensor.permute(order).contiguous().as_strided([tensor.numel()], [1])
    data = dense.view(torch.uint8)
    return data.clone() if data.data_ptr() % PAGE_GRAIN else data
