"""The share of the GPU's blocks that background loads may hold."""

import pytest

from strata_vllm.scheduler.request import Offer, WaitForLoad, WaitForRoom
from tests.scheduler.engine import BLOCK, Engine


def small_gpu(*files, dram=0):
    """Loads from each tier may hold 8 blocks."""
    return Engine(dram=dram, gpu_blocks=20, layerwise="never").with_files(*files)


def waits(engine, request, local=0):
    return isinstance(engine.admit(request, local), WaitForRoom)


@pytest.mark.parametrize("dram", [0, 256])
def test_loads_share_their_room_and_give_it_back_when_they_run(dram):
    engine = small_gpu(dram=dram).with_dram("abcd", "efgh", "i")
    first = engine.start("abcd")
    engine.start("efgh")
    request = engine.add("i")
    assert waits(engine, request)
    engine.settle()
    assert waits(engine, request)
    engine.run(first)
    assert engine.admit(request).tokens == BLOCK


def test_one_load_may_run_whatever_its_size():
    assert small_gpu("abcdefghijkl").hit("abcdefghijkl") == 12


def test_loads_from_dram_and_from_disk_do_not_wait_for_each_other():
    engine = small_gpu("abcdefgh", "ijkl", dram=256).with_dram("stuvwxyz")
    engine.start("abcdefgh")
    assert waits(engine, engine.add("ijkl"))
    engine.step()
    assert engine.hit("stuvwxyz") == 8


def test_a_layerwise_load_takes_no_room():
    engine = Engine(gpu_blocks=20).with_dram("abcdefgh", "ijkl")
    engine.start("abcdefgh")
    engine.measure(link=1)
    assert engine.hit("ijkl") == 4


def test_a_miss_needs_no_room():
    engine = small_gpu(dram=256).with_dram("abcdefghijkl")
    engine.start("abcdefghijkl")
    assert engine.hit("wxyz") == 0


def test_a_request_recomputes_after_a_minute_without_room():
    engine = small_gpu("abcdefgh", "ijkl")
    engine.start("abcdefgh")
    request = engine.add("ijkl")
    for after_s in (0, 30, 29):
        engine.step(after_s)
        assert waits(engine, request)
    engine.step(after_s=2)
    assert engine.admit(request).tokens == 0


def test_a_request_stops_waiting_when_the_gpu_has_its_blocks():
    engine = small_gpu("abcdefgh", "ijkl")
    engine.start("abcdefgh")
    request = engine.add("ijkl")
    assert waits(engine, request)
    assert isinstance(engine.admit(request, local=4), Offer)


def test_a_prefetch_moves_a_request_to_the_room_for_dram():
    engine = small_gpu("abcdefgh", "ijklmnop", dram=256)
    engine.serve("ijklmnopqr", local=8)
    engine.start("abcdefgh")
    request = engine.add("ijklmnopqr")
    assert waits(engine, request)
    engine.settle()
    assert engine.admit(request).tokens == 10 * BLOCK


def test_a_request_that_waits_for_room_keeps_its_place_until_all_of_it_is_prefetched():
    engine = small_gpu("abcdefgh", "ijklmnop", dram=256)
    engine.start("abcdefgh")
    request = engine.add("ijklmnop")
    assert waits(engine, request)
    _, first_half, _ = engine.step().jobs
    engine.end(first_half)
    assert waits(engine, request)


def test_room_is_kept_for_a_large_load_that_has_waited_longer():
    engine = small_gpu("abcd", "ijklmn", "x")
    first = engine.start("abcd")
    large = engine.add("ijklmn")
    assert waits(engine, large)
    engine.step(after_s=10)
    small = engine.add("x")
    assert waits(engine, small) and waits(engine, large)
    engine.step(after_s=1)
    assert waits(engine, small)
    engine.finish(first)
    assert not waits(engine, large)
    assert not waits(engine, small)


def test_room_is_kept_for_the_smaller_of_two_loads_that_came_together():
    engine = small_gpu("abcdefgh", "ijklmn", "wxyz")
    first = engine.start("abcdefgh")
    large, small = engine.add("ijklmn"), engine.add("wxyz")
    assert waits(engine, large) and waits(engine, small)
    engine.step()
    engine.finish(first)
    assert waits(engine, large)
    assert not waits(engine, small)


def test_a_load_that_fits_beside_the_kept_room_does_not_release_it():
    engine = small_gpu("abcd", "ijklmn", "x", "yz")
    first = engine.start("abcd")
    assert waits(engine, engine.add("ijklmn"))
    engine.step()
    engine.finish(first)
    engine.start("x")
    assert waits(engine, engine.add("yz"))


def test_no_room_is_kept_for_a_request_that_has_left():
    engine = small_gpu("abcd", "ijklmn", "x")
    engine.start("abcd")
    large = engine.add("ijklmn")
    assert waits(engine, large)
    engine.step()
    engine.finish(large)
    engine.step()
    assert engine.hit("x") == 1


def test_a_request_that_finds_room_then_waits_for_a_load_of_the_same_blocks():
    engine = small_gpu("abcdefgh", "ijkl")
    first = engine.start("abcdefgh")
    leader, follower = engine.add("ijkl"), engine.add("ijkl")
    assert waits(engine, leader) and waits(engine, follower)
    engine.finish(first)
    engine.admit(leader)
    assert engine.admit(follower) == WaitForLoad(leader)
