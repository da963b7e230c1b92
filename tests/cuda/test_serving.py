"""`vllm serve` restores a prompt by every route of the CUDA code."""

from pathlib import Path

import pytest

from harness import Server, agree, on_stand_in
from harness.models import prompt
from harness.strata import count, settle, strata
from strata_vllm.storage import gds

pytestmark = pytest.mark.cuda

PROMPT, STORED = prompt(387), 384
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def plain(llama):
    with Server(llama) as server:
        return server.complete(PROMPT, 4)


def cuda_server(model, config, args, scratch):
    if not on_stand_in():
        return Server(model, config, args)
    # Not the checkout itself, whose `triton_kernels` would hide vLLM's.
    (scratch / "tests").symlink_to(TESTS)
    return Server(
        model,
        config | {"kv_connector_module_path": "stand_in_engine"},
        [*args, "--worker-cls", "stand_in_engine.StandInWorker"],
        {"PYTHONPATH": f"{TESTS / 'stand_in/serving'}:{scratch}"},
    )


@pytest.mark.parametrize(
    ("io", "layerwise", "block_tokens"),
    [("posix", "always", 16), ("posix", "never", 64), ("gds", "always", 64), ("gds", "never", 16)],
)
def test_restores_from_dram_and_from_disk(llama, plain, tmp_path, io, layerwise, block_tokens):
    if io == "gds" and not on_stand_in() and (refusal := gds.probe(str(tmp_path), 0)):
        pytest.skip(f"this host has no GPUDirect Storage: {refusal}")
    config = strata(dram_size="64MiB", disk_path=tmp_path / "kv", io=io, layerwise=layerwise)
    args = ["--enable-sleep-mode", "--block-size", block_tokens]
    with cuda_server(llama, config, args, tmp_path) as server:
        assert agree(server.complete(PROMPT, 4), plain)
        for tier in ("dram", "disk"):
            settle(server)
            # Waking finds the GPU's blocks wiped, and DRAM too if the connector was reset.
            server.post("/sleep", level=1, reset_connector=tier == "disk")
            server.post("/wake_up")
            assert agree(server.complete(PROMPT, 4), plain)
            assert count(server, "hit_tokens", tier=tier) == STORED
        assert count(server, "errors") == 0
        assert (count(server, "stall_seconds") > 0) == (layerwise == "always")
        assert ("by GPUDirect Storage" in server.log) == (io == "gds")
        if on_stand_in():
            (driver,) = server.post("/collective_rpc", {"method": "driver_counts"})["results"]
            assert driver["launches"] and driver["batches"]
            assert bool(driver["registered_transfers"]) == (io == "gds")
            assert (driver["bounced_transfers"], driver["contexts"]) == (0, [1])
    assert "Exception ignored" not in server.log
