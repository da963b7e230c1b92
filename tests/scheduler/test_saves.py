"""Which computed blocks are stored, when, and in which extents."""

import pytest

from strata_vllm.protocol import Write
from tests.scheduler.engine import BLOCK, Engine


def saved_after_step(engine, after_s=0.0):
    engine.saved = []
    engine.step(after_s)
    return engine.saved


def test_a_prefill_is_saved_in_whole_extents_and_at_its_end():
    engine = Engine()
    request = engine.start("abcdefghijklmn")
    for blocks, saved in [(3, []), (5, ["abcd"]), (13, ["efgh", "ijkl"]), (14, ["mn"])]:
        engine.compute(request, blocks)
        assert saved_after_step(engine) == saved


def test_generated_blocks_wait_for_a_whole_extent_or_the_request_s_end():
    engine = Engine()
    engine.compute(request := engine.start("a"))
    engine.step()
    for text, saved in [("bcd", []), ("ef", ["bcde"])]:
        engine.decode(request, text)
        assert saved_after_step(engine) == saved
    engine.finish(request)
    assert saved_after_step(engine) == ["f"]


def test_an_open_extent_closes_after_half_a_minute():
    engine = Engine()
    request = engine.start("")
    for after_s, text, saved in [(29, "a", []), (2, "b", ["ab"]), (29, "c", []), (2, "", ["c"])]:
        engine.now += after_s
        engine.decode(request, text)
        assert saved_after_step(engine) == saved


def test_a_block_without_a_hash_is_not_saved():
    engine = Engine()
    engine.serve("ab", extra_tokens=2 * BLOCK)
    assert engine.saved == ["ab"]


def test_a_request_s_limit_ends_its_last_extent():
    engine = Engine()
    request = engine.start("abcdefgh", max_save_tokens=2 * BLOCK + 1)
    engine.compute(request, 5)
    assert saved_after_step(engine) == ["ab"]


def test_only_the_gaps_between_stored_blocks_are_saved():
    engine = Engine()
    engine.compute(request := engine.start("ab"))
    engine.end(*engine.step().jobs, failed=True)
    engine.decode(request, "cd")
    engine.finish(request)
    engine.settle()
    engine.with_dram().serve("abcde")
    assert engine.saved == ["ab", "e"]


def test_an_extent_with_a_block_that_the_gpu_has_freed_is_skipped():
    engine = Engine()
    request = engine.start("abcdef")
    engine.gpu.missing.add((request.id, 0, 1))
    engine.compute(request)
    assert saved_after_step(engine) == ["ef"]


def test_a_request_that_returns_from_preemption_saves_what_was_lost_meanwhile():
    engine = Engine(disk=0)
    engine.compute(request := engine.start("abcd"))
    engine.settle()
    engine.planner.on_preempted(request)
    engine.planner.clear_dram()
    engine.admit(request)
    engine.compute(request)
    assert saved_after_step(engine) == ["abcd"]


def test_a_failed_save_is_not_offered_and_not_repeated():
    engine = Engine()
    engine.compute(request := engine.start("abcd"))
    engine.end(*engine.step().jobs, failed=True)
    engine.finish(request)
    assert not engine.step().jobs and not engine.gpu.pins
    assert engine.hit("abcd") == 0


def test_a_save_pins_its_gpu_blocks_and_is_written_from_dram():
    engine = Engine()
    engine.compute(engine.start("abcd"))
    (save,) = engine.step().jobs
    assert engine.letters(engine.gpu.pins) == "abcd"
    assert engine.planner.save_queue.blocks_bound_for_dram == 4
    engine.end(save)
    assert not engine.gpu.pins and not engine.planner.save_queue.blocks_bound_for_dram
    assert engine.planner.has_work
    (write,) = engine.step().jobs
    assert (write.sources, write.from_gpu) == (save.copy.slots, False)
    assert write.timeout_s


def test_each_new_extent_is_announced_with_its_request():
    engine, created = Engine(), []
    engine.planner.saver.on_create = lambda extent, request: created.append((extent.start, request))
    engine.compute(request := engine.start("abcdef"))
    assert created == [(0, request), (4, request)]


def test_a_block_that_a_request_finds_stored_when_it_computes_it_counts_as_used():
    engine = Engine(coalesce=False)
    first, second = engine.start("abcd"), engine.start("abcd")
    engine.compute(first)
    engine.settle()
    engine.compute(second)
    assert list(engine.step().touches) == list(engine.files)


@pytest.mark.parametrize(
    ("options", "local", "saved"),
    [({}, 0, ["cd", "efg"]), ({}, 4, ["efg"]), ({"placement": "flat"}, 0, [])],
)
def test_a_disk_hit_is_copied_to_dram_if_the_placement_wants_it(options, local, saved):
    engine = Engine(files_of=Engine().with_dram("abcdefgh"), **options)
    engine.with_dram("ab").serve("abcdefg", local)
    assert engine.saved == saved


def test_two_disk_hits_in_one_step_make_one_copy():
    engine = Engine(layerwise="always").with_files("abcd")
    for request in [engine.start("abcd"), engine.start("abcd")]:
        engine.compute(request)
    engine.settle()
    assert engine.saved == ["abcd"]


def test_a_hit_in_dram_is_not_copied_again():
    engine = Engine().with_dram("abcd")
    engine.serve("abcd")
    assert not engine.saved


def test_blocks_that_have_left_the_gpu_are_not_copied_to_dram():
    engine = Engine(layerwise="always").with_files("abcd")
    request = engine.start("abcd")
    engine.gpu.missing.add((request.id, 0, 1))
    engine.compute(request)
    engine.settle()
    assert not engine.saved


def test_blocks_on_their_way_to_the_disk_are_not_copied_to_dram():
    engine = Engine(dram=1, coalesce=False)
    blocker, first, second = engine.start("z"), engine.start("a"), engine.start("a")
    engine.compute(blocker)
    engine.compute(first)
    save, _ = engine.step().jobs
    engine.end(save, failed=True)
    engine.compute(second)
    assert not engine.step().jobs


def test_an_eviction_keeps_the_engine_stepping_until_its_delete_is_sent():
    engine = Engine(dram=0, disk=1).with_dram("a")
    engine.compute(engine.start("b"))
    engine.planner.clear_dram()
    assert engine.planner.has_work
    assert list(engine.step().deletes) == list(engine.files)
    assert not engine.planner.has_work


@pytest.mark.parametrize("disk", [0, 64])
def test_a_stop_writes_what_only_dram_holds(disk):
    engine = Engine(disk=disk, placement="tiered")
    engine.compute(engine.start("a"))
    engine.end(*engine.step().jobs)
    engine.end(*engine.step().jobs, failed=True)
    assert not engine.planner.has_work
    engine.planner.on_shutdown()
    assert engine.planner.has_work == bool(disk)
    assert [type(job) for job in engine.step().jobs] == [Write] * bool(disk)


def test_a_hit_on_blocks_whose_write_has_failed_writes_them_in_the_same_step():
    engine = Engine()
    engine.compute(engine.start("abcd"))
    engine.end(*engine.step().jobs)
    engine.end(*engine.step().jobs, failed=True)
    engine.start("abcd", local=4)
    assert [type(job) for job in engine.step().jobs] == [Write]
