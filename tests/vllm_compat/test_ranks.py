"""Which ranks share the budget and a machine's memory, in set-ups that take several machines."""

from types import SimpleNamespace

import pytest

from strata_vllm.config import GIB, Settings
from strata_vllm.storage import memory
from strata_vllm.vllm_compat import parallel as counts
from strata_vllm.vllm_compat import worker

USUAL = {
    "use_ray": False,
    "data_parallel_backend": "mp",
    "enable_elastic_ep": False,
    "elastic_ep_max_dp_size": 3,
    "data_parallel_size_local": 1,
    "local_world_size": 2,
}
ON_RAY = {"use_ray": True, "data_parallel_backend": "ray"}


@pytest.mark.parametrize(
    ("parallel", "strategy", "ranks"),
    [
        ({}, "fill", 2),
        ({"data_parallel_size_local": 3}, "strict", 6),
        ({"use_ray": True, "local_world_size": 16}, "strict", 8),
        (ON_RAY, "strict", 2),
        (ON_RAY, "fill", 6),
        (ON_RAY | {"enable_elastic_ep": True}, "strict", 6),
        (ON_RAY | {"enable_elastic_ep": True, "elastic_ep_max_dp_size": 32}, "strict", 8),
    ],
)
def test_the_ranks_on_a_machine_of_eight_gpus(monkeypatch, parallel, strategy, ranks):
    monkeypatch.setattr(counts, "_ray_node_gpus", lambda: 8.0)
    monkeypatch.setenv("VLLM_RAY_DP_PACK_STRATEGY", strategy)
    monkeypatch.delenv("STRATA_LOCAL_ENGINES", raising=False)
    assert counts.max_local_ranks(SimpleNamespace(**USUAL | parallel)) == ranks


def test_identical_ranks_agree_on_their_pool_though_each_finds_other_memory_free(monkeypatch):
    parallel = SimpleNamespace(**USUAL, world_size=2)

    def size(free, peer=None):
        monkeypatch.setattr(memory, "container_memory", lambda: (1024 * GIB, free))
        monkeypatch.setattr(worker, "_all_gather", lambda own: [own, peer or own])
        return worker.dram_pool_bytes(Settings(), parallel, identical_ranks=2)

    early, late = size(8 * GIB), size(7 * GIB)
    assert early > late
    assert size(8 * GIB, peer=late) == size(7 * GIB, peer=early) == late
