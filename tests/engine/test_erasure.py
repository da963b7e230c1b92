"""`strata clear` and `reset_external` beside real servers."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Server, agree
from harness.models import prompt
from harness.server import environment
from harness.strata import FaultyServer, count, settle, strata, wait_until

DOCUMENT, STORED = prompt(643), 640
PROMISED_S = 2
PRIVATE = {"kv_transfer_params": {"max_offload_tokens": 0}}


def clear(folder, *flags):
    subprocess.run([sys.executable, "-m", "strata_vllm.cli", "clear", folder, *flags], check=True)


def files(folder):
    return list(folder.glob("*/*.strata*"))


def test_clear_reaches_an_idle_and_a_busy_server_and_outlasts_its_stop(llama, tmp_path):
    folder = tmp_path / "kv"
    with FaultyServer(llama, folder, dram_size="8MiB", disk_size="14MiB") as server:
        answer = server.complete(DOCUMENT, 2)
        settle(server)
        assert files(folder) and count(server, "used_bytes", tier="dram")
        clear(folder, "--model", str(llama))
        time.sleep(PROMISED_S)
        assert not files(folder) and not count(server, "used_bytes")
        again = server.complete(DOCUMENT, 2)
        assert agree(again, answer) and again.cached_tokens == 0

        # One request is generating, and the writes of its prompt are in flight.
        settle(server)
        assert files(folder)
        server.fault("hung")
        with ThreadPoolExecutor(1) as client:
            running = client.submit(server.complete, other := prompt(643, 1), 200)
            wait_until(lambda: list(folder.glob("*/*.tmp")))
            clear(folder)
            assert not running.done()
            server.fault("")
            turn = other + running.result().tokens
        time.sleep(PROMISED_S)
        for tokens in (DOCUMENT, turn):
            assert server.complete(tokens, 1, **PRIVATE).cached_tokens == 0
        assert not files(folder) and count(server, "errors") == 0

        # A full disk leaves blocks to DRAM alone, which a stop would write.
        for seed in range(2, 12):
            server.complete(prompt(513, seed), 1)
            server.complete(DOCUMENT, 1)
        settle(server)
        clear(folder)
    assert not files(folder)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_reset_external_reaches_a_replica_and_outlasts_a_restart(llama, tmp_path, ranks):
    config = strata(dram_size="64MiB", disk_path=tmp_path)
    args = ["--gpu-memory-utilization", 0.3, "-tp", ranks]
    with Server(llama, config, args) as first, Server(llama, config, args) as second:
        first.complete(DOCUMENT, 1)
        settle(first)
        time.sleep(PROMISED_S)
        assert second.complete(DOCUMENT, 1).cached_tokens == STORED
        first.reset_gpu_cache(external=True)
        first.complete(kept := prompt(643, 1), 1)
        time.sleep(PROMISED_S)
        for server in (first, second):
            assert server.complete(DOCUMENT, 1, **PRIVATE).cached_tokens == 0
    with Server(llama, config, args) as server:
        assert [server.complete(p, 1).cached_tokens for p in (DOCUMENT, kept)] == [0, STORED]


@pytest.mark.slow
def test_clear_reaches_a_paused_server_before_its_next_request(llama, tmp_path):
    with Server(llama, strata(dram_size="64MiB", disk_path=tmp_path)) as server:
        server.complete(DOCUMENT, 1)
        settle(server)
        server.post("/pause", mode="keep", clear_cache=False)
        clear(tmp_path)
        time.sleep(PROMISED_S)
        with ThreadPoolExecutor(1) as client:
            queued = client.submit(server.complete, DOCUMENT, 1)
            time.sleep(0.5)
            server.post("/resume")
            assert queued.result().cached_tokens == 0


OFFLINE = """
import json, os, sys
from vllm import LLM, SamplingParams

model, config, prompt = sys.argv[1], *map(json.loads, sys.argv[2:])
llm = LLM(model, dtype="float32", kv_transfer_config=config)
(result,) = llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
assert llm.reset_prefix_cache(reset_connector=True)
print("cached", result.num_cached_tokens, flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_a_reset_lasts_though_an_engine_with_no_loop_is_never_asked_again(llama, tmp_path):
    config = strata(dram_size="64MiB", disk_path=str(tmp_path / "kv"))
    with Server(llama, config) as server:
        server.complete(DOCUMENT, 1)
    env = environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [sys.executable, "-c", OFFLINE, llama, json.dumps(config), json.dumps(DOCUMENT)]
    assert f"cached {STORED}" in subprocess.check_output(command, env=env, cwd=tmp_path, text=True)
    with Server(llama, config) as server:
        assert server.complete(DOCUMENT, 1).cached_tokens == 0
