"""Makes a step cheaper. Most of one is spent in Triton's interpreter, whatever the model."""

import functools
import inspect
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.sample import logprob
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample


def install() -> None:
    interpreter._patch_builtin = _patch_builtins
    mamba_utils._TEMPORAL_TILES = 1  # Programs run one after another, so more only add overhead.
    # Interpreted, these take a turn of Python for each 1,024 words of the vocabulary.
    register_kernels(
        {
            f"{gumbel_sample.__module__}.gumbel_sample": functools.partial(_sample, gumbel_sample),
            f"{logprob.__name__}.compute_token_logprobs": _token_logprobs,
            f"{logprob.__name__}._ranks_kernel": _ranks,
        }
    )


@functools.cache
def _builtin_names(namespace: Any) -> list[str]:
    return [name for name, member in inspect.getmembers(namespace) if tl.core.is_builtin(member)]


def _patch_builtins(namespace: Any, builder: Any, scope: Any) -> None:
    """Triton's own searches its whole language again on every call of every function."""
    for name in _builtin_names(namespace):
        member = getattr(namespace, name)
        if tl.core.is_builtin(member):
            interpreter._patch_attr(namespace, name, member, builder, scope)


def _sample(
    kernel: Any, logits: Tensor, requests: Tensor, temperature: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    is_plain = kwargs.get("logits_cache") is None and kwargs.get("bias") is None
    if is_plain and not temperature[requests.long()].any():
        return logits.argmax(-1)
    return kernel(logits, requests, temperature, *args, **kwargs)


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return torch.log_softmax(logits.float(), -1).gather(-1, token_ids.long())


def _ranks(
    output: Tensor, logits: Tensor, _: int, token_ids: Tensor, *args: Any, **kw: Any
) -> None:
    output.copy_((logits >= logits.gather(-1, token_ids.long()[:, None])).sum(-1))
