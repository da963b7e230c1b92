"""Lookups: the longest hit, and the spans that it loads."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_vllm.cache.engine import CacheGroup, EngineConfig, HashedRequest
from strata_vllm.cache.extent import READABLE, Extent, Span, disk_bytes, total_blocks
from strata_vllm.cache.index import Index
from tests.cache.driver import Cache, fresh

GROUPS = [
    CacheGroup(0, 2, 2),
    CacheGroup(1, 1, 1, skipped_tokens=lambda tokens: max(0, tokens - 5)),
    CacheGroup(2, 4, 4, skipped_tokens=lambda tokens: max(0, tokens - 1), recurrent=True),
]


def request_of(tokens, digest=b"weights"):
    hashes = [hashlib.sha256(bytes(tokens[: n + 1])).digest() for n in range(len(tokens))]
    return HashedRequest(hashes, len(tokens), digest)


@given(
    groups=st.sampled_from([GROUPS[:1], GROUPS[:2], GROUPS[::2], GROUPS, GROUPS[1:]]),
    runs=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 24), st.integers(1, 24), st.integers(0, 40)),
        max_size=30,
    ),
    local=st.integers(0, 5),
)
def test_a_match_is_the_deepest_resume_that_every_group_can_serve(groups, runs, local):
    index, stored, local = Index(EngineConfig(groups, 4, 100, 100)), set(), local * 4
    for which, start, length, fork in runs:
        group, other = groups[which % len(groups)], request_of([0] * fork + [1] * 200)
        start = start // group.block_tokens
        keys = [other.key(group, block) for block in range(start, start + length)]
        index.add(Extent(group, start, keys, file=READABLE))
        stored |= {(group.id, key) for key in keys}
    request = request_of([0] * 33)

    def needed(tokens):
        return [
            (group.id, request.key(group, block))
            for group in groups
            for block in range(
                max(local // group.block_tokens, group.first_needed(tokens)),
                tokens // group.block_tokens,
            )
        ]

    deepest = max(tokens for tokens in range(local, 33, 4) if stored.issuperset(needed(tokens)))
    match = index.match(request, local, 32)
    assert match.tokens == deepest
    loaded = [
        (extent.group.id, key)
        for extent, first, stop in match.spans
        for key in extent.keys[first - extent.start : stop - extent.start]
    ]
    assert sorted(loaded) == sorted(needed(deepest))
    assert all(span.first < span.stop for span in match.spans)


def index_of(groups, alignment, request, *runs):
    """Each run is a cache group, and the first and the stop of its blocks."""
    index = Index(EngineConfig(groups, alignment, 100, 100))
    for group, first, stop in runs:
        keys = [request.key(group, block) for block in range(first, stop)]
        index.add(Extent(group, first, keys, file=READABLE))
    return index


def blocks_of(match):
    return [(span.extent.group.id, span.first, span.stop) for span in match.spans]


@pytest.mark.parametrize(("digest", "tokens"), [(b"weights", 8), (b"others", 0), (None, 0)])
def test_only_the_same_weights_hit(digest, tokens):
    index = index_of(GROUPS[:1], 2, request_of([0] * 8), (GROUPS[0], 0, 4))
    assert index.match(request_of([0] * 8, digest), 0, 8).tokens == tokens


def test_a_hit_ends_at_its_limit_or_at_the_last_hashed_block():
    request = request_of([0] * 16)
    index = index_of(GROUPS[:1], 2, request, (GROUPS[0], 0, 8))
    assert blocks_of(index.match(request, 2, 7)) == [(0, 1, 3)]
    assert blocks_of(index.match(request_of([0] * 9), 0, 16)) == [(0, 0, 4)]


@pytest.mark.parametrize(("blocks", "first_group"), [(2, [(0, 0, 2)]), (3, [(0, 0, 2), (0, 2, 3)])])
def test_a_hit_ends_where_every_full_attention_group_reaches(blocks, first_group):
    request, one, other = request_of([0] * 16), CacheGroup(0, 2, 2), CacheGroup(1, 2, 2)
    index = index_of([one, other], 2, request, (one, 0, 2), (one, 2, 6), (other, 0, blocks))
    assert blocks_of(index.match(request, 0, 16)) == [*first_group, (1, 0, blocks)]


def test_a_match_says_how_far_it_would_reach_with_a_state():
    request, (full, _, state) = request_of([0] * 16), GROUPS
    index = index_of([full, state], 4, request, (full, 0, 7), (state, 0, 1))
    match = index.match(request, 0, 16)
    assert (match.tokens, match.full_attention_tokens) == (4, 12)
    assert index.match(request, 4, 16) == (4, [], 12)


def test_the_longest_hit_leaves_the_reserved_tokens_to_compute():
    engine = EngineConfig(GROUPS, 4, 100, 100, reserved_tokens=2)
    assert [engine.longest_hit(tokens) for tokens in (1, 5, 6, 9, 10)] == [0, 0, 4, 4, 8]


def test_a_key_leads_to_the_earliest_extent_that_is_left():
    cache, prompt = Cache(0, 20), fresh(4)
    names = [cache.find_file(prompt[:blocks]) for blocks in (1, 2, 3, 4)]
    for lost, earliest in [(2, 0), (0, 1), (1, 3)]:
        cache.lose_file(names[lost])
        assert cache.extent(prompt).name == names[earliest]
        assert total_blocks(cache.match(prompt).spans) == 4
    cache.lose_file(names[3])
    assert cache.tiers(prompt) == "...."


def test_a_hit_that_cannot_wait_ends_before_a_save_in_flight():
    cache, prompt = Cache(8, 8), fresh(4)
    cache.find_file(prompt[:1])
    request = cache.admit(prompt)
    for block in (1, 3):
        cache.finish(cache.reserve(request, block, block + 1))
    cache.reserve(request, 2, 3)
    assert cache.tiers(prompt) == "DM~M"
    assert [span.pending for span in cache.match(prompt).spans] == [False, False, True, False]
    assert total_blocks(cache.match(prompt, ready_only=True).spans) == 2
    assert total_blocks(cache.index.match(request, 0, request.prompt_tokens).spans) == 4


def test_a_span_waits_for_a_write_from_the_gpu():
    cache, prompt = Cache(0, 8), fresh(2)
    cache.reserve(cache.admit(prompt))
    assert [span.pending for span in cache.match(prompt).spans] == [True]


def test_a_span_reads_what_dram_lacks_and_waits_for_what_is_being_prefetched():
    cache, prompt = Cache(8, 8), fresh(9)
    cache.groups[0].block_bytes = 3
    cache.find_file(prompt, 3)
    extent = cache.extent(prompt, 3)
    cache.finish(cache.manager.reserve_dram(extent, 2, None))
    spans = [Span(extent, first, stop) for first in range(3, 9) for stop in range(first + 1, 10)]
    assert not any(span.pending for span in spans)

    cache.manager.reserve_dram(extent, 2, None)
    for span in spans:
        blocks = set(range(span.first, span.stop))
        assert total_blocks([span]) == len(blocks)
        assert disk_bytes([span]) == 3 * len(blocks - {3, 4})
        assert span.pending == bool(blocks & {5, 6})
