"""KV is reused for the same weights, adapter and inputs, and for nothing else."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load, load_file, save_file
from typer.testing import CliRunner

from harness import agree, models
from harness.server import environment
from harness.strata import settle, strata
from strata_vllm.cli import app
from tests.engine.extended import EXTENSIONS, TRAINER
from tests.engine.rows import (
    PROMPT,
    STORED,
    Case,
    Row,
    ask,
    assert_restores,
    assert_same_without_connector,
    compute,
    empty_gpu_unnoticed,
    recompute,
    store,
)

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = ("--enable-lora", "--max-lora-rank", 8), {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}

IN_PLACE = """
import json, shutil, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

model, config, prompt, adapters = sys.argv[1], *map(json.loads, sys.argv[2:])
llm = LLM(model, dtype="float32", enable_lora=True, kv_transfer_config=config)
greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
for adapter, salt in adapters:
    shutil.copytree(adapter, "adapter", dirs_exist_ok=True)
    request = LoRARequest("a", 1, "adapter", load_inplace=True)
    tokens = {"prompt_token_ids": prompt, "cache_salt": salt}
    (result,) = llm.generate([tokens], greedy, lora_request=request, use_tqdm=False)
    print("answer", json.dumps([result.num_cached_tokens, result.outputs[0].cumulative_logprob]))
    assert llm.reset_prefix_cache()
"""


def load_adapter(server, name, folder, **options):
    server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **options})


def store_afresh(server, earlier, **request):
    """PROMPT must miss, and get an answer that none of the earlier cases got."""
    case = store(server, **request)
    assert not any(agree(case.answer, other.answer) for other in earlier)
    assert_restores(server, "dram", case, **request)
    return case


def scale_tensor(model, name):
    file = model / "model.safetensors"
    weights = load(file.read_bytes())
    save_file(weights | {name: weights[name] * 0.5}, file)


def test_an_adapter_counts_by_its_weights(tmp_path, llama):
    row = Row(llama, tmp_path / "disk", *ADAPTERS)
    path, other_path = tmp_path / "adapter", models.lora(tmp_path / "other", llama, seed=9)
    at_start = ("--lora-modules", f"a={path}", f"b={other_path}")

    models.lora(path, llama, seed=0)
    with row.serve(*at_start) as server:
        cases = [base := store(server)]
        cases += [other := store_afresh(server, cases, model="b")]
        cases += [first := store_afresh(server, cases, model="a")]

        # The GPU still holds the first adapter's blocks, under the very same hashes.
        server.post("/v1/unload_lora_adapter", {"lora_name": "a"})
        load_adapter(server, "a", models.lora(path, llama, seed=1))
        cases += [second := Case(PROMPT, server.complete(PROMPT, model="a"), STORED)]
        assert not agree(second.answer, first.answer)
        assert_restores(server, "dram", second, model="a")

        load_adapter(server, "a", models.lora(path, llama, seed=2), load_inplace=True)
        cases += [store_afresh(server, cases, model="a")]

    models.lora(path, llama, seed=3)
    with row.serve(*at_start) as server:
        store_afresh(server, cases, model="a")
        assert_restores(server, "disk", base)
        assert_restores(server, "disk", other, model="b")

        # No reset follows, so the scheduler offers the old KV, and the workers must refuse it.
        empty_gpu_unnoticed(server)
        load_adapter(server, "a", models.lora(path, llama, seed=0), load_inplace=True)
        assert agree(server.complete(PROMPT, model="a"), first.answer)

        # vLLM holds one adapter, so it reads "b" again, and finds other weights.
        models.lora(other_path, llama, seed=0)
        server.reset_gpu_cache()
        assert agree(server.complete(PROMPT, model="b"), first.answer)


@pytest.mark.slow
@pytest.mark.parametrize("layerwise", ["always", "never"])
def test_an_adapter_that_a_request_replaces_in_place_gets_its_own_kv(tmp_path, llama, layerwise):
    old, new = (str(models.lora(tmp_path / str(seed), llama, seed)) for seed in range(2))
    adapters = [(old, "a"), (old, "a"), (new, "a"), (new, "a"), (new, "recomputed")]
    values = strata(dram_size="64MiB", layerwise=layerwise), PROMPT, adapters
    command = [sys.executable, "-c", IN_PLACE, llama, *map(json.dumps, values)]

    output = subprocess.check_output(command, env=environment(), cwd=tmp_path, text=True)
    answers = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("answer ")]
    cached, scores = zip(*answers, strict=True)
    assert scores == pytest.approx([scores[0]] * 2 + [scores[4]] * 3, abs=1e-3)
    assert scores[0] != pytest.approx(scores[4], abs=1e-2)
    assert (cached[1], cached[3]) == (STORED, STORED)


@pytest.mark.slow
def test_an_adapter_answers_as_it_does_without_a_connector(tmp_path, llama):
    adapter = models.lora(tmp_path / "adapter", llama)
    row = Row(llama, tmp_path / "disk", (*ADAPTERS[0], "--lora-modules", f"a={adapter}"))

    with row.serve(dram_size=0) as server:
        case = store(server, model="a")
        assert_restores(server, "disk", case, model="a")

    assert_same_without_connector(row, case, model="a")


def test_images_embeddings_and_salts_hit_only_themselves(tmp_path):
    row = Row(models.llava(tmp_path / "model"), tmp_path / "disk", ("--enable-prompt-embeds",))

    def inputs(seed):
        return [
            (models.image_message("x" * 70, seed), 320, {}),
            (None, STORED, {"prompt_embeds": models.prompt_embeds(STORED + 3, seed)}),
            (PROMPT, STORED, {"cache_salt": f"tenant {seed}"}),
        ]

    with row.serve() as server:
        stored = [
            (store(server, prompt, n, **request), request) for prompt, n, request in inputs(0)
        ]
        for case, request in stored:
            assert_restores(server, "dram", case, **request)
    with row.serve() as server:
        for prompt, _, request in inputs(1):
            compute(server, prompt, **request)
        compute(server, PROMPT)
        for case, request in stored:
            assert_restores(server, "disk", case, **request)


@pytest.mark.slow
def test_other_weights_or_another_dtype_at_one_path_miss(tmp_path):
    row = Row(models.llama(tmp_path / "model"), tmp_path / "disk")
    with row.serve("--dtype", "float16") as server:
        case = store(server)
    with row.serve("--dtype", "bfloat16") as server:  # pages of the same size
        compute(server, PROMPT)

    models.llama(row.model, seed=1)
    with row.serve("--dtype", "float16") as server:
        assert not agree(compute(server, PROMPT), case.answer)

    row.model = models.llama(tmp_path / "copy")
    with row.serve("--dtype", "float16") as server:
        assert_restores(server, "disk", case, tolerance=0.05)


@pytest.mark.slow
def test_a_hub_model_hits_after_a_restart_offline(tmp_path):
    try:
        snapshot_download(HUB_MODEL, allow_patterns=["config.json"])
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    row = Row(HUB_MODEL, tmp_path, ("--dtype", "float32", "--max-model-len", 1024))

    with row.serve() as server:
        case = store(server, PROMPT[:131], 128)
    row.env = {"HF_HUB_OFFLINE": "1"}
    with row.serve() as server:
        assert_restores(server, "disk", case)


@pytest.mark.slow
def test_dummy_weights_reach_the_disk_and_a_namespace_keeps_them_apart(tmp_path, llama):
    row = Row(llama, tmp_path, ("--load-format", "dummy"))

    with row.serve() as server:
        case = store(server)
    with row.serve(namespace="dummy-1") as server:
        compute(server, PROMPT)
    with row.serve() as server:
        assert_restores(server, "disk", case)


@pytest.mark.slow
def test_another_checkpoint_in_the_same_folder_misses(tmp_path):
    row = Row(models.llama(tmp_path / "model"), tmp_path / "disk")
    tuned = load_file(models.llama(tmp_path / "tuned", seed=1) / "model.safetensors")
    torch.save(tuned, row.model / "tuned.pt")

    with row.serve() as server:
        first = store(server)
    with row.serve("--load-format", "pt") as server:
        second = store(server)
    assert not agree(first.answer, second.answer)

    # The same tensors, from another kind of file.
    row.model = tmp_path / "tuned"
    with row.serve() as server:
        assert_restores(server, "disk", second)


@pytest.mark.slow
def test_files_that_vllm_never_reads_do_not_count_and_a_sharded_copy_hits(tmp_path):
    row, sharded = Row(models.llama(tmp_path / "model"), tmp_path / "disk"), tmp_path / "sharded"
    shutil.copytree(row.model, sharded, ignore=shutil.ignore_patterns("*.safetensors"))
    with row.serve() as server:
        case = store(server)
        call = {"method": "save_sharded_state", "kwargs": {"path": str(sharded)}}
        server.post("/collective_rpc", call)

    for unread in ("optimizer.pt", "training_args.bin", "train.py", "search.index.json"):
        (sharded / unread).write_text("{}")
    row.model = sharded
    with row.serve("--load-format", "sharded_state") as server:
        assert_restores(server, "disk", case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "env", "named"),
    [
        ((), {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT (True, not the default)"),
        (("--no-swa-bounded-replay",), {}, "swa_bounded_replay (False, not the default)"),
        ((), {"PYTHONHASHSEED": "0"}, "PYTHONHASHSEED ("),
    ],
    ids=["variable", "field", "seed"],
)
def test_a_switch_is_a_miss_that_the_log_and_inspect_name(tmp_path, llama, args, env, named):
    row = Row(llama, tmp_path / "disk")
    with row.serve() as server:
        store(server)
    assert "differs from" not in server.log

    row.env = env | EXTENSIONS
    with row.serve(*args, *TRAINER) as server:
        compute(server, PROMPT)
    assert named in server.log
    assert named in CliRunner().invoke(app, ["inspect", str(row.disk)]).output


@pytest.mark.slow
def test_one_stage_s_weights_count_for_both(tmp_path):
    row = Row(models.llama(tmp_path / "model"), tmp_path / "disk", ("-pp", 2))
    with row.serve() as server:
        case = store(server)
    scale_tensor(row.model, "model.embed_tokens.weight")
    with row.serve() as server:
        assert not agree(compute(server, PROMPT), case.answer)

    shards = {(header.namespace, header.shard) for header in row.files().values()}
    assert (len(shards), len({namespace for namespace, _ in shards})) == (4, 2)


@pytest.mark.slow
def test_a_reload_that_changes_only_a_buffer_misses(tmp_path):
    row = Row(models.gemma4(tmp_path / "model"), tmp_path / "disk")
    with row.serve() as server:
        case = store(server)
        scale_tensor(row.model, "model.layers.0.layer_scalar")
        server.post("/collective_rpc", {"method": "reload_weights"})
        assert not agree(compute(server, PROMPT), case.answer)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_next", "deepseek", "llava"])
def test_uninitialised_memory_and_harmless_settings_do_not_count(tmp_path, family):
    row = Row(getattr(models, family)(tmp_path / "model"), tmp_path / "disk")
    # glibc fills each new allocation with this byte's complement.
    row.env = {"MALLOC_PERTURB_": "240"}
    with row.serve() as server:
        store(server)
    row.env = {"MALLOC_PERTURB_": "241", "VLLM_LOGGING_PREFIX": "second"}
    with row.serve("--max-num-seqs", 3, "--seed", 1) as server:
        assert ask(server, PROMPT)[1].keys() == {"disk"}


@pytest.mark.slow
def test_weights_that_are_replaced_behind_vllm_s_back_get_keys_of_their_own(tmp_path, llama):
    """With prefix caching off, plain vLLM needs no reset after an update."""
    row = Row(llama, tmp_path / "disk", (*TRAINER, "--no-enable-prefix-caching"), EXTENSIONS)
    with row.serve() as server:
        loaded = store(server)

    with row.serve() as server:
        server.post("/collective_rpc", {"method": "double_embeddings"})
        doubled = server.complete(PROMPT)
        assert agree(doubled, recompute(server, PROMPT))
        assert not agree(doubled, loaded.answer)

        settle(server)
        pushed = {"folder": str(models.llama(tmp_path / "pushed", seed=1))}
        server.post("/collective_rpc", {"method": "push_weights", "kwargs": pushed})
        answer = server.complete(PROMPT)
        assert agree(answer, recompute(server, PROMPT))
        assert not agree(answer, doubled)


@pytest.mark.slow
def test_a_replica_with_adapters_and_more_engines_hits(tmp_path, llama):
    row = Row(llama, tmp_path / "disk")
    with row.serve() as server:
        case = store(server)
    # With two API servers, the answer can arrive before the other has counted the hit.
    with row.serve("--enable-lora", "--data-parallel-size", 2, "--api-server-count", 1) as server:
        assert_restores(server, "disk", case, dp_rank=1)
