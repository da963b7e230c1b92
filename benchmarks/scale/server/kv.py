"""The KV that the paced worker writes in place of a model's, and the check of every hit."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The one token that is ever generated. No prompt has it.
GENERATED_TOKEN = 7
# Wrong KV passes for right once in this many tokens checked.
_ROWS = 4093


def sample_rows(layers: int, token_bytes: int) -> NDArray[np.uint8]:
    """By [layer, row, byte]: normal bf16 values, with a spread of their own in each channel."""
    rng, channels = np.random.default_rng(0), token_bytes // 2
    values = rng.normal(size=(layers, _ROWS, channels)) * rng.lognormal(size=(layers, 1, channels))
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)


class Places(NamedTuple):
    """Where some tokens' KV lies, and which row each one should have."""

    blocks: NDArray[np.int64]
    offsets: NDArray[np.int64]
    rows: NDArray[np.int64]

    @classmethod
    def join(cls, parts: Iterable[Places]) -> Places:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def write(self, pages: NDArray[np.uint8], rows: NDArray[np.uint8]) -> None:
        """`pages` is one layer's KV by [block, offset, byte], and `rows` that layer's sample."""
        pages[self.blocks, self.offsets] = rows[self.rows]

    def wrong_blocks(self, pages: NDArray[np.uint8], rows: NDArray[np.uint8]) -> set[int]:
        found, expected = pages[self.blocks, self.offsets], rows[self.rows]
        if np.array_equal(found, expected):
            return set()
        return set(self.blocks[(found != expected).any(axis=1)].tolist())


class RequestKv:
    """One request's blocks. As in a model, a token's KV depends on all the tokens before it."""

    def __init__(
        self, tokens: Sequence[int], most_generated: int, blocks: Sequence[int], block_tokens: int
    ) -> None:
        self.prompt_tokens, self._block_tokens = len(tokens), block_tokens
        self._blocks = np.array(blocks, np.int64)
        ids = np.concatenate([tokens, np.full(most_generated, GENERATED_TOKEN)])
        self._rows = np.cumsum(ids * np.arange(1, len(ids) + 1)) % _ROWS
        self._computed = 0

    def add_blocks(self, blocks: Sequence[int]) -> None:
        self._blocks = np.append(self._blocks, blocks)

    def advance(self, cached: int, new: int) -> tuple[Places, Places]:
        """For a step: the places to check, which this request has not computed, and to write.

        One token is checked in every block, at an offset that moves from block to block.
        """
        checked = np.arange(cached - 1, self._computed - 1, 1 - self._block_tokens)
        if cached > self._computed:
            checked = np.append(checked, self._computed)
        self._computed = cached + new
        return self._places(checked), self._places(np.arange(cached, cached + new))

    def _places(self, positions: NDArray[np.int64]) -> Places:
        numbers, offsets = np.divmod(positions, self._block_tokens)
        return Places(self._blocks[numbers], offsets, self._rows[positions])
