"""What a server answered, and whether two answers are the same."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]
    text: str
    prompt_tokens: int
    cached_tokens: int  # From the GPU's prefix cache and the connector together.
    ttft_s: float


def agree(a: Completion, b: Completion, tolerance: float = 1e-3) -> bool:
    """Same tokens and close log-probabilities. The default suits float32; bf16 needs about 0.1."""
    if not a.tokens or a.tokens != b.tokens:
        return False
    return all(abs(x - y) <= tolerance for x, y in zip(a.logprobs, b.logprobs, strict=True))


def read_stream(lines: Iterable[str], sent_at: float) -> Completion:
    """Collects the first choice of a streamed reply, from either completion endpoint."""
    tokens: list[int] = []
    logprobs: list[float] = []
    text, ttft_s, usage = "", 0.0, None
    for line in lines:
        if not line.startswith("data: {"):
            continue
        chunk = json.loads(line.removeprefix("data: "))
        if "error" in chunk:
            raise ValueError(chunk["error"])
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            if choice["index"] != 0 or not choice.get("token_ids"):
                continue
            ttft_s = ttft_s or time.perf_counter() - sent_at
            tokens += choice["token_ids"]
            scores = choice.get("logprobs") or {}
            if "delta" in choice:
                text += choice["delta"].get("content") or ""
                logprobs += [entry["logprob"] for entry in scores.get("content", [])]
            else:
                text += choice["text"]
                logprobs += scores.get("token_logprobs", [])
    if usage is None:
        raise ValueError("the stream ended early")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Completion(tokens, logprobs, text, usage["prompt_tokens"], cached, ttft_s)
