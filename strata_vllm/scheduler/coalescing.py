"""Coalesces requests: one waits for a prefix that another is computing, and does not repeat it.

vLLM repeats one when it cuts a prefill short to admit others, has no prefix cache, or keeps no
window or state where two prompts fork.
"""

from bisect import bisect_left
from collections.abc import Iterable

from strata_vllm.cache.engine import EngineConfig
from strata_vllm.scheduler.request import LOADING, PREFILLING, Request, WaitForPrefill

# A shorter shared prefix is computed sooner than it is waited for.
LEAST_SHARED_TOKENS = 256


def find_leader(
    engine: EngineConfig, request: Request, hit_tokens: int, leaders: Iterable[Request]
) -> WaitForPrefill | None:
    """Finds a request that is about to compute what this one needs after `hit_tokens`."""
    for leader in leaders:
        shared = _shared_tokens(engine, request, leader, hit_tokens)
        if shared and will_supply(engine, wait := WaitForPrefill(leader, shared)):
            return wait
    return None


def will_supply(engine: EngineConfig, wait: WaitForPrefill) -> bool:
    """Whether the leader has yet to make the shared tokens available."""
    leader, shared = wait.leader, wait.shared_tokens
    if leader.state is not PREFILLING and leader.state is not LOADING:
        return False
    if engine.prefix_caching:
        return leader.computed_tokens < shared
    return leader.max_save_tokens >= shared  # through DRAM, once its prefill has ended


def next_fork(
    engine: EngineConfig, request: Request, hit_tokens: int, others: Iterable[Request]
) -> int:
    """Where the first of the others that shares more than `hit_tokens` leaves it, or 0."""
    shares = (_shared_tokens(engine, o, request, hit_tokens) for o in others if o is not request)
    return next(filter(None, shares), 0)


def _shared_tokens(engine: EngineConfig, follower: Request, leader: Request, hit: int) -> int:
    """How much of the leader's prefix the follower can use, or 0 if too little beyond `hit`."""
    unit = engine.groups[0].block_tokens // engine.groups[0].hashes_per_block
    ours, theirs = follower.hashes, leader.hashes
    stop = min(len(ours), len(theirs), (follower.prompt_tokens - engine.reserved_tokens) // unit)
    # Skip the minimum for a request that is already waiting.
    least = max(engine.alignment_tokens, 0 if follower.coalesced else LEAST_SHARED_TOKENS)
    probe = (hit + least - 1) // unit
    same_weights = follower.weights_digest == leader.weights_digest
    if probe >= stop or ours[probe] != theirs[probe] or not same_weights:
        return 0
    return engine.align(
        unit * bisect_left(range(stop), True, probe, key=lambda i: ours[i] != theirs[i])
    )
