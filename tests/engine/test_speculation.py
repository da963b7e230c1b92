"""Speculative decoding: draft layers are stored, and rejected tokens never are."""

import pytest

from harness import models
from harness.strata import count
from tests.engine.rows import (
    STORED,
    Row,
    assert_restores,
    assert_restores_from_both_tiers,
    assert_same_without_connector,
    store,
    store_a_turn,
)

LAYERS = 4


def speculating(method, **settings):
    config = {"method": method, "num_speculative_tokens": 3, **settings}
    return "--speculative-config", config


def assert_draft_layer_is_stored(row):
    """Random drafts are rejected whatever their KV, so no answer would show its loss."""
    assert row.files()
    for path, file in row.files().items():
        assert len(file.page_bytes) == LAYERS + 1
        size = file.page_bytes[-1] * file.blocks
        last_layer = path.read_bytes()[-size:]
        # No token's row was left unwritten.
        assert bytes(file.page_bytes[-1] // file.block_tokens // 2) not in last_layer


def assert_drafts_were_rejected(server):
    metrics = server.metrics()
    drafted = metrics["vllm:spec_decode_num_draft_tokens_total"]
    assert drafted > metrics["vllm:spec_decode_num_accepted_tokens_total"]


def store_a_speculated_turn(server):
    """Drafts are written into the block that the answer completes, and then rejected."""
    turn = store_a_turn(server)
    assert_drafts_were_rejected(server)
    return turn


def test_identical_mla_ranks_store_one_copy_with_the_mtp_layer(tmp_path):
    model = models.deepseek_mtp(tmp_path / "model")
    row = Row(model, tmp_path / "disk", ("-tp", 2, *speculating("mtp")))
    one_copy = STORED * (LAYERS + 1) * (512 + 64) * 4

    with row.serve() as server:
        prompt = store(server)
        assert_restores(server, "dram", prompt)
        assert count(server, "used_bytes", tier="dram") == one_copy
        assert count(server, "bytes", route="dram_write") == one_copy
        assert count(server, "bytes", route="dram_read") == 2 * one_copy
        turn = store_a_speculated_turn(server)
        assert_restores(server, "dram", turn)
    with row.serve() as server:
        assert_restores(server, "disk", prompt, turn)

    assert {file.shard for file in row.files().values()} == {0}
    assert_draft_layer_is_stored(row)


@pytest.mark.slow
def test_eagle(tmp_path, llama):
    drafter = models.eagle(tmp_path / "drafter")
    row = Row(llama, tmp_path / "disk", speculating("eagle", model=str(drafter)))

    cases = assert_restores_from_both_tiers(row, store, store_a_speculated_turn)

    assert_draft_layer_is_stored(row)
    assert_same_without_connector(row, *cases)


@pytest.mark.slow
def test_ngram_with_window_layers(tmp_path):
    args = speculating("ngram", prompt_lookup_min=1, prompt_lookup_max=3)
    row = Row(models.gemma3(tmp_path / "model"), tmp_path / "disk", args)

    assert_restores_from_both_tiers(row, store, store_a_speculated_turn)
