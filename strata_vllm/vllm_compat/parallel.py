"""How many engines and ranks share Strata's DRAM budget and a machine's memory."""

import os
from typing import Any

from vllm import envs

_LOCAL_ENGINES = "STRATA_LOCAL_ENGINES"
_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def export_local_engines(parallel: Any) -> None:
    """Passes the number of data-parallel engines on this machine down to their processes.

    For a dense model, vLLM gives each engine a config that says it is the only one.
    """
    os.environ[_LOCAL_ENGINES] = str(parallel.data_parallel_size_local)
    os.environ[_COPIED_TO_RAY] = f"{os.environ.get(_COPIED_TO_RAY, '')},{_LOCAL_ENGINES}"


def max_engines(parallel: Any) -> int:
    """The most engines that the server can have. vLLM sets this field without elastic EP too."""
    return parallel.elastic_ep_max_dp_size


def max_local_ranks(parallel: Any) -> int:
    """The most ranks that can share this machine's memory, over all of the server's engines."""
    engines = int(os.environ.get(_LOCAL_ENGINES, parallel.data_parallel_size_local))
    if parallel.data_parallel_backend == "ray" and (
        parallel.enable_elastic_ep or envs.VLLM_RAY_DP_PACK_STRATEGY == "fill"
    ):
        engines = max_engines(parallel)
    ranks = max(engines, 1) * parallel.local_world_size
    if parallel.use_ray:  # vLLM counts all of an engine's ranks as local, wherever Ray puts them
        return min(ranks, int(_ray_node_gpus() / envs.VLLM_RAY_PER_WORKER_GPUS))
    return ranks


def _ray_node_gpus() -> float:
    import ray

    own = ray.get_runtime_context().get_node_id()
    return next(node["Resources"]["GPU"] for node in ray.nodes() if node["NodeID"] == own)
