"""Scales a trace down and keeps its reuse: whole conversations, in order, with shorter blocks."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.serving.prompts import Request, text
from strata_vllm.simulator.trace import Request as TraceRequest
from strata_vllm.simulator.trace import Trace

# A block in more than this share of all requests is a system prompt and marks no conversation.
_COMMON_SHARE = 0.02
_DRAWS = 10


class Turn(NamedTuple):
    request: TraceRequest
    conversation: object


def conversations(trace: Trace) -> list[object]:
    """For each request, a name that it shares with the other turns of its conversation."""
    uses = Counter(block for request in trace.requests for block in request.hashes)
    common = _COMMON_SHARE * len(trace.requests)
    return [
        next((block for block in request.hashes if uses[block] <= common), number)
        for number, request in enumerate(trace.requests)
    ]


def sample(trace: Trace, count: int, load: float) -> list[Turn]:
    """Whole conversations with about `count` requests, in order of arrival.

    A run of consecutive requests would lose every long reuse distance. Conversations keep their
    gaps and start `load` times sooner, or so few would hardly ever compete for the cache.
    """
    by_name: dict[object, list[Turn]] = {}
    starts: dict[object, float] = {}
    for request, name in zip(trace.requests, conversations(trace), strict=True):
        start = starts.setdefault(name, request.arrival_s)
        moved = request._replace(arrival_s=request.arrival_s - start + start / load)
        by_name.setdefault(name, []).append(Turn(moved, name))

    def draw(seed: int) -> list[Turn]:
        chosen: list[Turn] = []
        for turns in random.Random(seed).sample(list(by_name.values()), len(by_name)):
            if len(chosen) + len(turns) <= count:
                chosen += turns
        return sorted(chosen, key=lambda turn: turn.request.arrival_s)

    # Reuse is heavy-tailed, so a small sample can have far more or less of it than the trace.
    target = trace.ceiling
    return min(map(draw, range(_DRAWS)), key=lambda turns: abs(part(trace, turns).ceiling - target))


def part(trace: Trace, turns: Sequence[Turn]) -> Trace:
    requests = [turn.request for turn in turns]
    distinct = {block for request in requests for block in request.hashes}
    return Trace(requests, trace.block_tokens, len(distinct))


def to_requests(
    trace: Trace, turns: Sequence[Turn], block_tokens: int, output_tokens: int
) -> list[Request]:
    """Each block of the trace becomes `block_tokens` tokens."""
    requests = []
    for number, (request, name) in enumerate(turns):
        prompt = [token for block in request.hashes for token in text(block.hex(), block_tokens)]
        rest = request.tokens % trace.block_tokens * block_tokens // trace.block_tokens
        requests.append(Request(prompt + text(f"tail {number}", max(1, rest)), output_tokens, name))
    return requests
