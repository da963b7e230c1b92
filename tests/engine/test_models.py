"""Every kind of cache restores from DRAM, and from disk after a restart."""

from collections import defaultdict
from functools import partial

import pytest

from harness import models
from tests.engine.rows import (
    PROMPT,
    Case,
    Row,
    assert_restores,
    assert_restores_from_both_tiers,
    assert_same_without_connector,
    compute,
    recompute,
    store,
    store_a_turn,
)

JUNCTION = 384
CHUNKED = ("--max-num-batched-tokens", 256)


def layout(name):
    return {"VLLM_KV_CACHE_LAYOUT": name}


def fork(server):
    """The first fork finds no window or state where it leaves PROMPT, and leaves one there."""
    compute(server, PROMPT[:JUNCTION] + models.prompt(300, seed=2))
    second = PROMPT[:JUNCTION] + models.prompt(3, seed=3)
    return Case(second, recompute(server, second), JUNCTION)


def rewrite(server, stored):
    """A chat template has dropped PROMPT's last tokens, and with them its last block."""
    return Case(PROMPT[:-8], recompute(server, PROMPT[:-8]), stored)


def restore_a_hybrid(row, *steps):
    with row.serve() as server:
        cases = [step(server) for step in (store, store_a_turn, fork, *steps)]
        assert_restores(server, "dram", *cases)
    # With DRAM, the first restore would leave the fork's blocks there.
    with row.serve(dram_size=0) as server:
        assert_restores(server, "disk", *cases)
    return cases


def sparse_blocks(row):
    """The token at which each stored block ends, in the group that is not full attention."""
    ends = defaultdict(list)
    for file in row.files().values():
        ends[file.group] += [(file.start + n + 1) * file.block_tokens for n in range(file.blocks)]
    return sorted(min(ends.values(), key=len))


def test_window_layers_store_only_where_a_request_may_resume(tmp_path):
    row = Row(models.gemma3(tmp_path / "model"), tmp_path / "disk", CHUNKED)

    restore_a_hybrid(row, partial(rewrite, stored=576))

    # A window is two blocks. The prompt has one before its last tokens and one at its end, and the
    # turn has one at its question's end and one at its answer's.
    prompt, turn, junction, first_fork = [512, 576, 640], [512, 576, 640], [320, 384], [576, 640]
    assert sparse_blocks(row) == sorted(prompt + turn + junction + first_fork)


def test_recurrent_layers_store_only_where_a_request_may_resume(tmp_path):
    row = Row(models.qwen3_next(tmp_path / "model"), tmp_path / "disk", CHUNKED)

    restore_a_hybrid(row, partial(rewrite, stored=512))

    prompt, turn, junction, first_fork = [512, 640], [512, 640], [384], [640]
    assert sparse_blocks(row) == sorted(prompt + turn + junction + first_fork)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "env"),
    [
        pytest.param(models.gpt_oss, layout("BLNHC"), id="sinks-and-experts"),
        pytest.param(models.lfm2, {}, id="convolution"),
    ],
)
def test_a_hybrid_answers_as_it_does_without_a_connector(tmp_path, model, env):
    row = Row(model(tmp_path / "model"), tmp_path / "disk", CHUNKED, env)

    assert_same_without_connector(row, *restore_a_hybrid(row))


@pytest.mark.slow
def test_layers_that_share_kv_in_blocks_of_256_tokens(tmp_path):
    model = models.gemma4(tmp_path / "model")
    row = Row(model, tmp_path / "disk", ("--block-size", 256), layout("LBHNC"))

    steps = (partial(step, stored=512) for step in (store, store_a_turn))
    assert_restores_from_both_tiers(row, *steps)

    layers = {file.group: len(file.page_bytes) for file in row.files().values()}
    assert sum(layers.values()) == 4  # of 6


@pytest.mark.slow
def test_fp8_pages_of_16_tokens_that_are_no_multiple_of_a_sector(tmp_path):
    model = models.llama(tmp_path / "model", head_dim=80, num_key_value_heads=1, dtype="bfloat16")
    args = ("--kv-cache-dtype", "fp8", "--block-size", 16, "--max-num-batched-tokens", 128)
    row = Row(model, tmp_path / "disk", args, layout("BLHNC"))

    cases = assert_restores_from_both_tiers(row, store)

    assert_same_without_connector(row, *cases)
    assert {size for file in row.files().values() for size in file.page_bytes} == {16 * 2 * 80}


@pytest.mark.gpu
def test_latents_with_indexer_caches(tmp_path):
    row = Row(models.deepseek_sparse(tmp_path / "model"), tmp_path / "disk")
    # Longer than the 2,048 tokens that the indexer picks, so that its cache decides the answer.
    long_prompt = partial(store, prompt=models.prompt(3075), stored=3072)

    assert_restores_from_both_tiers(row, long_prompt, tolerance=0.1)

    assert {len(file.page_bytes) for file in row.files().values()} == {2 * 4}
