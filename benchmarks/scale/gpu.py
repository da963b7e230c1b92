"""How long a step of Llama-3.1-8B in bf16 takes on an H100."""

from collections.abc import Sequence

LAYERS = 32
TOKEN_BYTES = 131_072

# A roofline at 600 TFLOP/s and 2.8 TB/s. No GPU has checked it.
_WEIGHTS_S = 15e9 / 2.8e12
_TOKEN_S = 14e9 / 600e12
# One query attending to one key, in every head and layer.
_PAIR_S = 4 * LAYERS * 4096 / 600e12
# Reading one token's KV.
_CONTEXT_TOKEN_S = TOKEN_BYTES / 2.8e12


def step_seconds(batch: Sequence[tuple[int, int]]) -> float:
    """The batch has each request's cached tokens and its new ones."""
    dense = max(_WEIGHTS_S, _TOKEN_S * sum(new for _, new in batch))
    attention = sum(
        max(_PAIR_S * new * (cached + new / 2), _CONTEXT_TOKEN_S * (cached + new))
        for cached, new in batch
    )
    return dense + attention
