"""The index against a lookup that tries every block."""

import hashlib
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import READABLE, Extent
from strata_vllm.cache.index import Index
from strata_vllm.scheduler.request import Request

GROUPS = [
    CacheGroup(0, 2, 2),
    CacheGroup(1, 1, 1, skipped_tokens=lambda tokens: max(0, tokens - 5)),
    CacheGroup(2, 4, 4, skipped_tokens=lambda tokens: max(0, tokens - 1), recurrent=True),
]


def request_of(tokens):
    hashes = [hashlib.sha256(bytes(tokens[: n + 1])).digest() for n in range(len(tokens))]
    return Request(hashes, len(tokens), id="id", weights_digest=b"")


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


def test_the_scheduler_half_imports_neither_torch_nor_vllm(tmp_path):
    check = "import sys, strata_vllm.scheduler.planner; print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], cwd=tmp_path) == b"set()\n"
