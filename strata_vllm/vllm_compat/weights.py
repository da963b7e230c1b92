"""Digests the weights that a rank computes with: as loaded, after updates, and in adapters."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch

from strata_vllm.device import Device, host
from strata_vllm.device.pages import PAGE_GRAIN, Pages, page_table
from strata_vllm.protocol import BASE_MODEL, RankWeights
from strata_vllm.vllm_compat.reach import call_after
from strata_vllm.vllm_compat.tensors import named_parameters, named_state

_PIECE_BYTES = 1 << 20

# A tensor's checksums, and its last bytes where they do not fill a grain.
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
        self._replaced = False
        self._adapters: dict[int, weakref.ref[Any]] = {}
        call_after(runner, "on_target_weights_replaced", self.doubt)
        # Training frameworks call this on the model itself, and the runner hears nothing.
        for model in self.models:
            if hasattr(model, "load_weights"):
                call_after(model, "load_weights", self.doubt)

    @property
    def models(self) -> list[Any]:
        """The model, and its drafter if this rank has one."""
        models = (self._runner.get_model(), self._runner.get_draft_model())
        return [model for model in models if model is not None]

    def changes(self, check_model: bool) -> RankWeights | None:
        if not (check_model or self._replaced or self._lora_settings):
            return None
        before = dict(self._digests)
        if check_model or self._replaced:
            self._replaced = False
            self._digests[BASE_MODEL] = self._model_digest()
        if self._lora_settings:
            self._digest_adapters()
        if self._digests == before:
            return None
        if any(self._digests[part] != digest for part, digest in before.items()):
            self.revision += 1
        return RankWeights(self._rank, self.revision, dict(self._digests))

    def load_adapter(self, request: Any) -> None:
        """vLLM would reread an evicted adapter in the request's step, after its KV is loaded."""
        if request.lora_int_id not in self._runner.list_loras():
            self._runner.add_lora(request)

    def doubt(self, result: Any = None) -> Any:
        """Has the next `changes` check the model. Passes a hooked method's result on."""
        self._replaced = True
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
            label = f"{self._lora_settings}{parts}"
            self._digests[adapter_id] = _digest(self._checksums(tensors), label)

    def _checksums(self, tensors: list[torch.Tensor]) -> list[_Sums]:
        """Runs at the speed of the memory that the tensors are in."""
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
    """In place for a dense tensor, in whatever order its dimensions lie."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    # A contiguous tensor of one element, or of none, may still have any stride.
    dense = tensor.permute(order).contiguous().as_strided([tensor.numel()], [1])
    data = dense.view(torch.uint8)
    return data.clone() if data.data_ptr() % PAGE_GRAIN else data
