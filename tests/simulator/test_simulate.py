"""`strata simulate`, on traces whose answers can be worked out by hand."""

import gzip
import json

import pytest
from typer.testing import CliRunner

from benchmarks.placement import synthetic
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.cache.policies.tiered import TieredPolicy
from strata_vllm.cli import app
from strata_vllm.config import GIB, MIB, Settings
from strata_vllm.simulator.machine import Machine
from strata_vllm.simulator.model import token_bytes
from strata_vllm.simulator.replay import Replay
from strata_vllm.simulator.trace import Trace, read_trace

BLOCK_BYTES = 64 * MIB


def line(seconds, ids):
    row = {"timestamp": seconds * 1000, "input_length": 512 * len(ids), "hash_ids": list(ids)}
    return json.dumps(row)


# Four documents of 1 GiB each, all asked for twice.
TEXT = "".join(line(10 * i, range(i % 4 * 16, i % 4 * 16 + 16)) + "\n" for i in range(8))


@pytest.fixture
def simulate(tmp_path):
    def run(options, data=TEXT, status=0):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        arguments = ["simulate", str(path), "--token-bytes", "131072", *options.split()]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in options else result.output

    return run


def test_disk_hits_count_their_bytes(simulate):
    result = simulate("--dram-size 0 --disk-size 8GiB --disk-rate 100GB --json")
    assert result["hit_rate"] == result["lru"]["hit_rate"] == result["ceiling"] == 0.5
    assert result["disk_read_bytes"] == result["disk_written_bytes"] == 4 * GIB
    assert result["ttft_p99_s"] == pytest.approx(8192 / 50_000)


def test_a_split_hit_reads_less_and_is_faster_than_the_drive(simulate):
    """The drive is as fast as the GPU. Half of the requests miss, and the first hit is untimed."""
    result = simulate("--dram-size 0 --disk-size 8GiB --disk-rate 6.5536GB --json")
    miss_s = 8192 / 50_000
    assert result["hit_rate"] == 0.5
    assert result["disk_read_bytes"] < 0.65 * 4 * GIB
    assert 2 * result["ttft_mean_s"] - miss_s < 0.7 * miss_s


def test_flat_adds_dram_to_the_disk(simulate):
    result = simulate("--dram-size 2GiB --disk-size 2.01GiB --placement flat --json")
    assert (result["hit_rate"], result["disk_written_bytes"]) == (0.5, 2 * GIB)
    assert result["lru"]["hit_rate"] < 0.1


def test_the_gpu_cache_spares_the_reads(simulate):
    result = simulate("--dram-size 0 --disk-size 8GiB --gpu-size 4GiB --json")
    assert (result["hit_tokens"]["gpu"], result["disk_read_bytes"]) == (4 * 8192, 0)


def test_a_slow_disk_is_left_unread_once_measured(simulate):
    options = "--dram-size 0 --disk-size 8GiB --disk-rate 1GB/s"
    assert 0 < simulate(f"{options} --json")["hit_rate"] < 0.5
    assert "slower than prefill" in simulate(options)


@pytest.mark.parametrize("placement", ["tiered", "flat"])
def test_hits_hold_when_everything_arrives_at_once(simulate, placement):
    data = "\n".join(line(0, range(i % 5 * 100, i % 5 * 100 + 8 + i // 5)) for i in range(200))
    result = simulate(f"--dram-size 4GiB --disk-size 64GiB --placement {placement} --json", data)
    assert result["hit_rate"] == result["ceiling"] > 0.9


def test_several_sizes_give_a_run_each_and_a_plot(simulate):
    options = "--dram-size 4GiB,1GiB --dram-size 8GiB"
    runs = simulate(f"{options} --json")["runs"]
    assert [(run["dram_size"] // GIB, run["hit_rate"]) for run in runs] == [
        (1, 0),
        (4, 0.5),
        (8, 0.5),
    ]
    assert "against DRAM plus disk" in simulate(options)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(TEXT.encode()),
        "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
        "".join(reversed(TEXT.splitlines(keepends=True))),
    ],
    ids=["gzip", "windows", "unsorted"],
)
def test_forms_of_one_trace_agree(simulate, data):
    assert simulate("--dram-size 4GiB --json", data) == simulate("--dram-size 4GiB --json")


def test_an_id_hits_only_after_the_same_prefix(tmp_path):
    (tmp_path / "t").write_text(line(0, [1, 2]) + "\n" + line(1, [3, 2]) + "\n" + line(2, [1, 4]))
    assert read_trace(tmp_path / "t").ceiling == 1 / 6


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (TEXT + "\n{oops", "line 10: JSON is malformed"),
        (
            '{"timestamp": 0, "hash_ids": []}',
            "line 1: Object missing required field `input_length`",
        ),
        ('{"timestamp": 0, "input_length": -1, "hash_ids": []}', "`$.input_length`"),
        ('{"timestamp": 0, "input_length": 64, "hash_ids": [1, 2]}', "--block-tokens"),
        ("\n", "no request"),
        (gzip.compress(TEXT.encode())[:-20], "bad gzip data"),
    ],
    ids=["syntax", "missing", "negative", "block size", "empty", "cut short"],
)
def test_a_bad_trace_is_refused_with_the_cause(simulate, data, words):
    assert words in simulate("--dram-size 1GiB", data, status=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--dram-size 64", "no unit counts bytes"),
        ("--dram-size 1e30", "is not from"),
        ("--dram-size lots", "not a size"),
        ("--dram-size 1,500GiB", "one size or two"),
        ("--dram-size 1GiB --disk-rate 12", "--disk-rate"),
        ("--dram-size 1GiB --prefill-rate nan", "--prefill-rate"),
        ("--dram-size 1GiB --placement arc", "tiered, flat"),
        ("--dram-size 1GiB --model x", "either"),
        ("", "--dram-size"),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(simulate, options, words):
    assert words in simulate(options, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "llama", "num_key_value_heads": 8}, 131072),
        ({"model_type": "deepseek_v3"}, 61 * (512 + 64) * 2),
        ({"model_type": "gpt_oss"}, 18 * 2 * 8 * 64 * 2),
    ],
)
def test_a_models_config_gives_its_token_bytes(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert token_bytes(str(tmp_path)) == expected


@pytest.mark.parametrize(("name", "least_gain"), [("drift", -0.005), ("zipf", 0.03), ("scan", 0.1)])
def test_the_learned_order_beats_lru_or_matches_it(name, least_gain):
    whole = synthetic(name)
    trace = Trace(whole.requests[:1500], whole.block_tokens, whole.distinct_blocks)
    tiered, lru = (
        Replay(trace, Machine(131072, 1024 * BLOCK_BYTES), placement, Settings()).run().hit_rate
        for placement in (TieredPolicy, LruPolicy)
    )
    assert tiered - lru > least_gain
