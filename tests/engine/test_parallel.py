"""Tensor, pipeline, context and data parallelism: one budget, and a recompute for a bad shard."""

import time

import psutil
import pytest

from harness import agree, models
from harness.strata import count, settle, wait_until
from tests.engine.rows import (
    BUDGET,
    STORED,
    Row,
    assert_keeps_to_the_budget,
    assert_restores,
    assert_restores_from_both_tiers,
    assert_same_without_connector,
    flip_last_byte,
    store,
    store_a_turn,
)
from tests.engine.test_erasure import PROMISED_S, clear


def stored_blocks(row):
    return sum(file.blocks for file in row.files().values())


def assert_survives_bad_shards(row, layerwise):
    """Returns the case that was restored whole."""
    with row.serve(**BUDGET) as server:
        cases, files = [], []
        for seed in range(3):
            cases.append(store(server, models.prompt(STORED + 3, seed)))
            wait_until(lambda: len(row.files()) == 2 * len(cases))
            files += [p for p, file in row.files().items() if file.shard and p not in files]
        assert_restores(server, "dram", cases[0])
        assert_keeps_to_the_budget(server)

    with row.serve(layerwise=layerwise, **BUDGET) as server:
        assert_restores(server, "disk", cases[0])
        for case, file, harm, cause in (
            (cases[1], files[1], flip_last_byte, "bad_checksum"),
            (cases[2], files[2], lambda path: path.unlink(), "missing_file"),
        ):
            harm(file)
            assert agree(server.complete(case.prompt), case.answer)
            assert count(server, "errors", cause=cause)
            assert_restores(server, "dram", case)
        assert bool(count(server, "stall_seconds")) == (layerwise == "always")
    return cases[0]


def test_a_bad_shard_in_a_layerwise_load_costs_a_recompute(tmp_path, llama):
    assert_survives_bad_shards(Row(llama, tmp_path, ("-tp", 2)), layerwise="always")


@pytest.mark.slow
def test_a_bad_shard_in_a_background_load_costs_a_recompute(tmp_path, llama):
    row = Row(llama, tmp_path, ("-pp", 2))

    assert_same_without_connector(row, assert_survives_bad_shards(row, layerwise="never"))


@pytest.mark.slow
def test_idle_ranks_rest_and_still_obey_an_erasure(tmp_path, llama):
    def cpu_s():
        return sum(sum(p.cpu_times()[:2]) for p in psutil.Process(server.pid).children(True))

    with Row(llama, tmp_path, ("-tp", 2)).serve() as server:
        store(server)
        settle(server)
        assert count(server, "used_bytes", tier="dram")
        time.sleep(2)
        before = cpu_s()
        time.sleep(4)
        assert cpu_s() - before < 0.4

        clear(tmp_path)
        time.sleep(PROMISED_S)
        assert not count(server, "used_bytes")


@pytest.mark.slow
def test_pipeline_stages_that_hold_different_groups(tmp_path):
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    model = models.gemma3(tmp_path / "model", layer_types=kinds)

    assert_restores_from_both_tiers(Row(model, tmp_path / "disk", ("-pp", 2)), store, store_a_turn)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "overrides"), [(models.llama, {"num_key_value_heads": 1}), (models.deepseek, {})]
)
def test_context_parallel_ranks_each_store_their_tokens(tmp_path, model, overrides):
    row = Row(model(tmp_path / "model", **overrides), tmp_path / "disk", ("-tp", 2, "-dcp", 2))

    cases = assert_restores_from_both_tiers(row, store, store_a_turn)

    assert {(file.shard, file.block_tokens) for file in row.files().values()} == {
        (0, 128),
        (1, 128),
    }
    if model is models.deepseek:
        assert_same_without_connector(row, *cases)


@pytest.mark.slow
def test_data_parallel_engines_share_the_budget_and_the_files(tmp_path, llama):
    row = Row(llama, tmp_path, ("-dp", 2, "--api-server-count", 1))

    with row.serve(**BUDGET) as server:
        case = store(server, dp_rank=0)
        assert_restores(server, "dram", case, dp_rank=0)
        wait_until(lambda: stored_blocks(row) == STORED // 64)
        assert_restores(server, "disk", case, dp_rank=1)
        assert_restores(server, "dram", case, dp_rank=1)
        assert_keeps_to_the_budget(server, engines=2)
    assert stored_blocks(row) == STORED // 64

    with row.serve(**BUDGET) as server:
        for rank in (1, 0):
            assert_restores(server, "disk", case, dp_rank=rank)
