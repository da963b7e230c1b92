"""Layers that keep a state in place of KV: short convolutions and the gated delta rule."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _resolve_layer_name


def convolve(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Continues a causal convolution over [token, dim]. Advances `state`, [dim, past inputs]."""
    history = torch.cat([state.to(x.dtype), x.T], -1)
    state.copy_(history[:, -state.shape[1] :])
    return conv1d(history, weight.view(len(weight), 1, -1), bias, groups=len(weight)).T


def conv_update(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    query_start_loc: Tensor | None,
    pad_slot: int,
) -> Tensor:
    """One decode step: a token for each request."""
    if query_start_loc is not None or states.shape[-1] != weight.shape[-1] - 1:
        raise NotImplementedError("Strata's CPU engine cannot speculate on recurrent layers")
    output = torch.zeros_like(x)
    for i, slot in enumerate(slots.tolist()):
        if slot != pad_slot:
            output[i] = convolve(x[i, None], states[slot], weight, bias)
    return silu(output) if activation else output


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """Inputs are [token, head, ...]. Advances `state`, [head, value dim, key dim]."""
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    memory, output = state.float(), torch.empty_like(v)
    for t in range(len(v)):
        memory = memory * decay[t, :, None, None]
        error = (v[t, ..., None] - memory @ k[t]) * beta[t, :, None, None]
        memory = memory + error * k[t].mT
        output[t] = (memory @ q[t])[..., 0]
    state.copy_(memory)
    return output * k.shape[2] ** -0.5


def gated_delta_net(qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, layer_name: Any) -> None:
    """The core of a Qwen3-Next linear-attention layer, for prefills and decodes alike."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    if layer.num_spec:
        raise NotImplementedError("Strata's CPU engine cannot speculate on recurrent layers")
    batch = context.attn_metadata[layer.prefix]
    conv_states, states = layer.kv_cache[:2]
    conv_states = conv_states if is_conv_state_dim_first() else conv_states.mT
    decay = torch.exp(-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias))
    beta = b.float().sigmoid()

    def advance(slot: int, rows: slice) -> None:
        mixed = convolve(qkv[rows], conv_states[slot], layer.conv1d.weight, layer.conv1d.bias)
        q, k, v = (x[0].float() for x in layer.rearrange_mixed_qkv(silu(mixed)))
        output[rows] = delta_rule(q, k, v, decay[rows], beta[rows], states[slot])

    starts = batch.non_spec_query_start_loc.tolist()
    for i in range(batch.num_decodes + batch.num_prefills):
        slot, start = int(batch.non_spec_state_indices_tensor[i]), starts[i]
        if batch.has_initial_state is not None and not batch.has_initial_state[i]:
            conv_states[slot], states[slot] = 0, 0
        # vLLM may ask for a copy of the state from the middle of a prefill, for its prefix cache.
        checkpoint = batch.checkpoint
        if checkpoint and checkpoint.offsets[i] and (copy := int(checkpoint.state_indices[i])):
            start += checkpoint.offsets[i]
            advance(slot, slice(starts[i], start))
            conv_states[copy], states[copy] = conv_states[slot], states[slot]
        if start < starts[i + 1]:
            advance(slot, slice(start, starts[i + 1]))
