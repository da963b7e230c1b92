"""The systems under test: their settings, and what a reader must know to judge their figures."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from benchmarks import peers
from benchmarks.serving.host import folder_bytes
from benchmarks.serving.lmcache_server import lmcache_server, lmcache_version
from benchmarks.serving.model import Shape
from harness import has_gpu
from strata_vllm.config import GIB, MIB


@dataclass(frozen=True)
class Budget:
    """What every system gets. Sizes are bytes."""

    model: Shape
    max_tokens: int
    gpu: int
    dram: int
    disk: int
    # The unit in which the peers store. vLLM's blocks are made no larger.
    chunk_tokens: int = 256
    # For the CPU engine. With one, the connector has a core of its own, as it has beside a GPU.
    model_threads: int | None = None


@dataclass(frozen=True)
class Launch:
    kv_transfer_config: dict[str, Any] | None = None
    env: dict[str, str] = field(default_factory=dict)
    # The settings in full, for the report.
    settings: object = None
    # A process beside vLLM whose disk traffic counts too.
    helper_pid: int | None = None


class System:
    """Plain vLLM, with its prefix cache and no connector."""

    caches: ClassVar = False
    is_peer: ClassVar = False
    # Set for a system that has this much GPU memory whatever the budget, and is never emptied.
    lasting_gpu_bytes: ClassVar[int | None] = None
    # Whether vLLM's `reset_external` empties DRAM and leaves the disk.
    reset_keeps_disk: ClassVar = True

    def __init__(self, label: str, overrides: dict[str, Any], packages: Path) -> None:
        self.label, self._overrides, self._packages = label, overrides, packages

    @contextlib.contextmanager
    def launch(self, budget: Budget, disk: Path) -> Iterator[Launch]:
        yield Launch()

    def check(self, log: str) -> None:
        """Raises if the server's log shows that the comparison would be unfair."""

    def notes(self) -> list[str]:
        return []


class Unbounded(System):
    """The limit for any connector: every reuse is a GPU hit."""

    lasting_gpu_bytes = 2 * GIB

    def notes(self) -> list[str]:
        return [
            "plain vLLM with a pool that holds a small profile's whole working set, and is never "
            "reset or restarted: what a cache of no limit and no cost would reach"
        ]


class Strata(System):
    caches = True
    reset_keeps_disk = False

    @contextlib.contextmanager
    def launch(self, budget: Budget, disk: Path) -> Iterator[Launch]:
        settings = {"dram_size": budget.dram, "disk_path": str(disk), "disk_size": budget.disk}
        settings |= self._overrides
        yield Launch(_config("StrataConnector", settings), settings=settings)

    def notes(self) -> list[str]:
        return [
            "checks a checksum on every page from disk, which neither peer does",
            "what it read ahead while a request queued counts as a DRAM hit: see read_mib",
        ]


class Offloader(System):
    caches = is_peer = True

    @contextlib.contextmanager
    def launch(self, budget: Budget, disk: Path) -> Iterator[Launch]:
        files = {"type": "BoundedFiles", "module_path": "bounded_files", "root_dir": str(disk)}
        files |= {"capacity_bytes": budget.disk, "n_read_threads": 16, "n_write_threads": 16}
        settings = {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": budget.dram,
            "block_size": budget.chunk_tokens,
            "eviction_policy": "lru",
            "offload_prompt_only": False,
            # Hits up to this size skip a round through the scheduler, and hold up the step.
            "sync_load_budget_bytes": GIB,
            "secondary_tiers": [files],
        }
        _override(self._overrides, settings, files)
        config = _config("OffloadingConnector", settings, "shimmed_offloader")
        yield Launch(config, peers.python_path(), settings)

    def check(self, log: str) -> None:
        if "O_DIRECT is not supported" in log:
            raise RuntimeError("the disk refuses O_DIRECT, so the page cache would serve hits")

    def notes(self) -> list[str]:
        notes = [
            "shim: its disk tier has no limit, so this benchmark adds one (LRU, tails first, on "
            "a thread of its own; after a restart, in order of writing). Reads and writes are "
            "vLLM's own, with O_DIRECT",
            "a disk hit passes through its DRAM tier, so that must have room for it",
        ]
        if not has_gpu():
            notes.append(
                "shim and handicap: it has no copy engine for a CPU, so DRAM copies are this "
                "benchmark's memmove, one a page, on the engine's thread"
            )
        return notes


class LMCache(System):
    caches = is_peer = True

    @contextlib.contextmanager
    def launch(self, budget: Budget, disk: Path) -> Iterator[Launch]:
        eviction = {"eviction_policy": "LRU", "trigger_watermark": 0.98, "eviction_ratio": 0.1}
        files = {
            "type": "fs_native",
            "base_path": str(disk),
            "use_odirect": True,
            "num_workers": 4,
            "num_read_workers": 32,
            "read_max_bytes_in_flight": 96 * MIB,
            # It neither counts nor evicts the files of an earlier run.
            "max_capacity_gb": max(MIB, budget.disk - folder_bytes(disk)) / GIB,
            "eviction": eviction,
        }
        flags = {
            "l1-size-gb": budget.dram / GIB,
            "no-l1-use-lazy": True,
            "chunk-size": budget.chunk_tokens,
            "max-workers": 8 if has_gpu() else 2,
            "eviction-policy": "LRU",
            # With the default 0.8, and disk hits retained, documents of a quarter of DRAM found
            # no room and none of them hit. With half of DRAM kept free, all did.
            "eviction-trigger-watermark": 0.5,
            "eviction-ratio": 0.3,
            "l2-prefetch-policy": "default",
            # Where that half would only repeat the GPU's pool, it is worth more as free room.
            "l2-store-policy": "default" if budget.dram / 2 > budget.gpu else "skip_l1",
            "disable-observability": True,
            "l2-adapter": files,
        }
        extra = {"lmcache.mp.eager_prefetch": True, "lmcache.mp.save_decode_cache": True}
        extra["lmcache.mp.lazy_offload"] = False
        _override(self._overrides, flags, files, eviction, extra)
        env = peers.python_path(self._packages) | {
            "LMCACHE_TRACK_USAGE": "false",
            "DO_NOT_TRACK": "1",
            "LMCACHE_LOG_LEVEL": "WARNING",
            "LMCACHE_MP_TRANSFER_MODE": "lmcache_driven",
        }
        with lmcache_server(flags, env) as (pid, port):
            address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
            config = _config("LMCacheMPConnector", extra | address, "shimmed_lmcache")
            yield Launch(config, env, flags | extra, pid)

    def check(self, log: str) -> None:
        if has_gpu() and "stays on the torch" in log:
            raise RuntimeError("LMCache's CUDA kernels did not load: build them for this torch")

    def notes(self) -> list[str]:
        notes = [
            f"version {lmcache_version(self._packages)} in server mode, on vLLM's versions of the "
            "libraries that both need, as their pins contradict",
            "shim: puts back three names that vLLM 0.36.0 has dropped",
            "stores and disk hits pass through its DRAM tier, and are dropped if that is full. "
            "It evicts once a second and not on demand, so half of DRAM is kept free, or all of "
            "it under skip_l1",
            "it stages a request's whole stored prefix, even the part that the GPU holds",
            "its disk limit counts only what the running process wrote, so after a restart it is "
            "given what is left of the budget. It is enforced once a second: see on_disk_mib",
            "it does not tell vLLM which tier served, so the split is taken from the bytes read",
        ]
        if not has_gpu():
            notes.append(
                "shim and handicap: on a CPU it copies with its torch fallback, not its CUDA "
                "kernels, and the shim undoes a permutation of vLLM's KV tensors"
            )
        return notes


SYSTEMS = {
    "vllm": System,
    "strata": Strata,
    "lmcache": LMCache,
    "offloader": Offloader,
    "unbounded": Unbounded,
}


def parse_system(label: str, packages: Path) -> System:
    """From a name, or a name and changed settings: `strata:placement=flat,coalesce=false`."""
    name, _, changes = label.partition(":")
    if name not in SYSTEMS:
        raise ValueError(f"no system {name!r}: choose from {', '.join(SYSTEMS)}")
    overrides = {}
    for change in filter(None, changes.split(",")):
        key, _, value = change.partition("=")
        try:
            overrides[key] = json.loads(value)
        except ValueError:
            overrides[key] = value
    return SYSTEMS[name](label, overrides, packages)


def _override(overrides: dict[str, Any], *groups: dict[str, Any]) -> None:
    """Changes each setting in the group that has it. New ones go to the first."""
    for key, value in overrides.items():
        next((group for group in groups if key in group), groups[0])[key] = value


def _config(connector: str, extra: dict[str, Any], module: str | None = None) -> dict[str, Any]:
    return {
        "kv_connector": connector,
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
        # Strata sets this for itself. Under vLLM's default, a peer's failed load fails a request.
        "kv_load_failure_policy": "recompute",
    }
