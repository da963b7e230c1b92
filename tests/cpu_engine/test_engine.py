"""`vllm serve` on the CPU engine computes what transformers does, cold and on a prefix hit."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import Server, ServerError, agree, models

CPU_ENGINE = {"STRATA_CPU_ENGINE": "1"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def slow(name, model, *args):
    return pytest.param(model, args, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "args"),
    [
        pytest.param(models.gemma3, (), id="sliding-window"),
        slow("convolution", models.lfm2),
        slow("delta-rule", models.qwen3_next),
        slow("kv-sharing", models.gemma4),
        slow("sinks-and-experts", models.gpt_oss),
        slow("mla-context-parallel", models.deepseek, "-tp", 2, "-dcp", 2),
        slow("pipeline-parallel", models.llama, "-pp", 2),
        slow("speculation", models.llama, "--speculative-config", NGRAM),
    ],
)
def test_log_probabilities_match_transformers(tmp_path, model, args):
    folder, prompt = model(tmp_path), models.prompt(643)

    with Server(folder, args=["--max-num-batched-tokens", 256, *args], env=CPU_ENGINE) as server:
        cold, hit = server.complete(prompt), server.complete(prompt)

    assert (cold.cached_tokens, hit.cached_tokens) == (0, 640)
    assert agree(cold, hit)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt + cold.tokens]))
    scores = logits.logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert cold.tokens == scores.argmax(-1).tolist()
    assert cold.logprobs == pytest.approx(scores.amax(-1).tolist(), abs=1e-3)


@pytest.mark.slow
def test_a_failed_start_carries_the_log(tmp_path):
    with pytest.raises(ServerError, match="--no-such-flag"):
        Server(tmp_path, args=["--no-such-flag"], env=CPU_ENGINE).start()
