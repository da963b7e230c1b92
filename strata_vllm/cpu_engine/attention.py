"""Paged attention in plain PyTorch over vLLM's [block, head, token, K+V] view."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)


def write_slots(cache: Tensor, slot_mapping: Tensor, rows: Tensor) -> None:
    """Stores [token, head, content] rows. A negative slot is padding."""
    block_size = cache.shape[2]
    written = slot_mapping >= 0
    slots = slot_mapping[written]
    rows = rows[: len(slot_mapping)][written]
    cache[slots // block_size, :, slots % block_size] = rows.to(cache.dtype)


def read_tokens(cache: Tensor, block_table: Tensor, start: int, stop: int) -> Tensor:
    """One request's [head, token, content] between two positions."""
    block_size = cache.shape[2]
    first, skipped = divmod(start, block_size)
    blocks = block_table[first : -(-stop // block_size)].long()
    return cache[blocks].transpose(0, 1).flatten(1, 2)[:, skipped : skipped + stop - start]


def requests(batch: CommonAttentionMetadata) -> Iterator[tuple[slice, int, Tensor]]:
    """For each request: its rows in the batch, its length with them, and its block table."""
    starts = batch.query_start_loc.tolist()
    for i, length in enumerate(batch.seq_lens.tolist()[: batch.num_reqs]):
        if starts[i] < starts[i + 1]:
            yield slice(starts[i], starts[i + 1]), length, batch.block_table_tensor[i]


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """Causal attention over [head, token, dim], where the queries are the last tokens."""
    key_pos = torch.arange(keys.shape[1])
    query_pos = key_pos[-queries.shape[1] :, None]
    visible = key_pos <= query_pos
    if window:
        visible &= key_pos > query_pos - window
    return scaled_dot_product_attention(
        queries[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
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
        return common_attn_metadata


class SdpaImpl(AttentionImpl):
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
        **kwargs: Any,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap:
            raise NotImplementedError("Strata's CPU engine has no ALiBi or soft-capped attention")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale
        self.sliding_window, self.kv_cache_dtype = sliding_window, kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        write_slots(kv_cache, slot_mapping, torch.cat([key, value], -1))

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
        window = self.sliding_window
        for rows, length, block_table in requests(attn_metadata):
            # Blocks before the window are not this request's and may hold NaNs, which a mask
            # would not hide.
            start = max(0, length - (rows.stop - rows.start) - window + 1) if window else 0
            context = read_tokens(kv_cache, block_table, start, length).to(query.dtype)
            keys, values = context[..., : self.head_size], context[..., self.head_size :]
            attended = attend(query[rows].transpose(0, 1), keys, values, self.scale, window)
            output[rows] = attended.transpose(0, 1)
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
