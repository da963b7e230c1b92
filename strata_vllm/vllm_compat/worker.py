"""Connects Strata's worker to one vLLM rank: its KV tensors, its peers and its forward pass."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import torch.distributed
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.v1.kv_cache_interface import group_kernel_blocks

from strata_vllm import logger
from strata_vllm.config import ConfigError, Settings
from strata_vllm.device import open_device
from strata_vllm.device.pages import PAGE_GRAIN, PageMap
from strata_vllm.protocol import Plan, PollWorkers
from strata_vllm.storage.dram import anonymous_file
from strata_vllm.storage.memory import dram_per_pool
from strata_vllm.vllm_compat.engine import model_runner
from strata_vllm.vllm_compat.identity.namespace import open_namespace
from strata_vllm.vllm_compat.identity.rank import Rank
from strata_vllm.vllm_compat.identity.values import Unidentified
from strata_vllm.vllm_compat.parallel import max_engines, max_local_ranks
from strata_vllm.vllm_compat.weights import LiveWeights
from strata_vllm.worker.disk import ShardInfo
from strata_vllm.worker.worker import Worker, slot_bytes


class WorkerAdapter:
    _awaits_first_transfer = False

    def __init__(
        self, settings: Settings, vllm_config: Any, kv_cache_config: Any, caches: dict[str, Any]
    ) -> None:
        parallel = vllm_config.parallel_config
        rank = get_pp_group().rank_in_group * parallel.tensor_parallel_size
        rank += get_tp_group().rank_in_group
        # Identical ranks share their DRAM, so they have to be on one machine.
        identical_ranks = math.gcd(kv_cache_config.kv_tp_replicas, parallel.local_world_size)
        identical_ranks = 1 if parallel.use_ray else identical_ranks

        pages, self._layer_index = map_pages(kv_cache_config, caches)
        where = next(iter(caches.values())).device
        device = open_device(where.type, where.index)
        weights = LiveWeights(model_runner(), vllm_config.lora_config, device, rank)
        namespace = ""
        if settings.disk_path:
            loaded = weights.models, weights.as_loaded
            own = Rank(
                vllm_config, kv_cache_config, caches, identical_ranks, settings.namespace, *loaded
            )
            try:
                namespace = open_namespace(own, settings.disk_path, get_world_group())
            except Unidentified as reason:
                logger.warning("Strata keeps nothing on disk: %s.", reason)
                settings = msgspec.structs.replace(settings, disk_path=())
        groups = kv_cache_config.kv_cache_groups
        dcp_size = parallel.decode_context_parallel_size
        shard = ShardInfo(
            namespace,
            str(vllm_config.model_config.model),
            shard=rank // identical_ranks,
            shards=parallel.world_size // identical_ranks,
            writes=rank % identical_ranks == 0,
            block_tokens={
                g: groups[g].block_size * (dcp_size if groups[g].dcp_sharded else 1) for g in pages
            },
        )
        slots = dram_pool_bytes(settings, parallel, identical_ranks) // slot_bytes(pages)
        self._new_worker = partial(Worker, settings, device, pages, rank, shard, weights, slots)
        self._pool_memory = partial(_shared_memory, identical_ranks, slots * slot_bytes(pages))
        self.open()

        # A drafter's layers run after `end_forward`, which waits for all remaining layers.
        drafts = draft_layer_names(vllm_config)
        self._model_layers = {at for name, at in self._layer_index.items() if name not in drafts}
        self._pending_layers: set[int] = set()
        self._weights, self._awaits_first_transfer = weights, True
        self._hooks_fire = _all_have_hooks(vllm_config, self._layer_index.keys() - drafts)

    def open(self) -> None:
        """Pins the DRAM, starts the threads and opens the folder. Identical ranks all call it."""
        with self._pool_memory() as shared:
            self.worker = self._new_worker(shared)

    def close(self, timeout_s: float) -> None:
        self.worker.drain(timeout_s)
        self.worker.close()
        del self.worker  # frees its DRAM

    def catch_up(self, plan: Plan, timeout_s: float) -> None:
        """Carries out a plan that came while the worker was closed, such as an erasure."""
        self.begin(plan)
        self.worker.drain(timeout_s)
        self.worker.handshake()  # discards the first file listing, so that the next is fresh

    def begin(self, plan: Plan) -> None:
        if self._awaits_first_transfer and any(
            not isinstance(job, PollWorkers) for job in plan.jobs
        ):
            # Weights may have been replaced with no cache reset, since nothing was cached yet.
            self._awaits_first_transfer = False
            self._weights.mark_dirty()
        for request in () if plan.asleep else plan.adapters:
            self._weights.load_adapter(request)
        self.worker.begin(plan)
        self._pending_layers = set(self._model_layers) if self.worker.loading_layerwise else set()

    def start_forward(self, forward_context: Any) -> None:
        # A full CUDA graph is replayed with no attention metadata, and calls no layer hooks.
        if self._pending_layers and (forward_context.attn_metadata is None or not self._hooks_fire):
            self.worker.wait_for_all_layers()
            self._pending_layers.clear()

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self.worker.loading_layerwise and layer_name in self._layer_index:
            layer = self._layer_index[layer_name]
            self.worker.wait_for_layer_load(layer)
            self._pending_layers.discard(layer)

    def end_forward(self) -> None:
        if self._pending_layers:
            # A layer ran without calling its hook. Redo the step, and stop relying on the hooks.
            self._hooks_fire = False
            self.worker.stats.fault("no_layer_hook", "", "a layer has no hook; loads now go first")
        self.worker.end_forward(layers_have_waited=not self._pending_layers)


def dram_pool_bytes(settings: Settings, parallel: Any, identical_ranks: int) -> int:
    """The size of a DRAM pool that identical ranks share. All of them must call this."""
    size = dram_per_pool(
        settings,
        pools=max_engines(parallel) * (parallel.world_size // identical_ranks),
        local_pools=max_local_ranks(parallel) // identical_ranks,
        ranks_per_pool=identical_ranks,
    )
    # The default size depends on free memory, which each rank reads at a different moment.
    return min(_all_gather(size)) if identical_ranks > 1 else size


def map_pages(
    kv_cache_config: Any, caches: dict[str, Any]
) -> tuple[dict[int, PageMap], dict[str, int]]:
    """Returns each cache group's pages, and each layer's index within its group."""
    maps, layer_index = {}, {}
    for group in kv_cache_config.prefix_cacheable_group_ids:
        layers: dict[tuple[int, int, int], int] = {}
        for name, spec in kv_cache_config.kv_cache_groups[group].kv_cache_specs.items():
            cache = group_kernel_blocks(caches[name], kv_cache_config.num_blocks)
            layer = cache.data_ptr(), cache.stride(0) * cache.element_size(), spec.page_size_bytes
            last = sum(
                (n - 1) * s for n, s in zip(cache.shape[1:], cache.stride()[1:], strict=True)
            )
            if (last + 1) * cache.element_size() > layer[2] or any(n % PAGE_GRAIN for n in layer):
                raise ConfigError(
                    f"Strata does not support the KV layout of {name}: a page must be one run of "
                    f"bytes on a {PAGE_GRAIN}-byte grid, but has {layer[2]} bytes, the shape "
                    f"{tuple(cache.shape)} and the strides {cache.stride()}."
                )
            # A layer that shares another's KV is stored once.
            layer_index[name] = layers.setdefault(layer, len(layers))
        maps[group] = PageMap.of(list(layers))
    return maps, layer_index


def draft_layer_names(vllm_config: Any) -> set[str]:
    layers = vllm_config.compilation_config.static_forward_context
    return {name for name, layer in layers.items() if getattr(layer, "is_draft_layer", False)}


def _all_have_hooks(vllm_config: Any, names: set[str]) -> bool:
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    modules = vllm_config.compilation_config.static_forward_context
    return all(isinstance(modules.get(name), Attention | MLAAttention) for name in names)


def _all_gather(value: Any) -> list[Any]:
    """Over the tensor-parallel ranks."""
    group = get_tp_group()
    values = [None] * group.world_size
    torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values


@contextlib.contextmanager
def _shared_memory(identical_ranks: int, size: int) -> Iterator[int]:
    """A descriptor for memory that identical ranks share. It has no name, so it cannot leak."""
    if identical_ranks == 1 or not size:
        yield -1
        return
    group = get_tp_group()
    own = anonymous_file("strata-dram")
    os.fchmod(own, 0o600)
    os.ftruncate(own, size)
    paths = _all_gather(f"/proc/{os.getpid()}/fd/{own}")
    with open(paths[group.rank_in_group // identical_ranks * identical_ranks], "r+b", 0) as shared:
        torch.distributed.barrier(group.cpu_group)
        os.close(own)
        yield shared.fileno()
