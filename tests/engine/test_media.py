"""A picture's KV is found by the picture, whatever name vLLM or a client gives it."""

import pytest

from harness import agree, models
from tests.engine.rows import Case, Row, ask, assert_restores, compute, recompute, store

STORED = 320
# With options, vLLM hashes the id, and calls the result a hash of the content.
OPTIONS = {"mm_processor_kwargs": {"do_normalize": True}}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return models.llava(tmp_path_factory.mktemp("llava"))


def picture(seed, uuid=None, text="x" * 70):
    """With no seed the id stands alone, as it may while vLLM's processor cache has the picture."""
    messages = models.image_message(text, seed or 0)
    part = messages[0]["content"][0]
    part |= {"uuid": uuid} if uuid else {}
    part |= {"image_url": None} if seed is None else {}
    return messages


def forget_ids(server):
    """What a restart does to vLLM. `ask` empties its prefix cache."""
    server.post("/reset_mm_cache")
    server.post("/reset_encoder_cache")


def preprocessed(server, seed):
    """A request that brings the picture as tensors, under a name of the client's choice."""
    body = server.post("/v1/chat/completions/render", {"model": "model", "messages": picture(seed)})
    body["features"]["mm_hashes"] = {"image": ["content:mine"]}
    body["sampling_params"] = {"temperature": 0, "max_tokens": 4, "logprobs": 0, "ignore_eos": True}
    return body


def generate(server, body):
    """The cached tokens and the log-probabilities."""
    server.reset_gpu_cache()
    reply = server.post("/inference/v1/generate", body)
    scores = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0), scores


def test_an_id_that_a_client_reuses_gets_the_new_picture(tmp_path, llava):
    args = ("--enable-scale-out", "--trust-request-mm-kwargs")
    with Row(llava, tmp_path, args).serve() as server:
        for seed, options in ((1, {}), (3, OPTIONS)):
            old = store(server, picture(seed, "photo"), STORED, **options)
            assert_restores(server, "dram", old._replace(prompt=picture(None, "photo")), **options)
            forget_ids(server)
            new = compute(server, picture(seed + 1, "photo"), **options)
            assert agree(new, recompute(server, picture(seed + 1), **options))
            assert not agree(new, old.answer)
            assert_restores(server, "dram", old._replace(prompt=picture(seed, "other")), **options)
            forget_ids(server)

        for seed, cached in ((5, 0), (6, 0), (5, STORED)):
            right = recompute(server, picture(seed)).logprobs
            forget_ids(server)
            answer = generate(server, preprocessed(server, seed))
            assert answer == (cached, pytest.approx(right, abs=1e-3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "uuid"),
    [((), "photo"), (("--no-enable-prefix-caching", "--mm-processor-cache-gb", 0), None)],
    ids=["named by the client", "named by a counter"],
)
def test_after_a_restart_a_picture_hits_only_itself(tmp_path, llava, args, uuid):
    row = Row(llava, tmp_path, args)
    with row.serve() as server:
        old = store(server, picture(1, uuid), STORED)
    with row.serve() as server:
        new = compute(server, picture(2, uuid))
        assert agree(new, recompute(server, picture(2)))
        assert not agree(new, old.answer)
        forget_ids(server)
        assert_restores(server, "disk", old)


@pytest.mark.slow
def test_vllm_s_own_caches_do_not_pass_one_picture_off_as_another(tmp_path, llava):
    """With no processor cache the new picture arrives, while the others still know its id."""
    args = ("--mm-processor-cache-gb", 0, "--enable-scale-out")
    with Row(llava, tmp_path, args).serve() as server:
        right = recompute(server, picture(2))
        store(server, picture(1, "photo"))
        server.chat(picture(2, "photo"))
        assert_restores(server, "dram", Case(picture(2, "other"), right, STORED))

        # vLLM serves a name without tensors from its encoder cache, and dies if that lacks it.
        body = preprocessed(server, 3) | {"kv_transfer_params": {"max_offload_tokens": 0}}
        _, scores = generate(server, body)
        body["features"]["kwargs_data"] = None
        assert generate(server, body) == (0, pytest.approx(scores, abs=1e-3))


@pytest.mark.slow
def test_with_only_an_id_to_go_by_the_cache_ends_before_the_picture(tmp_path, llava):
    def after_text(seed, uuid):
        return [{"role": "system", "content": "y" * 140}, *picture(seed, uuid)]

    # The shared-memory cache needs workers in processes of their own.
    args = ("--mm-processor-cache-type", "shm", "--distributed-executor-backend", "mp")
    with Row(llava, tmp_path, args).serve() as server:
        old = store(server, after_text(1, "photo"), 128)
        assert_restores(server, "dram", old)
        answer, hits = ask(server, after_text(2, None))
        assert hits == {"dram": 128}
        assert_restores(server, "dram", Case(after_text(2, None), answer, 448))
