"""Loads whose head a helper computes, in chunks of random length."""

import os
from collections import Counter
from dataclasses import replace

import pytest
from vllm.v1.request import RequestStatus

from harness.models import prompt
from strata_vllm.scheduler.split import Splitter
from strata_vllm.vllm_compat.block_pool import VllmPool
from tests.simulation.conftest import DOCUMENT, STORED
from tests.simulation.engine import Setup
from tests.simulation.faulty_disk import HUNG, SLOW
from tests.simulation.model import SHAPES
from tests.simulation.world import SCHEDULES_PER_SEED, run_seed

# Every hit comes from disk, in the background, and the pool has room for a helper.
SPLITTING = Setup(
    gpu_blocks=128,
    slots=0,
    disk_bytes=4_000_000,
    step_tokens=128,
    layerwise="never",
    token_s=1e-5,
    splits_at_random=True,
)
SEEDS = int(os.environ.get("STRATA_SPLIT_SCHEDULES", "400")) // SCHEDULES_PER_SEED // len(SHAPES)
VARIANTS = [
    {},
    {"ranks": 2, "policy": "priority", "gpu_blocks": 40},
    {"slots": 8, "layerwise": "auto", "running_resets": True},
    {"overlap": False, "drives": 2, "disk_bytes": 900_000},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_no_split_gives_a_wrong_page_a_hang_or_a_leak(llama, shape):
    setups = (replace(SPLITTING, shape=shape, **VARIANTS[n % len(VARIANTS)]) for n in range(SEEDS))
    seen = sum((run_seed(llama, seed, setup) for seed, setup in enumerate(setups)), Counter())
    assert seen["split_tokens", ""]


@pytest.fixture
def splitting(on_disk):
    """The document is on a slow disk."""

    def splitting(**setup):
        world = on_disk(
            shape="mla_with_indexer",
            slots=0,
            step_tokens=128,
            layerwise="never",
            token_s=1e-5,
            **setup,
        )
        world.disk.fault = SLOW
        assert world.serve(DOCUMENT) == {"disk": STORED}
        world.split_at_random()
        assert world.engine.scheduler.reset_prefix_cache()
        return world

    return splitting


def ask_until_split(world):
    request = world.ask(DOCUMENT, 3)
    world.step_until(lambda: world.count("split_tokens"))
    return request


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_dropped_reads_are_not_made(splitting, prefix_caching):
    world = splitting(prefix_caching=prefix_caching)
    whole = world.count("bytes", "disk_read")
    world.engine.wait_for(ask_until_split(world))
    assert world.count("bytes", "disk_read") - whole < whole


def test_a_split_hit_is_whole_in_the_gpu_s_cache(splitting):
    world = splitting()
    world.engine.wait_for(ask_until_split(world))
    computed, loaded = world.engine.computed_tokens, world.count("hit_tokens", "disk")
    world.engine.wait_for(world.ask(DOCUMENT))
    assert (world.engine.computed_tokens, world.count("hit_tokens", "disk")) == (
        computed + 1,
        loaded,
    )


def test_the_helper_s_work_outlasts_a_drive_that_hangs(splitting):
    world = splitting()
    world.disk.fault, before = HUNG, world.engine.computed_tokens
    request = ask_until_split(world)
    world.engine.wait_for(request)
    assert request.has_failed_kv_load
    assert world.engine.computed_tokens - before == len(DOCUMENT) + 2


def test_an_abort_ends_the_helper(splitting):
    world = splitting()
    world.engine.abort(ask_until_split(world))
    world.run()
    world.engine.check_idle()


def test_a_helper_leaves_nothing_of_an_erased_prompt(splitting):
    world = splitting()
    request = ask_until_split(world)
    world.engine.scheduler.reset_connector_cache()
    world.engine.wait_for(request)
    world.run()
    before = world.engine.computed_tokens
    world.engine.wait_for(world.ask(DOCUMENT))
    assert world.engine.computed_tokens - before == len(DOCUMENT)


def test_an_abort_leaves_no_helper_to_refuse_a_reset_or_to_report(splitting):
    world = splitting()
    request, scheduler = ask_until_split(world), world.engine.scheduler
    assert scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED) == [request]
    world.run()
    assert scheduler.reset_prefix_cache()
    request = world.ask(DOCUMENT)
    world.step_until(lambda: scheduler.running)
    world.engine.abort(request)
    assert not scheduler.has_unfinished_requests()
    assert scheduler.reset_prefix_cache()


@pytest.mark.parametrize("shape", ["window", "mamba"])
def test_a_model_with_no_full_attention_loads_with_no_helper(on_disk, monkeypatch, shape):
    monkeypatch.setitem(SHAPES, "alone", SHAPES[shape][1:])
    world = on_disk(shape="alone", slots=0, layerwise="never", splits_at_random=True)
    world.disk.fault = SLOW
    assert world.serve(DOCUMENT) == {"disk": STORED}


def test_a_helper_that_finds_no_blocks_holds_up_nobody(splitting, monkeypatch):
    world = splitting()
    monkeypatch.setattr(Splitter, "_spare_blocks", lambda *_: 1000)
    pool = world.engine.pool
    world.engine.taken_blocks = pool.get_new_blocks(pool.get_num_free_blocks() - 25)
    hit = world.ask(DOCUMENT)
    world.step_until(lambda: len(world.engine.scheduler.requests) > 1)
    assert world.engine.wait_for(world.ask(prompt(10, 5))) < SLOW.delay_s / 2
    world.engine.wait_for(hit)


def test_a_helper_goes_after_requests_that_were_admitted_later(splitting):
    world = splitting()
    scheduler = world.engine.scheduler
    world.ask(DOCUMENT)
    world.step_until(lambda: scheduler.running)
    later = world.ask(prompt(10, 5), 30)
    world.step_until(lambda: later.num_computed_tokens > 10)
    assert [request is later for request in scheduler.running] == [True, False]


def test_the_setting_turns_helpers_off(splitting):
    world = splitting(split_loads=False)
    before = world.engine.computed_tokens
    assert world.serve(DOCUMENT) == {"disk": STORED}
    assert world.engine.computed_tokens - before == 1


def test_a_request_that_does_not_get_the_helper_s_blocks_is_caught(splitting, monkeypatch):
    world = splitting()
    monkeypatch.setattr(VllmPool, "replace", lambda *_: None)
    for layer in world.engine.runners[0].pages.layers:
        layer.kv[:] = 0
    with pytest.raises(AssertionError, match="wrong KV"):
        world.engine.wait_for(ask_until_split(world))


def test_a_helper_that_is_trusted_one_block_too_far_is_caught(llama, monkeypatch):
    scheduled = Splitter.on_scheduled
    monkeypatch.setattr(Splitter, "on_scheduled", lambda *a: scheduled(a[0], a[1] + 16, a[2]))
    with pytest.raises(AssertionError, match=r"wrong KV|leak"):
        for seed in range(100):
            run_seed(llama, seed, SPLITTING)
