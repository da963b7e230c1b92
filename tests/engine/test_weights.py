"""A running server's weights change, it sleeps, or its caches are reset."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from harness import agree, models
from harness.server import environment
from harness.strata import count, settle, strata, wait_until
from tests.engine.rows import (
    PROMPT,
    STORED,
    Case,
    Row,
    assert_restores,
    assert_same_without_connector,
    compute,
    empty_gpu_unnoticed,
    recompute,
    store,
)
from tests.engine.test_identity import ADAPTERS, load_adapter

OTHER_PROMPT = models.prompt(STORED + 3, seed=1)

OFFLINE_ADAPTERS = """
import json, shutil, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

model, first, second, config, prompt = *sys.argv[1:4], *map(json.loads, sys.argv[4:])
llm = LLM(model, dtype="float32", kv_transfer_config=config, enable_lora=True, max_lora_rank=8)

def ask(adapter, **options):
    shutil.copytree(adapter, "adapter", dirs_exist_ok=True)
    greedy = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
    lora = LoRARequest("a", 1, "adapter", **options)
    (result,) = llm.generate([prompt], greedy, lora_request=lora, use_tqdm=False)
    print("answer", json.dumps([result.num_cached_tokens, result.outputs[0].cumulative_logprob]))

ask(first)
ask(second, load_inplace=True)
assert llm.reset_prefix_cache()
ask(first, load_inplace=True)
llm.llm_engine.remove_lora(1)
ask(second)
"""


def reload_weights(server, folder):
    settle(server)
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    server.post("/collective_rpc", call)


def ask_while_asleep(server, row, old, new_weights, new):
    """Requests wait, whichever part wakes first. Touching what sleeps would kill the engine."""

    def queue(case):
        answer = clients.submit(server.complete, case.prompt)
        time.sleep(0.5)  # the queue has no gauge while the engine sleeps
        server.hang_up(PROMPT, after=lambda: time.sleep(0.2))  # vLLM steps after an abort
        time.sleep(0.2)
        assert not answer.done()
        return answer

    with ThreadPoolExecutor(2) as clients:
        for first, weights, case in (("weights", new_weights, new), ("kv_cache", row.model, old)):
            if first == "kv_cache":
                reload_weights(server, weights)  # no step has seen these weights yet
            server.post("/sleep", level=1)
            waiting = [queue(case)]
            server.post("/wake_up", tags=first)
            if first == "weights":
                reload_weights(server, weights)
            waiting.append(queue(case))
            server.post("/wake_up")
            for answer in waiting:
                assert agree(answer.result(), case.answer)
                assert answer.result().cached_tokens == case.stored


def follow_new_weights(row, new_weights):
    """Returns what the new weights answer."""
    with row.serve() as server:
        old = store(server)

        # No reset follows, so the scheduler offers the old KV, and the workers must refuse it.
        empty_gpu_unnoticed(server)
        reload_weights(server, new_weights)
        new = Case(PROMPT, server.complete(PROMPT), STORED)
        assert agree(new.answer, recompute(server, PROMPT))
        assert not agree(new.answer, old.answer)
        other = store(server, OTHER_PROMPT)
        assert_restores(server, "dram", new, other)

        # The GPU holds the new weights' blocks of this prompt, under the very same hashes.
        server.complete(PROMPT)
        reload_weights(server, row.model)
        assert agree(server.complete(PROMPT), old.answer)
        assert_restores(server, "dram", old)

    with row.serve("--enable-sleep-mode") as server:
        assert not agree(compute(server, OTHER_PROMPT), other.answer)
        assert_restores(server, "disk", old)

        # As a trainer does it.
        server.post("/sleep", level=1)
        server.post("/wake_up", tags="weights")
        reload_weights(server, new_weights)
        server.post("/wake_up", tags="kv_cache")
        assert_restores(server, "disk", other)

        reload_weights(server, row.model)
        server.post("/sleep", level=1)
        server.post("/wake_up")
        assert_restores(server, "disk", old)

        ask_while_asleep(server, row, old, new_weights, other)

        settle(server)
        assert row.files()
        server.reset_gpu_cache(external=True)
        wait_until(lambda: not any(row.disk.glob("*/*.strata")))
        assert count(server, "errors") == 0
        assert agree(compute(server, PROMPT), old.answer)
    return new


def test_kv_follows_the_weights_through_reloads_sleep_and_resets(tmp_path, llama):
    follow_new_weights(Row(llama, tmp_path / "disk"), models.llama(tmp_path / "new", seed=1))


@pytest.mark.slow
def test_kv_follows_the_weights_of_a_hybrid_on_two_ranks(tmp_path):
    old, new = models.gemma3(tmp_path / "old"), models.gemma3(tmp_path / "new", seed=1)

    case = follow_new_weights(Row(old, tmp_path / "disk", ("-tp", 2)), new)

    assert_same_without_connector(Row(new, tmp_path / "disk"), case)


@pytest.mark.slow
def test_a_request_that_runs_through_a_reload_leaves_nothing_to_hit(tmp_path, llama):
    question = PROMPT[:65]
    with Row(llama, tmp_path / "disk").serve() as server, ThreadPoolExecutor(1) as client:
        running = client.submit(server.complete, question, max_tokens=200)
        wait_until(lambda: server.metrics()["vllm:generation_tokens_total"])
        reload_weights(server, models.llama(tmp_path / "new", seed=1))
        assert not running.done()
        turn = question + running.result().tokens

        server.complete(turn[:193])  # brings back the hashes that lead to its later blocks
        answer = server.complete(turn)

        assert answer.cached_tokens == 192
        assert agree(answer, recompute(server, turn))


def tower_adapter(folder, model, seed):
    """It changes a picture's embeddings, and none of the language model's weights."""
    file = models.lora(folder, model, seed) / "adapter_model.safetensors"
    save_file({name: t for name, t in load_file(file).items() if "vision_tower" in name}, file)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", ["in place", "unload and load"])
def test_a_new_adapter_for_the_tower_encodes_the_picture_again(tmp_path, way):
    model, path = models.llava(tmp_path / "model"), tmp_path / "adapter"
    row = Row(
        model, tmp_path / "disk", (*ADAPTERS[0], "--enable-tower-connector-lora"), ADAPTERS[1]
    )
    picture = models.image_message("x" * 70)

    with row.serve() as server:
        load_adapter(server, "a", tower_adapter(path, model, seed=0))
        old = store(server, picture, 320, model="a")
        load_adapter(server, "right", tower_adapter(tmp_path / "right", model, seed=1))
        new = Case(picture, recompute(server, picture, model="right"), 320)
        assert not agree(new.answer, old.answer)

        if way != "in place":
            server.post("/v1/unload_lora_adapter", {"lora_name": "a"})
        load_adapter(server, "a", tower_adapter(path, model, 1), load_inplace=way == "in place")

        assert agree(compute(server, picture, model="a"), new.answer)
        assert_restores(server, "dram", new, model="a")

        # This time the GPU holds the picture's blocks, and no reset follows.
        load_adapter(server, "a", tower_adapter(path, model, seed=0), load_inplace=True)
        assert agree(server.chat(picture, model="a"), old.answer)


@pytest.mark.slow
def test_an_adapter_that_a_request_reloads_gets_its_own_kv(tmp_path, llama):
    adapters = [models.lora(tmp_path / str(seed), llama, seed) for seed in (0, 1)]
    config = json.dumps(strata(dram_size="64MiB"))
    result = subprocess.run(
        [sys.executable, "-c", OFFLINE_ADAPTERS, llama, *adapters, config, json.dumps(PROMPT)],
        env=environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line[7:] for line in result.stdout.splitlines() if line.startswith("answer ")]
    cached, scores = zip(*map(json.loads, lines), strict=True)

    assert cached == (0, 0, STORED, STORED)
    assert scores[0] != pytest.approx(scores[1], abs=1e-3)
    assert scores[2:] == pytest.approx(scores[:2], abs=1e-3)
