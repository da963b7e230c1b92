"""KV is reused for the same weights, adapter and inputs, and for nothing else."""

import pytest
from huggingface_hub import snapshot_download

from harness import agree, models
from tests.engine.rows import (
    PROMPT,
    STORED,
    Case,
    Row,
    assert_restores,
    assert_same_without_connector,
    compute,
    empty_gpu_unnoticed,
    store,
)

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = ("--enable-lora", "--max-lora-rank", 8), {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def load_adapter(server, name, folder, **options):
    server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **options})


def store_afresh(server, earlier, **request):
    """PROMPT must miss, and get an answer that none of the earlier cases got."""
    case = store(server, **request)
    assert not any(agree(case.answer, other.answer) for other in earlier)
    assert_restores(server, "dram", case, **request)
    return case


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
def test_dummy_weights_reach_the_disk_only_under_a_namespace(tmp_path, llama):
    row = Row(llama, tmp_path, ("--load-format", "dummy"))

    with row.serve() as server:
        assert_restores(server, "dram", store(server))
    assert "Strata keeps nothing on disk" in server.log
    assert not row.files()

    with row.serve(namespace="dummy-1") as server:
        case = store(server)
    with row.serve(namespace="dummy-1") as server:
        assert_restores(server, "disk", case)
