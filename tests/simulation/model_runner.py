"""One rank of vLLM's model runner. It calls the connector's worker hooks in vLLM's order."""

import contextlib
import functools
import os
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput

from strata_vllm.connector import StrataConnector
from strata_vllm.protocol import BASE_MODEL, RankWeights
from strata_vllm.vllm_compat import worker as adapter
from tests.simulation.model import Pages

NAMESPACE = "1" * 32


class _Weights:
    """The model's weights are one number, which the engine holds."""

    models = as_loaded = ()

    def __init__(self, engine, rank):
        self._engine, self._rank, self.revision = engine, rank, 0
        self._seen, self._dirty = 0, False

    def mark_dirty(self):
        self._dirty = True

    def changes(self, check_model):
        check_model, self._dirty = check_model or self._dirty, False
        if not check_model or self._seen == self._engine.weights:
            return None
        self._seen, self.revision = self._engine.weights, self.revision + 1
        return RankWeights(self._rank, self.revision, {BASE_MODEL: bytes(self._seen)})


class ModelRunner:
    def __init__(self, engine, config, cache_config, device, rank, shared_fd):
        """`shared_fd` is the DRAM that identical ranks share."""
        shard = rank // cache_config.kv_tp_replicas
        self.pages = Pages(cache_config.kv_cache_groups, cache_config.num_blocks, shard)
        self.connector = StrataConnector(config, KVConnectorRole.WORKER, cache_config)
        caches = {layer.name: torch.from_numpy(layer.kv) for layer in self.pages.layers}
        self.connector.register_kv_caches(caches)
        # All that needs a GPU, a model or torch.distributed.
        seams = {
            "get_pp_group": lambda: SimpleNamespace(rank_in_group=0),
            "get_tp_group": lambda: SimpleNamespace(rank_in_group=rank),
            "get_world_group": lambda: None,
            "_shared_memory": functools.partial(_shared_memory, shared_fd),
            "_all_gather": lambda value: [value],
            "open_device": lambda *_: device,
            "model_runner": lambda: None,
            "LiveWeights": lambda *_: _Weights(engine, rank),
            "Rank": lambda *_: None,
            "open_namespace": lambda *_: NAMESPACE,
            "_all_have_hooks": lambda *_: True,
        }
        with pytest.MonkeyPatch.context() as patch:
            for name, stand_in in seams.items():
                patch.setattr(adapter, name, stand_in)
            self.connector.on_kv_cache_ready()

    def pre_forward(self, output, forward_context):
        self.connector.handle_preemptions(output.kv_connector_metadata)
        self.connector.bind_connector_metadata(output.kv_connector_metadata)
        if output.has_sync_kv_loads:
            self.connector.start_load_kv(forward_context)

    def post_forward(self, output, forward_context):
        connector = self.connector
        connector.finish_forward()
        if not output.has_sync_kv_loads:
            connector.start_load_kv(forward_context)
        connector.wait_for_save()
        transfers = connector.get_transfer_results(output.finished_req_ids)
        result = KVConnectorOutput(
            finished_recving=transfers.finished_recving,
            failed_recving=transfers.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return result


def _shared_memory(fd, replicas, size):
    if replicas == 1 or not size:
        return contextlib.nullcontext(-1)
    os.ftruncate(fd, size)
    return contextlib.nullcontext(fd)
