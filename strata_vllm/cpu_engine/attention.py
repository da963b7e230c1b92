"""Paged attention in plain PyTorch."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)

from strata_vllm.cpu_engine.paging import Pager, requests


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over [head, token, dim], where the queries are the last tokens."""
    key_pos = torch.arange(keys.shape[1])
    query_pos = key_pos[-queries.shape[1] :, None]
    mask = key_pos <= query_pos
    if window:
        mask &= key_pos > query_pos - window
    if sinks is not None:
        # A sink is one more key, with a fixed score for each head and no value.
        keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        mask = pad(mask.to(queries.dtype).log(), (0, 1)).repeat(1, len(sinks), 1, 1)
        mask[..., -1] = sinks[:, None]
    return scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
    )[0]


class SdpaMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        if not common_attn_metadata.causal or any(
            (common_attn_metadata.mm_req_doc_ranges or {}).values()
        ):
            raise NotImplementedError("Strata's CPU engine has only causal attention")
        return common_attn_metadata


class SdpaImpl(AttentionImpl):
    # vLLM requires both for context parallelism. Here every rank just reads the whole context.
    supports_dcp = can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *args: Any,
        sinks: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap:
            raise NotImplementedError("Strata's CPU engine has no ALiBi or soft-capped attention")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale
        self.sliding_window, self.kv_cache_dtype = sliding_window, kv_cache_dtype
        self.sinks = sinks
        self.pager = Pager(kv_cache_dtype, self.dcp_world_size)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        rows = torch.cat([key / layer._k_scale_float, value / layer._v_scale_float], -1)
        self.pager.write(kv_cache, slot_mapping, rows)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        if attn_metadata is None:
            return output.zero_()
        window, scale = self.sliding_window, self.scale * layer._k_scale_float
        for rows, length, block_table in requests(attn_metadata):
            # Blocks before the window are not this request's and may hold NaNs, which a mask
            # would not hide.
            start = max(0, length - (rows.stop - rows.start) - window + 1) if window else 0
            context = self.pager.read(kv_cache, block_table, start, length).to(query.dtype)
            keys, values = context[..., : self.head_size], context[..., self.head_size :]
            attended = attend(query[rows].transpose(0, 1), keys, values, scale, window, self.sinks)
            output[rows] = attended.transpose(0, 1) * layer._v_scale_float
        return output


class SdpaBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[AttentionImpl]:
        return SdpaImpl

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return SdpaMetadataBuilder
