"""vLLM's compiled operators that Strata calls."""

from vllm._custom_ops import swap_blocks_batch

__all__ = ["swap_blocks_batch"]
