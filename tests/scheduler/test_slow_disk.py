"""A disk that is slower than prefill."""

import pytest

from strata_vllm.protocol import Direction, TransferTime
from strata_vllm.scheduler.request import WaitForCache, WaitForLoad
from tests.scheduler.engine import Engine


@pytest.mark.parametrize(("disk", "hit"), [(11, 12), (9, 6)])
def test_a_slow_disk_leaves_only_the_hit_in_dram(disk, hit):
    engine = Engine().with_files("abcdefghijkl").with_dram("abcdef")
    engine.measure(disk=disk, prefill=10)
    assert engine.hit("abcdefghijkl") == hit


@pytest.mark.parametrize(("gpu_is_busy", "hit"), [(False, 0), (True, 4)])
def test_a_hit_is_recomputed_if_the_drive_s_queue_is_longer_than_the_gpu_s(gpu_is_busy, hit):
    engine = Engine(layerwise="never").with_files("abcd", "mnopqrst")
    engine.measure(disk=20, prefill=10)
    engine.start("mnopqrst")
    if gpu_is_busy:
        engine.start("wxyz")
    assert engine.hit("abcd") == hit


def test_a_follower_does_not_take_its_leader_s_read_for_a_queue():
    engine = Engine(layerwise="never").with_files("abcd")
    engine.measure(disk=15, prefill=10)
    leader = engine.start("abcd")
    assert engine.ask(engine.add("abcd")) == WaitForLoad(leader)


def test_a_slow_disk_is_read_for_a_short_gap_before_much_in_dram():
    engine = Engine().with_files("abcd")
    engine.serve("abcdefghijkl", local=4)
    engine.measure(disk=5, prefill=10)
    assert engine.hit("abcdefghijkl") == 12


def test_a_slow_disk_does_not_cut_a_hit_that_is_on_its_way_to_dram():
    engine = Engine()
    engine.measure(disk=1, prefill=10)
    engine.compute(engine.start("abcd"))
    assert engine.ask(engine.add("abcd")) == WaitForCache()


def test_before_a_prefill_is_timed_only_a_very_slow_disk_is_given_up():
    engine = Engine().with_files("abcd")
    engine.measure(disk=4)
    assert engine.hit("abcd") == 4
    engine.step(after_s=31)
    engine.measure(disk=1)
    assert engine.hit("abcd") == 0


def test_a_slow_disk_is_tried_again_and_judged_afresh():
    engine = Engine().with_files("abcd")
    engine.measure(disk=1, prefill=10)
    engine.step(after_s=29)
    assert engine.hit("abcd") == 0
    engine.step(after_s=2)
    assert engine.hit("abcd") == 4
    engine.measure(disk=11)
    assert engine.hit("abcd") == 4


def test_a_slow_disk_is_tried_again_by_the_request_that_wakes_an_idle_engine():
    engine = Engine().with_files("abcd")
    engine.measure(disk=1, prefill=10)
    engine.now += 3600
    assert engine.hit("abcd") == 4


def test_one_quick_read_does_not_clear_a_slow_disk():
    engine = Engine().with_files("abcd")
    engine.measure(disk=1, prefill=10)
    engine.measure(disk=11)
    assert engine.hit("abcd") == 0


@pytest.mark.parametrize(("after_s", "cancelled"), [(2, True), (3.5, False)])
def test_a_load_is_cancelled_if_its_rest_takes_longer_than_a_recompute(after_s, cancelled):
    engine = Engine().with_files("abcd")
    request = engine.start("abcd")
    (load,) = engine.step(after_s).jobs
    engine.measure(link=1000, disk=1, prefill=4)
    assert engine.step().cancels == [load.id] * cancelled
    engine.measure(disk=1)
    engine.finish(request)
    assert engine.step().cancels == [load.id] * (not cancelled)


def test_a_slow_disk_cancels_no_load_from_dram_and_none_that_has_ended():
    engine = Engine(layerwise="never").with_files("abcd").with_dram("wxyz")
    engine.start("abcd")
    engine.settle()
    engine.start("wxyz")
    engine.measure(link=1, disk=1, prefill=100)
    assert not engine.step().cancels


def test_a_load_that_tries_the_disk_again_is_not_cancelled_for_the_old_rate():
    engine = Engine().with_files("abcd")
    engine.measure(disk=1, prefill=10)
    engine.step(after_s=31)
    engine.start("abcd")
    engine.measure(link=1000)
    assert not engine.step().cancels


def test_the_latency_of_one_small_read_is_not_taken_for_the_disk_s_rate():
    engine = Engine().with_files("abcd", "wxyz")
    engine.start("abcd")
    engine.report(transfers=[TransferTime(Direction.DISK_READ, 4096, 0.1)])
    assert not engine.step().cancels
    assert engine.hit("wxyz") == 4
