"""Priority scheduling preempts a request out of the very step that scheduled it."""

import json
import subprocess
import sys

import pytest

from harness import models
from harness.server import environment
from harness.strata import strata

# The engine is stepped by hand, since the urgent request has to arrive after exactly one step.
SCRIPT = """
import json, sys
from vllm import LLM, SamplingParams

model, config, (filler, victim, urgent) = sys.argv[1], *map(json.loads, sys.argv[2:])
llm = LLM(
    model, dtype="float32", kv_transfer_config=config, max_model_len=1700,
    num_gpu_blocks_override=29, max_num_batched_tokens=512, max_num_seqs=8,
    long_prefill_token_threshold=256, scheduling_policy="priority", async_scheduling=False,
)
engine = llm.llm_engine
scheduler = engine.engine_core.engine_core.scheduler
greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)

def add(name, tokens, priority=0, **extra):
    engine.add_request(name, {"prompt_token_ids": tokens, **extra}, greedy, priority=priority)

def run():
    while scheduler.has_requests():
        for result in engine.step():
            score = result.outputs[0].cumulative_logprob
            answers[result.request_id] = [result.num_cached_tokens, score]

answers = {}
add("filler", filler), run()
add("victim", victim, priority=1), engine.step()
(request,) = scheduler.running
add("urgent", urgent), run()
assert request.num_preemptions and llm.reset_prefix_cache()
add("restored", victim), run()
add("recomputed", victim, cache_salt="fresh"), run()
print("answers", json.dumps(answers))
"""


def test_blocks_that_were_never_computed_are_neither_used_nor_stored(tmp_path, llama):
    config = strata(dram_size="256MiB", disk_path=str(tmp_path / "disk"))
    prompts = [models.prompt(1599, 2), models.prompt(1600, 1), models.prompt(576, 3)]

    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, llama, json.dumps(config), json.dumps(prompts)],
        env=environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert result.returncode == 0, result.stdout + result.stderr
    answers = json.loads(result.stdout.partition("answers ")[2].splitlines()[0])
    cached, right = answers["recomputed"]
    assert cached == 0
    assert answers["restored"] == [1536, pytest.approx(right, abs=1e-3)]
    assert answers["victim"][1] == pytest.approx(right, abs=1e-3)
