"""Every size in the benchmark. The profiles differ in nothing but these numbers."""

from dataclasses import replace

from benchmarks.serving.model import Shape
from benchmarks.serving.systems import Budget
from benchmarks.serving.workloads import (
    Burst,
    Documents,
    Replay,
    Restart,
    Restore,
    Unique,
    Workload,
)
from strata_vllm.config import GIB, MIB

_LLAMA_8B = Shape(32, 32, 8, 4096, 14336, vocabulary=128256, dtype="bfloat16")
# Next to no weights. The second has as many layers and KV bytes as Llama-3.1-8B.
_SLIM = Shape(4, 2, 2, 128, 256)
_FAT = Shape(32, 4, 4, 64, 64)


def _small() -> dict[str, Workload]:
    shared = Budget(_SLIM, max_tokens=4352, gpu=96 * MIB, dram=128 * MIB, disk=768 * MIB)
    # A trace's blocks shrink, and the peers' chunks with them. In the trace's own blocks, the GPU
    # holds 288, DRAM 512 and the disk 1,024: under half of either working set.
    chat = Budget(_SLIM, 8448, gpu=72 * MIB, dram=128 * MIB, disk=256 * MIB, chunk_tokens=32)
    agent = Budget(_SLIM, 4352, gpu=36 * MIB, dram=64 * MIB, disk=128 * MIB, chunk_tokens=32)
    fat = Budget(_FAT, 2304, gpu=320 * MIB, dram=GIB, disk=2 * GIB, model_threads=1)
    return {
        "documents": Documents(shared, 4096, clients=(1, 4), requests=12, repeats=4),
        "burst": Burst(shared, 4096, requests=8, repeats=12),
        # Just over a chunk, or the peers would store nothing.
        "unique": Unique(shared, 260, clients=8, requests=16, repeats=8, output_tokens=16),
        "chat": Replay(chat, "chat", 32, load=4, requests=300, clients=(1, 4), slices=5),
        "agent": Replay(agent, "agent", 16, load=64, requests=280, clients=(1, 4), slices=4),
        "restart": Restart(replace(shared, disk=384 * MIB), 4096, requests=48),
        "restore": Restore(fat, (2048,), repeats=21),
    }


def _tight() -> dict[str, Workload]:
    """The agent trace with half the cache: under a third of its working set.

    DRAM holds about one longest prompt, which is hard on systems that stage disk hits there.
    """
    agent = _small()["agent"]
    budget = replace(agent.budget, dram=32 * MIB, disk=64 * MIB)
    return {"agent-tight": replace(agent, budget=budget)}


def _smoke() -> dict[str, Workload]:
    """Shows that everything runs. Its figures mean nothing."""
    budget = Budget(_SLIM, max_tokens=1280, gpu=16 * MIB, dram=32 * MIB, disk=192 * MIB)
    trace = replace(budget, max_tokens=2304, gpu=20 * MIB, disk=48 * MIB, chunk_tokens=16)
    return {
        "documents": Documents(budget, 1024, clients=(1, 2), requests=4, repeats=1),
        "burst": Burst(budget, 1024, requests=4, repeats=2),
        "unique": Unique(budget, 64, clients=2, requests=4, repeats=2, output_tokens=4),
        "restore": Restore(replace(budget, dram=48 * MIB), (1024,), repeats=3),
        "chat": Replay(trace, "chat", 16, load=4, requests=40, clients=(1, 2)),
        "agent": Replay(trace, "agent", 16, load=64, requests=40, clients=(1, 2)),
        "restart": Restart(replace(budget, disk=48 * MIB), 1024, requests=6),
    }


def budget(tokens: int, gpu: int, dram: int, disk: int, chunk_tokens: int = 256) -> Budget:
    """For Llama-3.1-8B, in GiB."""
    return Budget(_LLAMA_8B, tokens + 512, gpu * GIB, dram * GIB, disk * GIB, chunk_tokens)


def _gpu_quick() -> dict[str, Workload]:
    """A few minutes for each system, on a drive with 50 GiB free."""
    shared = budget(16384, 9, 10, 45)
    return {
        "documents-16k": Documents(shared, 16384, clients=(1, 4), requests=10, repeats=2),
        "burst": Burst(shared, 16384, requests=16, repeats=4),
        "unique": Unique(shared, 512, clients=32, requests=64, repeats=3, output_tokens=64),
        "restore": Restore(budget(32768, 6, 16, 8), (8192, 32768), repeats=5),
    }


def _gpu() -> dict[str, Workload]:
    """The GPU's pool is cut down with the rest, so that a working set fills in minutes."""
    short, medium = budget(8192, 6, 10, 50), budget(32768, 9, 11, 52)
    long = budget(131072, 34, 40, 200)
    clients = (1, 2, 4, 8)
    return {
        "documents-8k": Documents(short, 8192, clients, requests=32, repeats=2),
        "unique": Unique(short, 512, clients=32, requests=128, repeats=5, output_tokens=128),
        "documents-32k": Documents(medium, 32768, clients, requests=12, repeats=2),
        "burst": Burst(medium, 32768, requests=16, repeats=5),
        "documents-128k": Documents(long, 131072, (1, 2), requests=5, repeats=2),
        "chat": Replay(budget(131072, 18, 32, 52), "chat", 512, 4, 300, (1, 2, 4), 16),
        "agent": Replay(budget(32768, 5, 8, 16, 128), "agent", 128, 64, 300, (1, 2, 4), 16),
        "restart": Restart(budget(16384, 6, 10, 32), 16384, requests=32),
        "restore": Restore(budget(131072, 18, 48, 40), (8192, 32768, 131072), repeats=7),
    }


PROFILES = {
    "small": _small(),
    "tight": _tight(),
    "gpu": _gpu(),
    "gpu-quick": _gpu_quick(),
    "smoke": _smoke(),
}
