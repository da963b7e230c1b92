"""A vLLM worker whose forward pass calls the connector's hooks, writes KV and takes a GPU's time.

It calls the hooks in the order of vLLM's `GPUModelRunner`, and runs ahead of its stream likewise.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from benchmarks.scale import gpu
from benchmarks.scale.pacing import Event, Stream, Work, own_ledger
from benchmarks.scale.server import kv
from strata_vllm.cpu_engine.worker import TorchCpuWorker

# For each connector, the module that puts its copies on the modelled link.
_COPIES = {
    "StrataConnector": "strata_copies",
    "OffloadingConnector": "offloader_copies",
    "LMCacheMPConnector": "lmcache_copies",
}


class PacedOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        output: ModelRunnerOutput,
        done: Event,
        take_transfer_results: Callable[[ModelRunnerOutput], None] | None,
        wrong_blocks: set[int],
    ) -> None:
        self._output, self._done, self._wrong_blocks = output, done, wrong_blocks
        self._take_transfer_results = take_transfer_results

    def get_output(self) -> ModelRunnerOutput:
        """Raises, and so ends the engine, if the step ran on wrong KV that was not reported."""
        self._done.synchronize()
        if self._take_transfer_results:
            self._take_transfer_results(self._output)
        results = self._output.kv_connector_output
        if wrong := self._wrong_blocks - (results.invalid_block_ids if results else set()):
            raise RuntimeError(f"a hit had wrong KV in {len(wrong)} blocks, such as {min(wrong)}")
        return self._output

    def get_kv_connector_output(self) -> Any:
        return self._output.kv_connector_output


class PacedWorker(TorchCpuWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stream = Stream(own_ledger())
        self._requests: dict[str, kv.RequestKv] = {}
        if config := self.vllm_config.kv_transfer_config:
            copies = importlib.import_module(f"{__package__}.{_COPIES[config.kv_connector]}")
            copies.install(self._stream)

    def execute_model(self, step: Any) -> ModelRunnerOutput | None:
        hooks = self.model_runner.kv_connector
        hooks.handle_preemptions(step)
        cached = self._update_requests(step)
        if not step.total_num_scheduled_tokens:
            return hooks.no_forward(step)
        batch = {name: (cached[name], new) for name, new in step.num_scheduled_tokens.items()}
        self._unsampled = step.finished_req_ids, batch, self._forward(step, batch)
        hooks.finish_forward()
        return None

    def sample_tokens(self, grammar_output: Any) -> PacedOutput:
        hooks = self.model_runner.kv_connector
        finished, batch, wrong_blocks = self._unsampled
        tokens = [
            [kv.GENERATED_TOKEN] if cached + new >= self._requests[name].prompt_tokens else []
            for name, (cached, new) in batch.items()
        ]
        output = ModelRunnerOutput(req_ids=list(batch), sampled_token_ids=tokens)
        done, taker = self._stream.record(), hooks.transfer_results_taker()
        output.kv_connector_output = hooks.post_forward(finished)
        return PacedOutput(output, done, taker, wrong_blocks)

    def _forward(self, step: Any, batch: dict[str, tuple[int, int]]) -> set[int]:
        """Returns the blocks of hits that held wrong KV when their layer ran."""
        hooks, wrong_blocks = self.model_runner.kv_connector, set()
        places = [self._requests[name].advance(*tokens) for name, tokens in batch.items()]
        checked, written = map(kv.Places.join, zip(*places, strict=True))
        layer_s = gpu.step_seconds(list(batch.values())) / gpu.LAYERS
        # A batch of decodes is a full CUDA graph, which has no metadata and calls no layer hooks.
        is_graph = all(new == 1 for _, new in batch.values())
        connector = None if is_graph else getattr(hooks, "kv_connector", None)
        with set_forward_context(None if is_graph else {}, self.vllm_config):
            hooks.pre_forward(step)
            for name, pages, rows in self._layers:
                if connector:
                    connector.wait_for_layer_load(name)
                self._stream.enqueue(Work.DECODE if is_graph else Work.PREFILL, layer_s)
                # First, since one request's hit may be another's work in this very step.
                written.write(pages, rows)
                if len(checked.blocks):
                    wrong_blocks |= checked.wrong_blocks(pages, rows)
        return wrong_blocks

    def _update_requests(self, step: Any) -> dict[str, int]:
        """Returns each scheduled request's cached tokens. A resumed request comes as a new one."""
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        running = step.scheduled_cached_reqs
        cached = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if blocks and blocks[0]:
                self._requests[name].add_blocks(blocks[0])
        for new in step.scheduled_new_reqs:
            cached[new.req_id] = new.num_computed_tokens
            self._requests[new.req_id] = kv.RequestKv(
                new.prefill_token_ids,
                new.sampling_params.max_tokens,
                new.block_ids[0],
                self.cache_config.block_size,
            )
        return cached

    @functools.cached_property
    def _layers(self) -> list[tuple[str, NDArray[np.uint8], NDArray[np.uint8]]]:
        """Each layer's name, its KV by [block, offset, byte], and its sample of rows."""
        layers = self.vllm_config.compilation_config.static_forward_context
        token_bytes = 2 * self.model_config.get_head_size() * self.model_config.dtype.itemsize
        shape = -1, self.cache_config.block_size, token_bytes
        samples = kv.sample_rows(len(layers), token_bytes)
        return [
            (name, layer.kv_cache.view(torch.uint8).view(shape).numpy(), rows)
            for (name, layer), rows in zip(layers.items(), samples, strict=True)
        ]
