"""Requests made of seeded token ids, so that every system gets the very same ones."""

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple

# Ids that every model has. What they mean makes no difference to a cache.
_TOKENS = range(8, 512)
# Less than a block, so that all systems can serve the same part of a prompt.
_QUESTION_TOKENS = 8


class Request(NamedTuple):
    prompt: list[int]
    output_tokens: int
    # A request is not sent before the last one of its conversation has been answered.
    conversation: object = None
    # Nor before this many seconds after the start of its batch.
    arrival_s: float = 0.0


@functools.cache
def text(name: str, tokens: int) -> list[int]:
    return random.Random(name).choices(_TOKENS, k=tokens)


def ask(document: str, tokens: int, question: str, output_tokens: int = 1) -> Request:
    return Request(text(document, tokens) + text(question, _QUESTION_TOKENS), output_tokens)


def questions(
    documents: Sequence[str],
    tokens: int,
    count: int,
    seed: str,
    output_tokens: int,
    weights: Sequence[float] | None = None,
) -> list[Request]:
    """New questions on documents drawn independently: passes in turn would be LRU's worst case."""
    drawn = random.Random(seed).choices(documents, weights, k=count)
    return [ask(name, tokens, f"{seed} {i}", output_tokens) for i, name in enumerate(drawn)]
