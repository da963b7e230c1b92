"""Multi-head latent attention in plain PyTorch, over vLLM's cache of one latent a token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from strata_vllm.cpu_engine.attention import SdpaBackend, SdpaMetadataBuilder, attend
from strata_vllm.cpu_engine.paging import Pager, requests


@dataclass
class MlaMetadata:
    """Reports no decodes, so that vLLM hands every token to `forward_mha`."""

    batch: CommonAttentionMetadata
    num_actual_tokens: int
    num_prefills: int
    num_decodes: int = 0
    num_decode_tokens: int = 0


class MlaMetadataBuilder(SdpaMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MlaMetadata:
        batch = common_attn_metadata
        return MlaMetadata(batch, batch.num_actual_tokens, batch.num_reqs)


class MlaImpl(MLAAttentionImpl):
    supports_dcp = can_return_lse_for_decode = True  # As in SdpaImpl.

    def __init__(self, *, scale: float, kv_cache_dtype: str, kv_b_proj: Any, **sizes: Any) -> None:
        if sizes["sliding_window"]:
            raise NotImplementedError("Strata's CPU engine has no sliding-window MLA")
        self.scale, self.kv_b_proj = scale, kv_b_proj
        self.num_heads, self.head_size = sizes["num_heads"], sizes["head_size"]
        self.rank, self.nope_dim = sizes["kv_lora_rank"], sizes["qk_nope_head_dim"]
        self.pager = Pager(kv_cache_dtype, self.dcp_world_size)

    def do_kv_cache_update(
        self,
        latent: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        slots: Tensor,
        _: str,
        scale: Tensor,
        *args: Any,
    ) -> None:
        rows = torch.cat([latent[:, None], k_pe], -1) / scale
        self.pager.write(cache[:, None], slots.flatten(), rows)

    def forward_mha(
        self,
        q: Tensor,
        latent: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        metadata: MlaMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        # Attends in the latent space, so that the context is never projected up.
        up = self.kv_b_proj.weight.view(self.num_heads, -1, self.rank)
        key_up, value_up = up[:, : self.nope_dim], up[:, self.nope_dim :]
        q = q.transpose(0, 1)
        queries = torch.cat([q[..., : self.nope_dim] @ key_up, q[..., self.nope_dim :]], -1)
        for rows, length, block_table in requests(metadata.batch):
            context = self.pager.read(cache[:, None], block_table, 0, length)
            context = context.to(q.dtype) * k_scale
            # Values as wide as the keys keep torch on its fused kernel.
            attended = attend(queries[:, rows], context, context, self.scale)[..., : self.rank]
            output[rows] = (attended @ value_up.mT).transpose(0, 1).flatten(1)

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("every token goes through forward_mha")


class MlaBackend(SdpaBackend):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaMetadataBuilder]:
        return MlaMetadataBuilder
