"""vLLM's KV tensors, ranks and forward pass, as the worker sees them."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.distributed.kv_transfer.kv_connector.utils import draft_layer_names
from vllm.v1.kv_cache_interface import group_kernel_blocks

from strata_vllm import logger
from strata_vllm.config import ConfigError, Settings
from strata_vllm.device import open_device
from strata_vllm.device.pages import PAGE_GRAIN, PageMap
from strata_vllm.protocol import Plan, PollWorkers
from strata_vllm.storage.memory import dram_per_pool
from strata_vllm.vllm_compat.identity.namespace import open_namespace
from strata_vllm.vllm_compat.identity.rank import Rank
from strata_vllm.vllm_compat.identity.values import Unidentified
from strata_vllm.vllm_compat.reach import model_runner, most_engines, most_local_ranks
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
        replicas = math.gcd(kv_cache_config.kv_tp_replicas, parallel.local_world_size)
        replicas = 1 if parallel.use_ray else replicas

        pages, self._layer_index = map_pages(kv_cache_config, caches)
        where = next(iter(caches.values())).device
        device = open_device(where.type, where.index)
        weights = LiveWeights(model_runner(), vllm_config.lora_config, device, rank)
        namespace = ""
        if settings.disk_path:
            loaded = weights.models, weights.as_loaded
            own = Rank(vllm_config, kv_cache_config, caches, replicas, settings.namespace, *loaded)
            try:
                namespace = open_namespace(own, settings.disk_path, get_world_group())
            except Unidentified as reason:
                logger.warning("Strata keeps nothing on disk: %s.", reason)
                settings = msgspec.structs.replace(settings, disk_path=())
        groups = kv_cache_config.kv_cache_groups
        spread = parallel.decode_context_parallel_size
        shelf = ShardInfo(
            namespace,
            str(vllm_config.model_config.model),
            shard=rank // replicas,
            shards=parallel.world_size // replicas,
            writes=rank % replicas == 0,
            block_tokens={
                g: groups[g].block_size * (spread if groups[g].dcp_sharded else 1) for g in pages
            },
        )
        size = dram_per_pool(
            settings,
            pools=most_engines(parallel) * shelf.shards,
            local_pools=most_local_ranks(parallel) // replicas,
            ranks_per_pool=replicas,
        )
        slots = size // slot_bytes(pages)
        self._new_worker = partial(Worker, settings, device, pages, rank, shelf, weights, slots)
        self._pool_memory = partial(_shared_memory, replicas, slots * slot_bytes(pages))
        self.open()

        # A drafter's layers run after `end_forward`, which fences whatever is left.
        drafts = draft_layer_names(vllm_config)
        self._model_layers = {at for name, at in self._layer_index.items() if name not in drafts}
        self._unfenced: set[int] = set()
        self._weights, self._awaits_first_transfer = weights, True
        self._hooks_fire = _all_have_hooks(vllm_config, self._layer_index.keys() - drafts)

    def open(self) -> None:
        """Takes the DRAM, the threads and the folder. Identical ranks must all call it."""
        with self._pool_memory() as shared:
            self.worker = self._new_worker(shared)

    def close(self, timeout_s: float) -> None:
        self.worker.drain(timeout_s)
        self.worker.close()
        del self.worker  # and its DRAM with it

    def catch_up(self, plan: Plan, timeout_s: float) -> None:
        """Carries out a plan that came while the worker was closed, such as an erasure."""
        self.begin(plan)
        self.worker.drain(timeout_s)
        self.worker.handshake()  # takes the files that were found before it, so the next lists anew

    def begin(self, plan: Plan) -> None:
        if self._awaits_first_transfer and any(
            not isinstance(job, PollWorkers) for job in plan.jobs
        ):
            # Whoever replaces weights before the first request has no cache to reset.
            self._awaits_first_transfer = False
            self._weights.doubt()
        for request in () if plan.asleep else plan.adapters:
            self._weights.load_adapter(request)
        self.worker.begin(plan)
        self._unfenced = set(self._model_layers) if self.worker.loading_layerwise else set()

    def start_forward(self, forward_context: Any) -> None:
        # A full CUDA graph is replayed with no attention metadata, and calls no layer hooks.
        if self._unfenced and (forward_context.attn_metadata is None or not self._hooks_fire):
            self.worker.fence_all()
            self._unfenced.clear()

    def fence(self, layer_name: str) -> None:
        if self.worker.loading_layerwise and layer_name in self._layer_index:
            layer = self._layer_index[layer_name]
            self.worker.fence(layer)
            self._unfenced.discard(layer)

    def end_forward(self) -> None:
        if self._unfenced:
            # Some layer read its KV without asking. The step is redone, and no other relies on it.
            self._hooks_fire = False
            self.worker.stats.fault("no_layer_hook", "", "a layer has no hook; loads now go first")
        self.worker.end_forward(layers_were_fenced=not self._unfenced)


def map_pages(
    kv_cache_config: Any, caches: dict[str, Any]
) -> tuple[dict[int, PageMap], dict[str, int]]:
    """Each group's pages, and each layer's place in its group."""
    maps, places = {}, {}
    for group in kv_cache_config.prefix_cacheable_group_ids:
        layers: dict[tuple[int, int, int], int] = {}
        for name, spec in kv_cache_config.kv_cache_groups[group].kv_cache_specs.items():
            cache = group_kernel_blocks(caches[name], kv_cache_config.num_blocks)
            layer = cache.data_ptr(), cache.stride(0) * cache.element_size(), spec.page_size_bytes
            reach = sum(
                (n - 1) * s for n, s in zip(cache.shape[1:], cache.stride()[1:], strict=True)
            )
            if (reach + 1) * cache.element_size() > layer[2] or any(n % PAGE_GRAIN for n in layer):
                raise ConfigError(
                    f"Strata does not support the KV layout of {name}: a page must be one run of "
                    f"bytes on a {PAGE_GRAIN}-byte grid, but has {layer[2]} bytes, the shape "
                    f"{tuple(cache.shape)} and the strides {cache.stride()}."
                )
            # A layer that shares another's KV is stored once.
            places[name] = layers.setdefault(layer, len(layers))
        maps[group] = PageMap.of(list(layers))
    return maps, places


def _all_have_hooks(vllm_config: Any, names: set[str]) -> bool:
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    modules = vllm_config.compilation_config.static_forward_context
    return all(isinstance(modules.get(name), Attention | MLAAttention) for name in names)


@contextlib.contextmanager
def _shared_memory(replicas: int, size: int) -> Iterator[int]:
    """A descriptor for memory that identical ranks share. It has no name, so it cannot leak."""
    if replicas == 1 or not size:
        yield -1
        return
    import torch.distributed

    group = get_tp_group()
    own = os.memfd_create("strata-dram")
    os.fchmod(own, 0o600)
    os.ftruncate(own, size)
    paths: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(paths, f"/proc/{os.getpid()}/fd/{own}", group.cpu_group)
    with open(paths[group.rank_in_group // replicas * replicas], "r+b", 0) as shared:
        torch.distributed.barrier(group.cpu_group)
        os.close(own)
        yield shared.fileno()
