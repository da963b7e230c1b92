"""A hit whose head the GPU computes, while the disk reads its tail, gives the same answer."""

import pytest

from harness import Server, agree, models
from harness.strata import FaultyServer, count, settle

PROMPT, STORED = models.prompt(1539), 1536
# Many files, of which two are being read at any time.
SETTINGS = {"dram_size": 0, "disk_size": "32MiB", "chunk_size": "1MiB", "staging_size": "2MiB"}
ARGS = ["--max-num-batched-tokens", 512]
SLOW = pytest.mark.slow


def ask(server):
    """With nothing on the GPU. Returns the answer, the tokens split off and the bytes read."""
    settle(server)
    server.reset_gpu_cache()
    split, read = count(server, "split_tokens"), count(server, "bytes", route="disk_read")
    answer = server.complete(PROMPT, 4)
    settle(server)
    read = count(server, "bytes", route="disk_read") - read
    return answer, count(server, "split_tokens") - split, read


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (models.llama, []),
        pytest.param(models.llama, ["--no-async-scheduling"], marks=SLOW),
        pytest.param(models.llama, ["--tensor-parallel-size", 2], marks=SLOW),
        pytest.param(models.gemma3, [], marks=SLOW),
        pytest.param(models.lfm2, [], marks=SLOW),
    ],
)
def test_every_split_gives_the_answer_of_a_server_with_no_connector(tmp_path, model, args):
    folder, args = model(tmp_path / "model"), [*ARGS, *args]
    with Server(folder, None, args) as server:
        plain = server.complete(PROMPT, 4)
    with FaultyServer(folder, tmp_path / "kv", args, layerwise="never", **SETTINGS) as server:
        server.complete(models.prompt(700, 1), 1)  # so that no compilation is timed below
        cold_s = server.complete(PROMPT, 1).ttft_s
        server.fault("rate 1e12, split 0 0")
        _, _, whole = ask(server)

        # A drive of half the GPU's speed, where the cost model chooses.
        rate = whole / (2 * cold_s)
        server.fault(f"rate {rate}")
        chosen = [ask(server) for _ in range(3)]
        assert all(agree(answer, plain) for answer, _, _ in chosen)
        assert any(split for _, split, _ in chosen)

        for head, chunk in ((256, 64), (704, 192), (STORED, 512)):
            server.fault(f"rate {rate}, split {head} {chunk}")
            answer, split, read = ask(server)
            assert agree(answer, plain)
            assert answer.cached_tokens == STORED
            assert 0 < split <= head
        assert read < whole
        assert count(server, "errors") == 0
        metrics = server.metrics()
        assert metrics["vllm:num_preemptions_total"] == metrics["vllm:kv_cache_usage_perc"] == 0
        assert metrics["vllm:prefix_cache_queries_total"] == 700 + 8 * len(PROMPT)
