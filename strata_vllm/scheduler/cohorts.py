"""Merges the cold prefills that vLLM would repeat.

It does so when it cuts a prefill short to admit others, has no prefix cache, or keeps no
window or state where two prompts fork.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable

from strata_vllm.scheduler.shape import Engine, Sequence, Wait

# A shorter shared prefix is computed sooner than it is waited for.
LEAST_SHARED_TOKENS = 256


def follow(
    engine: Engine, sequence: Sequence, have: int, prefilling: Collection[Sequence]
) -> Wait | None:
    """Finds a request that is about to compute what this one needs after `have` tokens."""
    for leader in prefilling:
        shared = _shared_tokens(engine, sequence, leader, have)
        if shared and _will_supply(engine, leader, shared):
            break
    else:
        return None
    if leader.junction_tokens <= leader.computed_tokens:
        leader.junction_tokens = shared
    return lambda: leader in prefilling and _will_supply(engine, leader, shared)


def _will_supply(engine: Engine, leader: Sequence, shared: int) -> bool:
    if engine.prefix_caching:
        return leader.computed_tokens < shared
    return leader.store_tokens >= shared  # through DRAM, once its prefill has ended


def next_fork(engine: Engine, sequence: Sequence, have: int, others: Iterable[Sequence]) -> int:
    """Where the first of the others that shares more than `have` tokens leaves it, or 0."""
    shares = (_shared_tokens(engine, o, sequence, have) for o in others if o is not sequence)
    return next(filter(None, shares), 0)


def _shared_tokens(engine: Engine, follower: Sequence, leader: Sequence, have: int) -> int:
    """How much of the leader's prefix the follower can use, or 0 if too little beyond `have`."""
    unit = engine.groups[0].block_tokens // engine.groups[0].hashes_per_block
    ours, theirs = follower.hashes, leader.hashes
    stop = min(len(ours), len(theirs), (follower.prompt_tokens - engine.reserved_tokens) // unit)
    # One that has already waited sees it through.
    least = max(engine.alignment_tokens, 0 if follower.joined_cohort else LEAST_SHARED_TOKENS)
    probe = (have + least - 1) // unit
    if probe >= stop or ours[probe] != theirs[probe] or follower.salt != leader.salt:
        return 0
    return engine.align(
        unit * bisect_left(range(stop), True, probe, key=lambda i: ours[i] != theirs[i])
    )
