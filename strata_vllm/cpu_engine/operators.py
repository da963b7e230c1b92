"""Plain PyTorch for the compiled operators that vLLM's CPU code paths call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import register_cpu_gdn_attention_ops

from strata_vllm.cpu_engine.recurrent import conv_update, gated_delta_net


def install() -> None:
    # Layers look these up when they are built, and then run their own PyTorch versions.
    for name in ("gelu_new", "gelu_fast", "gelu_quick", "gelu_tanh", "gelu_and_mul"):
        setattr(torch.ops._C, name, None)
    torch.ops._C.causal_conv1d_update_cpu_vec = conv_update
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = mixture_of_experts
    register_cpu_gdn_attention_ops()  # First, or a layer would do it later and clash with ours.
    torch.ops.vllm.cpu_gdn_attention_core = gated_delta_net


def mixture_of_experts(
    output: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    is_input_weighted: bool,
    activation: str,
    isa: Any,
) -> None:
    total = torch.zeros_like(x)
    for expert in experts.unique().tolist():
        tokens, choice = torch.where(experts == expert)
        hidden = linear(x[tokens], w13[expert], None if w13_bias is None else w13_bias[expert])
        hidden = _gate(hidden, activation)
        hidden = linear(hidden, w2[expert], None if w2_bias is None else w2_bias[expert])
        if not is_input_weighted:
            hidden = hidden * weights[tokens, choice, None].to(x.dtype)
        total.index_add_(0, tokens, hidden)
    output.copy_(total)


def _gate(hidden: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        gate, up = hidden.chunk(2, -1)
        return silu(gate) * up
    if activation == "swigluoai":  # gpt-oss, with its fixed constants.
        gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    raise NotImplementedError(f"Strata's CPU engine has no {activation} experts")
