"""Scales a trace down and keeps its reuse: whole conversations, in order, with shorter blocks."""

import random
from collections import Counter
from collections.abc import Sequence

from benchmarks.serving.prompts import Request, text
from strata_vllm.simulator import trace as traces

# A block in more than this share of all requests is a system prompt and marks no conversation.
_COMMON_SHARE = 0.02


def conversations(trace: traces.Trace) -> list[object]:
    """For each request, a name that it shares with the other turns of its conversation."""
    uses = Counter(block for request in trace.requests for block in request.hashes)
    common = _COMMON_SHARE * len(trace.requests)
    return [
        next((block for block in request.hashes if uses[block] <= common), number)
        for number, request in enumerate(trace.requests)
    ]


def scale(
    trace: traces.Trace, count: int, block_tokens: int, max_tokens: int, output_tokens: int
) -> list[Request]:
    """About `count` requests. A run of consecutive ones would lose every long reuse distance."""
    names = conversations(trace)
    turns = Counter(names)
    chosen = set()
    for name in random.Random(0).sample(list(turns), len(turns)):
        if turns[name] <= count:
            chosen.add(name)
            count -= turns[name]
    requests = []
    for number, (request, name) in enumerate(zip(trace.requests, names, strict=True)):
        if name in chosen:
            prompt = [t for block in request.hashes for t in text(block.hex(), block_tokens)]
            rest = request.tokens % trace.block_tokens * block_tokens // trace.block_tokens
            prompt += text(f"tail {number}", max(1, rest))
            requests.append(Request(prompt[: max_tokens - output_tokens], output_tokens, name))
    return requests


def distinct_tokens(requests: Sequence[Request], block_tokens: int) -> int:
    """What a cache that keeps everything would have to compute."""
    prefixes: set[int] = set()
    partial = 0
    for request in requests:
        prefix, rest = 0, len(request.prompt) % block_tokens
        for start in range(0, len(request.prompt) - rest, block_tokens):
            prefixes.add(prefix := hash((prefix, *request.prompt[start : start + block_tokens])))
        partial += rest
    return len(prefixes) * block_tokens + partial
