"""A drive that is slow, frozen or briefly failing loses no file, and holds nobody up for long."""

import errno

import pytest

from harness.models import prompt
from tests.simulation.conftest import DOCUMENT, PARKED, STORED
from tests.simulation.faulty_disk import FAILING, TRANSFERS, Fault

# No call takes long enough to count as a hang, yet a document of many files takes minutes.
CRAWLING = Fault(TRANSFERS, delay_s=8)
# A load has 14 s before any prefill is timed. Waiting engines here step only once a second.
LOAD_DEADLINE_S = 17


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("drives", [1, 2])
def test_a_frozen_drive_loses_no_file_of_a_window_hybrid(start, drives, ranks):
    world = start(shape="window", slots=32, drives=drives, ranks=ranks)
    documents = [prompt(161, seed) for seed in range(30)]
    for document in documents:
        world.serve(document)
    files = world.disk.files()

    world.disk.freeze(12)
    assert world.serve(documents[0]) == {}
    world.recover()

    assert len(set(files) - set(world.disk.files())) == 0
    assert [sum(world.serve(document).values()) for document in documents] == [160] * 30


@pytest.mark.parametrize("call", ["open", "header", "read"])
@pytest.mark.parametrize("error", ["EMFILE", "ESTALE", "EIO"])
def test_a_passing_error_in_a_load_loses_no_file(on_disk, error, call):
    world = on_disk(slots=0)
    files = world.disk.files()
    world.disk.fault = Fault((call,), error=getattr(errno, error))
    assert [world.serve(DOCUMENT) for _ in range(4)] == [{}] * 4
    world.recover()
    assert not world.disk.lost
    assert world.disk.files() == files
    assert world.serve(DOCUMENT) == {"disk": STORED}


def test_a_failed_write_of_a_prefix_does_not_lose_the_files_that_follow_it(start):
    world = start(slots=32, token_s=0.5)
    world.disk.fault = FAILING
    world.ask(prompt(33), 200)
    world.step_until(lambda: world.count("errors", "write_error"))
    world.disk.fault = None
    world.run()
    assert (files := world.disk.files())
    world.disk.fault = FAILING
    for seed in range(1, 4):  # more than DRAM holds
        world.serve(prompt(321, seed))
    world.recover()
    assert set(files) <= set(world.disk.files())


def test_a_lack_of_descriptors_leaves_the_drive_in_use(on_disk):
    world = on_disk(slots=0)
    world.disk.fault = Fault(("open", "list"), error=errno.EMFILE)
    assert [world.serve(DOCUMENT) for _ in range(5)] == [{}] * 5
    world.disk.fault = None
    assert world.serve(DOCUMENT) == {"disk": STORED}


def test_one_stale_file_leaves_the_drive_in_use(on_disk):
    world = on_disk(slots=0)
    (stale,) = world.disk.files()
    world.serve(other := prompt(321, 1))
    world.disk.fault = Fault(("open", "header", "read"), error=errno.ESTALE, path=stale)
    for _ in range(5):
        world.serve(DOCUMENT)
    assert world.count("errors", "read_error")
    assert world.serve(other) == {"disk": STORED}


@pytest.mark.parametrize("call", ["open", "list", "header"])
@pytest.mark.parametrize("error", ["EMFILE", "ESTALE", "EIO"])
def test_files_that_the_start_scan_could_not_read_are_found_later(on_disk, error, call):
    world = on_disk()
    world.disk.fault = Fault((call,), error=getattr(errno, error))
    world.restart()
    world.idle_for(1)
    world.recover()
    assert world.serve(DOCUMENT) == {"disk": STORED}


@pytest.mark.parametrize("slots", [0, 16])
def test_slow_writes_do_not_hold_up_cold_prompts(start, slots):
    """The GPU holds two of these prompts, so the third needs blocks that writes would pin."""
    world = start(gpu_blocks=64, slots=slots)
    world.disk.fault = Fault(TRANSFERS, delay_s=4)
    seconds = [world.engine.wait_for(world.ask(prompt(401, seed))) for seed in range(6)]
    assert max(seconds) < 6


def test_a_prompt_that_needs_the_whole_gpu_does_not_wait_out_slow_writes(start):
    world = start(gpu_blocks=32, slots=16)
    world.disk.fault = CRAWLING
    seconds = [world.engine.wait_for(world.ask(prompt(490, seed))) for seed in range(3)]
    assert max(seconds) < LOAD_DEADLINE_S


@pytest.mark.parametrize("batch", ["alone", "beside another"])
def test_writes_pin_at_most_half_of_the_gpu_s_blocks(start, batch):
    world = start(gpu_blocks=128, slots=0)
    world.disk.fault, pool, held = CRAWLING, world.engine.pool, []
    other = world.ask(prompt(1, 99), 1 if batch == "alone" else 100)
    for seed in range(12):
        world.engine.wait_for(world.ask(prompt(129, seed)))
        held.append(pool.get_usage())
    assert other.is_finished() == (batch == "alone")
    assert 0.2 < max(held) < 0.6
    assert world.count("dropped_blocks", "gpu_pins")


def test_a_load_is_given_up_at_its_deadline(on_disk):
    world = on_disk(slots=16, layerwise="always")
    world.serve(prompt(400, 1))  # so that a prefill has been timed
    world.disk.fault = CRAWLING
    assert world.engine.wait_for(world.ask(DOCUMENT)) < LOAD_DEADLINE_S
    assert world.count("errors", "slow_load")


@pytest.mark.parametrize("layerwise", ["always", "never"])
def test_the_first_load_after_a_restart_has_a_deadline(on_disk, layerwise):
    world = on_disk(slots=16, layerwise=layerwise)
    world.disk.fault = CRAWLING
    assert world.engine.wait_for(world.ask(DOCUMENT)) < LOAD_DEADLINE_S


def test_a_wait_for_a_prefetch_has_a_deadline(start):
    world = start(slots=16)
    world.serve(DOCUMENT)
    # The pool holds one of the two requests, so the second queues and is prefetched.
    world.setup.gpu_blocks, world.setup.slots = 32, 256
    world.restart()
    world.disk.fault = CRAWLING
    first, queued = world.ask(prompt(250, 1), 30), world.ask(DOCUMENT)
    world.engine.wait_for(first)
    assert queued.status != PARKED
    assert world.engine.wait_for(queued) < 2 * LOAD_DEADLINE_S


def test_a_wait_for_a_write_has_a_deadline(start):
    """With no room in DRAM, blocks can be loaded only once their files are written."""
    world = start(slots=4)
    world.disk.fault = CRAWLING
    world.engine.wait_for(world.ask(DOCUMENT))
    assert world.engine.scheduler.reset_prefix_cache()
    assert world.engine.wait_for(world.ask(DOCUMENT)) < LOAD_DEADLINE_S
