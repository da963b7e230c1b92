"""vLLM takes back work that it has scheduled. The simulation fails if any of it is read."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from vllm.v1.request import RequestStatus

from harness.models import prompt
from tests.simulation.engine import Setup
from tests.simulation.faulty_disk import SLOW
from tests.simulation.model import SHAPES
from tests.simulation.world import open_world, random_setup, run_seed

DISK = 50_000_000
DOCUMENT = prompt(321)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_request_is_preempted_out_of_the_step_that_scheduled_it(llama, shape):
    taken_back = 0
    for gpu_blocks in range(29, 33) if len(SHAPES[shape]) == 1 else range(33, 49):
        # Extents are long, since vLLM preempts nobody while a save is about to free blocks.
        setup = Setup(shape, gpu_blocks=gpu_blocks, slots=512, disk_bytes=DISK, policy="priority")
        setup.overlap, setup.step_tokens, setup.chunk_tokens = False, 128, 64
        with open_world(llama, setup) as world:
            world.run()
            world.ask(DOCUMENT, priority=1)
            world.engine.step()
            world.ask(prompt(200, 1))
            world.engine.run()
            taken_back += world.engine.taken_back
            world.restart()
            assert world.serve(DOCUMENT) == {"disk": 320}
    assert taken_back


@pytest.mark.parametrize("steps", [0, 1, 2, 3])
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("policy", ["abort", "recompute"])
def test_the_engine_outlives_a_failed_step(llama, monkeypatch, policy, overlap, steps):
    setup = Setup(disk_bytes=DISK, step_tokens=96, overlap=overlap, fault_tolerance=True)
    with open_world(llama, setup) as world:
        config = world.engine.scheduler.parallel_config.fault_tolerance_config
        monkeypatch.setattr(config, "request_failure_policy", policy)
        world.run()
        request = world.ask(DOCUMENT, 4)
        for _ in range(steps):
            world.engine.step()
        world.engine.fail_step()
        world.engine.run()
        assert world.answered(request) == (policy == "recompute")
        assert world.count("dropped_blocks", "failed_step")
        world.engine.check_idle()
        world.serve(DOCUMENT)
        world.restart()
        assert world.serve(DOCUMENT) == {"disk": 320}


def test_a_state_that_a_cancelled_load_never_brought_is_not_cached(llama):
    with open_world(llama, Setup("mamba", slots=0, disk_bytes=DISK)) as world:
        engine, scheduler = world.engine, world.engine.scheduler
        first = world.ask(prompt(100), 30)
        engine.run()
        # Preempted after it has caught up, a twin loads the state that the first one ended on.
        twin = world.ask(prompt(100), 60)
        world.step_until(lambda: twin.num_tokens == first.num_tokens)
        scheduler.running.remove(twin)
        scheduler._preempt_request(twin, 0, drop_stale_output=True)
        pool = scheduler.kv_cache_manager.block_pool
        pool.evict_blocks(set(range(len(pool.blocks))))
        world.disk.fault = SLOW
        world.step_until(lambda: twin.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        assert twin.num_computed_tokens == 128
        scheduler.finish_requests(twin.request_id, RequestStatus.FINISHED_ABORTED)
        engine.run()
        assert pool.get_cached_block(twin.block_hashes[7], [1]) is None


@pytest.mark.parametrize("shape", SHAPES)
def test_random_schedules_with_failed_steps(llama, shape):
    setup = Setup(shape, ranks=2, disk_bytes=DISK, step_tokens=64, fault_tolerance=True)
    seen = sum((run_seed(llama, seed, setup) for seed in range(2)), Counter())
    assert seen["dropped_blocks", "failed_step"]


def test_random_schedules_with_resets_of_running_requests(llama):
    seen = Counter()
    for seed in range(24):
        setup = replace(random_setup(random.Random(seed)), running_resets=True)
        seen += run_seed(llama, seed, setup)
    assert seen["reset", "RUNNING"] and seen["reset", "WAITING_FOR_REMOTE_KVS"]


def test_a_reset_discards_a_load_whose_request_has_found_no_room_to_run(llama):
    with open_world(llama, Setup(gpu_blocks=32, layerwise="never")) as world:
        world.serve(DOCUMENT)
        world.engine.scheduler.reset_prefix_cache()
        request, pool = world.ask(DOCUMENT), world.engine.scheduler.kv_cache_manager.block_pool
        world.step_until(lambda: request.num_computed_tokens)
        assert not world.engine.scheduler.reset_prefix_cache()
        world.engine.taken_blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        world.step_until(lambda: request.status == RequestStatus.WAITING)
        world.engine.reset_running_requests()
        pool.free_blocks(world.engine.taken_blocks)
        world.engine.taken_blocks = []
        world.engine.run()
        assert world.answered(request)
        assert world.engine.computed_tokens == 2 * len(DOCUMENT)
        world.engine.check_idle()


def test_a_failed_load_does_not_wait_ahead_of_the_one_whose_blocks_it_needs(llama):
    """Computing a window hybrid's prompt takes more blocks than loading it does."""
    setup = Setup("window", gpu_blocks=34, slots=0, disk_bytes=DISK, step_tokens=64, max_requests=1)
    with open_world(llama, setup) as world:
        world.serve(prompt(171, 1))
        damaged = world.disk.files()
        world.serve(prompt(177, 2))
        world.restart()
        for path in damaged:
            path.write_bytes(path.read_bytes()[:4096])
        # While the batch is full, the second load starts and the first keeps its place.
        running = world.ask(prompt(1), 14)
        world.step_until(lambda: running.num_computed_tokens)
        requests = [world.ask(prompt(171, 1)), world.ask(prompt(177, 2))]
        world.engine.run()
        assert [request.has_failed_kv_load for request in requests] == [True, False]
        assert all(map(world.answered, requests))
        world.engine.check_idle()
