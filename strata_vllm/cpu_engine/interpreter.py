"""Makes a step cheaper. Most of one is spent in Triton's interpreter, whatever the model."""

import functools
import inspect
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler as topk
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.sample import logprob
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample


def install() -> None:
    interpreter._patch_builtin = _patch_builtins
    # Overflow checks would be computed and then ignored, since only a debug build raises them.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    mamba_utils._TEMPORAL_TILES = 1  # Programs run one after another, so more only add overhead.
    # In the interpreter, these run a Python iteration for every 1,024 tokens of the vocabulary.
    register_kernels(
        {
            f"{gumbel_sample.__module__}.gumbel_sample": functools.partial(_sample, gumbel_sample),
            f"{logprob.__name__}.compute_token_logprobs": _token_logprobs,
            f"{logprob.__name__}._ranks_kernel": _ranks,
            f"{topk.__name__}.apply_top_k_top_p": _top_k_top_p,
        }
    )


@functools.cache
def _builtin_names(namespace: Any) -> list[str]:
    return [name for name, member in inspect.getmembers(namespace) if tl.core.is_builtin(member)]


def _patch_builtins(namespace: Any, builder: Any, scope: Any) -> None:
    """Caches the builtins' names. Triton's version scans for them on every function call."""
    for name in _builtin_names(namespace):
        member = getattr(namespace, name)
        if tl.core.is_builtin(member):
            interpreter._patch_attr(namespace, name, member, builder, scope)


def _sample(
    kernel: Any,
    logits: Tensor,
    requests: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    **options: Any,
) -> Tensor:
    """Gumbel-max sampling. A seed gives repeatable tokens, but not the same ones as on a GPU."""
    if options.get("logits_cache") is not None or options.get("bias") is not None:
        arguments = logits, requests, temperature, seed, pos, apply_temperature, is_drafting
        return kernel(*arguments, **options)
    sampled = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and temperature[request] > 0:
            stream = hash((int(seed[request]), int(pos[row]), is_drafting))
            noise = torch.empty(logits.shape[1]).exponential_(
                generator=torch.Generator().manual_seed(stream)
            )
            scale = temperature[request] if apply_temperature else 1
            sampled[row] = (logits[row] / scale - noise.log()).argmax()
    return sampled


def _top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **hints: Any) -> Tensor:
    return topk.apply_top_k_top_p_pytorch(logits, k, p)


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return torch.log_softmax(logits.float(), -1).gather(-1, token_ids.long())


def _ranks(
    output: Tensor, logits: Tensor, _: int, token_ids: Tensor, *args: Any, **kw: Any
) -> None:
    output.copy_((logits >= logits.gather(-1, token_ids.long()[:, None])).sum(-1))
