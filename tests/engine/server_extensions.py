"""Classes that the identity's tests have a server import."""

import os
from pathlib import Path

from safetensors.torch import load_file

from strata_vllm import connector

if os.environ.get("STRATA_CPU_ENGINE") == "1":
    from strata_vllm.cpu_engine.attention import SdpaBackend

    # The CPU engine makes no such promise, so vLLM would refuse VLLM_BATCH_INVARIANT.
    SdpaBackend.supports_batch_invariance = classmethod(lambda cls: True)


class StrataConnector(connector.StrataConnector):
    """In an engine that is named as Ray's data-parallel backend names it."""

    def __init__(self, vllm_config, role, kv_cache_config):
        vllm_config.instance_id += "_dp1"
        super().__init__(vllm_config, role, kv_cache_config)


class Trainer:
    """A worker extension. As in training frameworks, vLLM hears nothing of its updates."""

    def double_embeddings(self):
        self.model_runner.get_model().model.embed_tokens.weight.data *= 2

    def push_weights(self, folder):
        weights = load_file(Path(folder, "model.safetensors"))
        self.model_runner.get_model().load_weights(weights.items())
