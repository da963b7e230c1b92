"""Finds the tensors of a loaded model that came from its checkpoint.

Non-persistent buffers are left out. They are scratch space, or are derived from the rest.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.offloader import get_offloader

# Attributes in which some quantization kernels keep weights that are in no parameter.
_PACKED = re.compile(r"b12x_\w+_weight|_b12x_prepared_experts|torchao_shards")


def loaded_models(runner: Any) -> list[Any]:
    """The model, and its drafter if this rank has one."""
    return [model for model in (runner.get_model(), runner.get_draft_model()) if model is not None]


def named_parameters(model: Any) -> dict[str, torch.Tensor]:
    # The prefetch offloader points the parameters of many layers at one buffer that they refill.
    offloaded = {
        id(parameter._param): parameter._cpu_storage
        for module in getattr(get_offloader(), "module_offloaders", ())
        for parameter in module._param_offloaders.values()
    }
    found = ((name, offloaded.get(id(value), value)) for name, value in model.named_parameters())
    return dict(item for name, value in found for item in _leaves(name, value))


def named_state(model: Any) -> dict[str, torch.Tensor]:
    """Persistent buffers, such as the KV cache's scales, and packed weights."""
    found: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules():
        for name, value in module._buffers.items():
            if name not in module._non_persistent_buffers_set:
                found.update(_leaves(f"{prefix}.{name}", value))
        for name in filter(_PACKED.fullmatch, vars(module)):
            found.update(_leaves(f"{prefix}.{name}", vars(module)[name]))
    return found


def _leaves(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Unpacks wrappers and containers into the plain tensors that hold their data."""
    parts: dict[Any, Any] = {}
    if hasattr(value, "__tensor_flatten__"):  # TorchAO's wrappers
        parts = {part: getattr(value, part) for part in value.__tensor_flatten__()[0]}
    elif hasattr(value, "partitions"):  # vLLM's SharedWeightParameter
        parts = value.partitions
    elif isinstance(value, torch.Tensor):
        # A kernel that has repacked a weight may free the original's storage.
        if not value.is_meta and value.untyped_storage().nbytes():
            yield name.replace(".base_layer", ""), value  # LoRA wraps the layers
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for key, part in parts.items():
        yield from _leaves(f"{name}.{key}", part)
