"""Request options, scheduler options, the offline class and other connectors."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import agree, models
from harness.server import environment
from harness.strata import count, settle, strata, wait_until
from tests.engine.rows import (
    PROMPT,
    STORED,
    BriefServer,
    Case,
    Row,
    ask,
    assert_restores,
    compute,
    flip_last_byte,
    recompute,
    store,
)

OFFLINE = """
import json, sys
from vllm import LLM, SamplingParams

model, config, prompt = sys.argv[1], *map(json.loads, sys.argv[2:])
llm = LLM(model, dtype="float32", kv_transfer_config=config)
for _ in range(2):
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    (result,) = llm.generate([prompt], greedy, use_tqdm=False)
    answer = [result.num_cached_tokens, result.outputs[0].cumulative_logprob]
    print("answer", json.dumps(answer))
    assert llm.reset_prefix_cache()
"""


def whole_reply(server, **request):
    body = {"model": "model", "prompt": PROMPT, "max_tokens": 4, "logprobs": 0, "seed": 0}
    return server.post("/v1/completions", body | {"ignore_eos": True} | request)["choices"]


def sample_three(server):
    choices = whole_reply(server, n=3)
    assert len({choice["text"] for choice in choices}) == 3
    return [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]


def score_the_prompt(server):
    (choice,) = whole_reply(server, prompt_logprobs=0)
    return [
        entry["logprob"] for scores in choice["prompt_logprobs"][1:] for entry in scores.values()
    ]


def exercise_request_options(row):
    with row.serve() as server:
        # Such a request restores nothing, since it needs every token's logits, but it stores.
        scores = score_the_prompt(server)
        assert len(scores) == len(PROMPT) - 1
        settle(server)
        server.reset_gpu_cache()
        assert score_the_prompt(server) == pytest.approx(scores, abs=1e-3)
        assert count(server, "hit_tokens") == 0

        server.reset_gpu_cache()
        samples = sample_three(server)
        from_dram = count(server, "hit_tokens", tier="dram")
        case = store(server, models.prompt(STORED + 3, seed=1))
        assert_restores(server, "dram", case, priority=-1)

        for opt_out in ({"lmcache.skip_save": True}, {"lmcache.max_offload_tokens": 0}) * 2:
            compute(server, models.prompt(131, seed=2), kv_transfer_params=opt_out, max_tokens=1)

    with row.serve() as server:
        assert sample_three(server) == pytest.approx(samples, abs=1e-3)
        assert count(server, "hit_tokens", tier="disk") >= STORED
        assert count(server, "hit_tokens") == from_dram
        assert_restores(server, "disk", case, priority=1)
        assert count(server, "errors") == 0
    return samples, from_dram


def test_request_options_with_prefix_caching_off(tmp_path, llama):
    row = Row(llama, tmp_path, ("--no-enable-prefix-caching", "--scheduling-policy", "priority"))

    _, from_dram = exercise_request_options(row)

    assert from_dram == 3 * STORED


@pytest.mark.slow
def test_the_samples_of_one_request_share_a_load(tmp_path, llama):
    row = Row(llama, tmp_path, ("--scheduling-policy", "priority"))

    samples, from_dram = exercise_request_options(row)

    assert from_dram == STORED
    with row.serve_without_connector() as server:
        assert sample_three(server) == pytest.approx(samples, abs=1e-3)


@pytest.mark.slow
def test_lmcache_s_tags_keep_tenants_apart(tmp_path, llama):
    first, second = ({"kv_transfer_params": {"lmcache.tag.user": name}} for name in "ab")
    with Row(llama, tmp_path).serve() as server:
        case = store(server, **first)
        assert server.complete(PROMPT, **second).cached_tokens == 0
        compute(server, PROMPT)
        compute(server, PROMPT, cache_salt="team", **first)
        assert_restores(server, "dram", case, **first)


@pytest.mark.slow
@pytest.mark.parametrize("multiprocessing", ["0", "1"])
def test_the_offline_class(tmp_path, llama, multiprocessing):
    config = json.dumps(strata(dram_size="64MiB", disk_path=str(tmp_path / "disk")))

    def run():
        result = subprocess.run(
            [sys.executable, "-c", OFFLINE, llama, config, json.dumps(PROMPT)],
            env=environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": multiprocessing},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        lines = result.stdout.splitlines()
        return [json.loads(line[7:]) for line in lines if line.startswith("answer ")]

    cached, scores = zip(*run(), *run(), strict=True)

    assert cached == (0, STORED, STORED, STORED)
    assert scores == pytest.approx([scores[0]] * 4, abs=1e-3)


def beside(row, connectors):
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"connectors": connectors}
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    return BriefServer(row.model, config, row.args, {"PYTHONPATH": os.pathsep.join(paths)})


def example_connector(folder):
    """It finds KV by the tokens alone."""
    config = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    return config | {"kv_connector_extra_config": {"shared_storage_path": folder}}


@pytest.mark.slow
def test_a_neighbour_s_stale_kv_and_all_that_rests_on_it_stay_off_the_disk(tmp_path, llama):
    row = Row(models.llama(tmp_path / "new", seed=1), tmp_path / "disk")
    other = example_connector(tmp_path / "other")
    system = models.prompt(131, seed=1)
    with BriefServer(llama, other) as server:
        stale = server.complete(PROMPT)
        server.complete(system)

    own = strata(dram_size="64MiB", disk_path=row.disk)
    turns = [PROMPT + models.prompt(64, seed) for seed in (2, 3)]
    chats = [system + models.prompt(128, seed) for seed in range(4, 9)]
    with beside(row, [own, other]) as server:
        assert server.complete(PROMPT).cached_tokens == STORED
        assert server.complete(turns[0]).cached_tokens == STORED
        assert ask(server, turns[1])[1] == {"dram": STORED}

        # A borrowed system prompt is recomputed, once that is cheaper than what rests on it.
        assert server.complete(system).cached_tokens == 128
        cached = [server.complete(chat).cached_tokens for chat in chats]

    with row.serve() as server:
        assert not agree(compute(server, PROMPT), stale)
        assert cached == [128, 128, 0, 128, 128]
        assert_restores(server, "disk", Case(chats[-1], recompute(server, chats[-1]), 256))
        for prompt in turns + chats[:2]:
            answer, _ = ask(server, prompt)
            assert agree(answer, recompute(server, prompt))


@pytest.mark.slow
def test_a_failed_layerwise_load_beside_another_connector_is_a_recompute(tmp_path, llama):
    row = Row(llama, tmp_path / "disk")
    other = example_connector(tmp_path / "other")
    own = strata(dram_size="64MiB", disk_path=row.disk, layerwise="always")

    with beside(row, [own, other]) as server:
        damaged = store(server, models.prompt(STORED + 3, seed=1))
        wait_until(row.files)
        (file,) = row.files()
        whole = store(server)
        assert_restores(server, "dram", whole)
    flip_last_byte(file)
    with beside(row, [own, other]) as server:
        assert_restores(server, "disk", whole)
        assert agree(server.complete(damaged.prompt), damaged.answer)
        assert count(server, "errors", cause="bad_checksum") == 1

    assert any((tmp_path / "other").iterdir())


def test_no_failed_load_under_multi_connector_reaches_an_answer(tmp_path, llama):
    row = Row(llama, tmp_path, ("--enable-sleep-mode",))
    other = {"kv_connector": "FailingConnector", "kv_role": "kv_both"}
    other["kv_connector_module_path"] = "failing_connector"
    own = strata(dram_size="64MiB", disk_path=row.disk, layerwise="never")

    with beside(row, [other, own]) as server:
        damaged = store(server, models.prompt(STORED + 3, seed=1))
        wait_until(row.files)
        flip_last_byte(*row.files())
        # The files are found again on waking, and DRAM is empty.
        server.post("/sleep", level=1)
        server.post("/wake_up")
        assert agree(server.complete(damaged.prompt), damaged.answer)
        assert count(server, "errors", cause="bad_checksum") == 1

        case = Case(PROMPT, recompute(server, PROMPT), STORED)
        with ThreadPoolExecutor(1) as client:
            request = {"kv_transfer_params": {"failure": "hang"}}
            client.submit(server.complete, PROMPT, **request)
            wait_until(lambda: "the load hangs" in server.log)
            server.post("/pause", mode="abort", clear_cache=False)
            server.post("/resume")

        failed = server.complete(PROMPT, kv_transfer_params={"failure": "in_step"})
        assert agree(failed, case.answer)
        assert_restores(server, "dram", case)
