"""An erasure at any moment leaves nothing of earlier requests: no tier, stop or restart has it."""

import math
import random

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from harness.models import prompt
from strata_vllm.storage.folder import Folder
from tests.simulation.engine import Setup
from tests.simulation.world import open_world, random_setup

DOCUMENT, STORED = prompt(161), 160


def clear(world, before=math.inf, finish=True, drives=slice(None)):
    folders = [Folder(root) for root in sorted(world.root.iterdir())[drives]]
    for folder in folders:
        folder.start_erasure(b"operator", before=before)
    for folder in folders if finish else ():
        folder.finish_erasures()


def cached_tokens(world, tokens):
    """From the GPU and from Strata, for a request that stores nothing."""
    before = world.engine.computed_tokens
    private = {"extra_args": {"kv_transfer_params": {"max_offload_tokens": 0}}}
    request = world.ask(tokens, **private)
    world.engine.run()
    assert world.answered(request)
    return len(tokens) - (world.engine.computed_tokens - before)


def interrupted_traffic(world):
    """Returns prompts that differ from the first token on, with some requests still under way."""
    rng = world.rng
    prompts = [prompt(rng.randint(40, 190), seed) for seed in range(3)]
    for _ in range(rng.randint(1, 6)):
        request = world.ask(rng.choice(prompts), rng.choice((1, 3, 20)))
        for _ in range(rng.choice((0, 1, 2, 4, 30))):
            world.engine.step()
        if rng.random() < 0.1:
            world.engine.scheduler.finish_requests(
                request.request_id, RequestStatus.FINISHED_ABORTED
            )
        if rng.random() < 0.3:
            world.engine.scheduler.reset_prefix_cache()
    return prompts


@pytest.mark.parametrize("how", ["clear", "interrupted clear", "reset_external"])
def test_nothing_comes_back(llama, how):
    had_files = 0
    for seed in range(120):
        setup = random_setup(random.Random(seed))
        setup.disk_bytes, setup.replicas = setup.disk_bytes or 2_000_000, 1
        with open_world(llama, setup, seed) as world:
            prompts = interrupted_traffic(world)
            had_files += bool(world.disk.files())
            if how == "reset_external":
                world.engine.scheduler.reset_prefix_cache(reset_connector=True)
            else:
                clear(world, finish=how == "clear")
            if seed % 3 == 0:  # a stop, before the news can have arrived
                world.engine.begin_shutdown()
            world.idle_for(2)
            world.engine.check_idle()
            if seed % 2:
                world.restart()
            assert [max(0, cached_tokens(world, tokens)) for tokens in prompts] == [0, 0, 0]
            assert not world.disk.files()
            assert not world.count("errors", "write_error")
    assert had_files > 40


@pytest.fixture
def world(llama):
    with open_world(llama, Setup(gpu_blocks=256, slots=256, disk_bytes=50_000_000, drives=2)) as w:
        w.serve(DOCUMENT)
        yield w


@pytest.mark.parametrize("how", ["clear", "reset_external"])
def test_what_is_sent_afterwards_is_stored_again(world, how):
    if how == "clear":
        clear(world)
        world.idle_for(2)
    else:
        world.engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert world.serve(DOCUMENT) == {}
    world.idle_for(2)
    assert world.serve(DOCUMENT) == {"dram": STORED}
    world.restart()
    assert world.serve(DOCUMENT) == {"disk": STORED}


def test_blocks_that_a_load_is_copying_are_erased_too(start):
    world = start(layerwise="never")
    world.serve(DOCUMENT)
    world.engine.scheduler.reset_prefix_cache()
    request = world.ask(DOCUMENT)
    world.step_until(lambda: request.num_computed_tokens)
    clear(world, finish=False)
    world.runtime.sleep(1)  # so that one report has the erasure, its files and the load's end
    world.idle_for(2)
    assert world.serve(DOCUMENT) == {}


def test_an_erasure_by_age_keeps_what_was_used_since(world):
    world.idle_for(100)
    world.serve(recent := prompt(161, 1))
    clear(world, before=world.runtime.now - 50)
    world.idle_for(2)
    assert cached_tokens(world, DOCUMENT) == 0
    assert world.serve(recent) == {"dram": STORED}
    world.restart()
    assert (world.serve(recent), world.serve(DOCUMENT)) == ({"disk": STORED}, {})


def test_a_drive_that_was_not_cleared_keeps_its_files(world):
    world.serve(other := prompt(161, 1))
    clear(world, drives=slice(1))
    world.idle_for(2)
    hits = [cached_tokens(world, tokens) for tokens in (DOCUMENT, other)]
    assert sorted(hits) == [0, STORED]


@pytest.mark.parametrize("how", ["clear", "reset_external"])
def test_a_request_that_was_queued_in_a_pause_is_erased_too(world, how):
    scheduler, queued = world.engine.scheduler, prompt(161, 1)
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    request = world.ask(queued)
    if how == "clear":
        clear(world)
    else:
        scheduler.reset_prefix_cache(reset_connector=True)
    world.idle_for(2)
    scheduler.set_pause_state(PauseState.UNPAUSED)
    world.idle_for(2)
    assert world.answered(request)
    assert cached_tokens(world, queued) == 0
