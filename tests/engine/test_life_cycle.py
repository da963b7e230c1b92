"""vLLM's resets, pauses and flags work with Strata as they do on a server with no connector."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from pydantic import ValidationError
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from harness import Server, agree, models
from harness.server import ServerError
from harness.strata import FaultyServer, count, settle, strata, wait_until
from strata_vllm.config import MIB
from tests.engine.extended import EXTENSIONS
from tests.engine.rows import PROMPT, STORED, Row, assert_restores, compute, recompute, store
from tests.engine.test_erasure import clear

QUESTION = models.prompt(200, seed=5)
ARGS = ("--max-num-seqs", 2, "--enable-sleep-mode")
# Each is a list of calls. Those with `mode` keep or finish the requests that they find.
INTERRUPTIONS = {
    "reset": [("/reset_prefix_cache", {"reset_running_requests": True})],
    "keep": [("/pause", {"mode": "keep"}), ("/resume", {})],
    "wait": [("/pause", {"mode": "wait"}), ("/resume", {})],
    "sleep": [("/sleep", {"level": 1, "mode": "keep"}), ("/wake_up", {})],
    "release": [("/pause", {"mode": "keep"}), ("/release_kv_cache_memory", {}), ("/wake_up", {})],
    "checkpoint": [("/checkpoint/prepare", {"mode": "keep"}), ("/checkpoint/restore", {})],
}
ABORTS = {
    "abort": [("/abort_requests", {"body": {}})],
    "pause and abort": [("/pause", {"mode": "abort"}), ("/resume", {})],
    "checkpoint and abort": [
        ("/checkpoint/prepare", {"mode": "abort"}),
        ("/checkpoint/restore", {}),
    ],
}


def prepare_checkpoint(server):
    wait_until(lambda: server.post("/checkpoint/prepare")["state"] == "prepared")


def interrupt(server, name):
    for path, query in (INTERRUPTIONS | ABORTS)[name]:
        assert server.post(path, **query) != {"success": False}
        if path == "/checkpoint/prepare":  # it answers before the drain has ended
            prepare_checkpoint(server)


def answer_through(server, name, prompts, ready):
    """The answers to prompts that the interruption finds in the state that `ready` waits for."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = [clients.submit(server.complete, prompt, max_tokens=24) for prompt in prompts]
        try:
            wait_until(ready)
            assert not all(answer.done() for answer in answers)
            interrupt(server, name)
            return [answer.result(timeout=60) for answer in answers]
        except Exception:
            server.kill()  # or the clients would wait for an engine that stays paused
            raise


def is_generating(server):
    before = server.metrics()["vllm:generation_tokens_total"]
    return lambda: server.metrics()["vllm:generation_tokens_total"] > before


def test_a_reset_finds_requests_running_and_a_pause_keeps_the_disk(tmp_path, llama):
    with Row(llama, tmp_path).serve() as server:
        right = server.complete(QUESTION, max_tokens=24)
        (answer,) = answer_through(server, "reset", [QUESTION], is_generating(server))
        assert agree(answer, right)

        case = store(server)
        server.post("/pause")
        server.post("/resume")
        assert_restores(server, "disk", case)

        server.post("/pause")
        server.reset_gpu_cache(external=True)
        server.post("/resume")
        compute(server, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("model", [models.llama, models.lfm2])
def test_requests_that_run_queue_and_load_outlast_each_interruption(tmp_path, model):
    model = model(tmp_path / "model")
    prompts = [PROMPT, QUESTION, *(models.prompt(150, seed) for seed in (6, 7))]
    with Server(model, None, ARGS) as plain:
        right = [plain.complete(prompt, max_tokens=24) for prompt in prompts]
        for name in INTERRUPTIONS:
            assert all(
                map(
                    agree,
                    answer_through(plain, name, prompts, is_generating(plain)),
                    right,
                    strict=True,
                )
            )

    with FaultyServer(model, tmp_path / "disk", ARGS, dram_size=0, layerwise="never") as server:

        def is_loading():
            return count(server, "queue_depth", queue="loads")

        store(server)
        for name, loading in itertools.product(INTERRUPTIONS, (True, False)):
            settle(server)
            server.reset_gpu_cache()
            # Writes from the GPU are slow too, so they still hold their blocks.
            server.fault("slow 0.05")
            ready = is_loading if loading else is_generating(server)
            assert all(
                map(agree, answer_through(server, name, prompts, ready), right, strict=True)
            ), name
            server.fault("")
        assert count(server, "errors") == 0
        assert count(server, "used_bytes", tier="disk")


@pytest.mark.slow
def test_aborted_loads_leave_no_block_held_and_the_prompt_stored(tmp_path, llama):
    with FaultyServer(llama, tmp_path / "disk", ARGS, dram_size=0, layerwise="never") as server:
        case = store(server)
        for name in ABORTS:
            settle(server)
            server.reset_gpu_cache()
            server.fault("slow 0.05")
            (answer,) = answer_through(
                server, name, [PROMPT], lambda: count(server, "queue_depth", queue="loads")
            )
            assert len(answer.tokens) < 24
            server.fault("")
            assert_restores(server, "disk", case)
            wait_until(lambda: not server.metrics()["vllm:kv_cache_usage_perc"])


def resident_bytes(server):
    return sum(p.memory_info().rss for p in psutil.Process(server.pid).children(recursive=True))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "identical_ranks"), [(models.llama, 1), (models.deepseek, 2)])
def test_a_checkpoint_holds_no_cache_and_rereads_the_folder(tmp_path, model, identical_ranks):
    args = (*ARGS, "--checkpoint-prepare-on-startup", "-tp", identical_ranks)
    row = Row(model(tmp_path / "model"), tmp_path / "disk", args)

    with row.serve(dram_size=1024 * MIB) as server:
        prepare_checkpoint(server)
        server.post("/checkpoint/restore")
        case = store(server)
        serving = resident_bytes(server)
        prepare_checkpoint(server)
        assert serving - resident_bytes(server) > 900 * MIB * identical_ranks
        server.post("/checkpoint/restore")
        assert_restores(server, "disk", case)
        assert_restores(server, "dram", case)

        for erase in (lambda: clear(row.disk), lambda: server.reset_gpu_cache(external=True)):
            prepare_checkpoint(server)
            assert row.files()
            erase()
            server.post("/checkpoint/restore")
            assert agree(compute(server, PROMPT), case.answer)
            assert_restores(server, "dram", case)


@pytest.mark.slow
def test_kv_follows_a_weight_transfer_with_steps_between_its_chunks(tmp_path, llama):
    args = "--worker-extension-cls", "file_transfer.Extension"
    args += "--weight-transfer-config", {"backend": "file"}
    update = {"path": str(models.llama(tmp_path / "new", seed=1) / "model.safetensors")}

    with Row(llama, tmp_path / "disk", args, EXTENSIONS).serve() as server:
        old = store(server)
        settle(server)
        server.post("/start_weight_update")
        for half in (0, 1):
            server.post("/update_weights", {"update_info": update | {"half": half}})
            # Some weights have no memory now. An erasure has the engine step.
            clear(tmp_path / "disk", "--older-than", "1d")
            time.sleep(1)
        server.post("/finish_weight_update", {})

        new = store(server)
        assert not agree(new.answer, old.answer)
        assert agree(new.answer, recompute(server, PROMPT))
        assert_restores(server, "dram", new)


@pytest.mark.parametrize("inside_multi_connector", [False, True])
def test_vllm_s_own_offloading_does_not_replace_strata(llama, inside_multi_connector):
    config = strata()
    if inside_multi_connector:
        config |= {"kv_connector": "MultiConnector"}
        config["kv_connector_extra_config"] = {"connectors": [strata()]}
    options = {"model": str(llama), "kv_offloading_size": 4}

    # vLLM's validation of its config wraps the ConfigError.
    with pytest.raises(ValidationError, match=r'--kv-offloading-size .* "dram_size": "4GiB"'):
        EngineArgs(**options, kv_transfer_config=KVTransferConfig(**config)).create_engine_config()
    alone = EngineArgs(**options).create_engine_config()
    assert alone.kv_transfer_config.kv_connector == "OffloadingConnector"


@pytest.mark.slow
def test_a_server_with_both_offloaders_does_not_start(llama):
    with (
        pytest.raises(ServerError, match="--kv-offloading-size would replace Strata"),
        Server(llama, strata(), ("--kv-offloading-size", 0.1)),
    ):
        pass


@pytest.mark.slow
def test_under_the_rust_frontend_the_log_says_where_hits_are_counted(tmp_path, llama):
    with Row(llama, tmp_path, env={"VLLM_USE_RUST_FRONTEND": "1"}).serve() as server:
        for _ in range(2):
            server.reset_gpu_cache()
            server.complete(PROMPT)
        wait_until(lambda: server.metrics()["vllm:external_prefix_cache_hits_total"] == STORED)
        assert not any("strata" in name for name in server.metrics())
        assert "exports none of Strata's" in server.log
