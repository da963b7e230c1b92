"""KV that was computed on a load whose checksums are not known yet, or on another connector's."""

import pytest

from strata_vllm.protocol import JobResult, Save, Write
from tests.scheduler.engine import Engine


def computed_on_a_layerwise_load(**options):
    engine = Engine(layerwise="always", **options).with_dram("abcd")
    engine.compute(engine.start("abcdef"))
    (load,) = engine.step().jobs
    return engine, load


def test_saves_wait_for_a_layerwise_load():
    engine, load = computed_on_a_layerwise_load()
    engine.compute(engine.start("wxyz"))
    assert not engine.step().jobs
    engine.end(load)
    assert engine.planner.has_work
    engine.step()
    assert engine.saved == ["ef", "wxyz"]
    assert not engine.gpu.emptied


def test_a_save_does_not_wait_for_a_later_load():
    engine, load = computed_on_a_layerwise_load()
    engine.compute(engine.start("abcdx"))
    engine.end(load)
    engine.step()
    assert engine.saved == ["ef"]


def test_the_first_rank_s_failure_drops_the_saves_and_empties_the_gpu_cache():
    engine, load = computed_on_a_layerwise_load(ranks=2)
    engine.report(results=[JobResult(load.id, failed=True)])
    assert engine.gpu.emptied and not engine.gpu.pins
    assert engine.counts["dropped_blocks", "failed_load"] == 2
    assert engine.hit("abcdef") == 4


def test_a_background_load_holds_no_save_back():
    engine = Engine().with_files("abcd")
    engine.start("abcd")
    engine.compute(engine.start("wxyz"))
    engine.step()
    assert engine.saved == ["wxyz"]


def test_another_job_s_failure_costs_nothing_else():
    engine = Engine(layerwise="always").with_dram("abcd")
    engine.compute(engine.start("wxyz"))
    engine.compute(engine.start("abcdef"))
    _, save = engine.step().jobs
    engine.end(save, failed=True)
    engine.settle()
    assert engine.hit("abcdef") == 6 and not engine.gpu.emptied


@pytest.mark.parametrize("fails", [False, True])
def test_saves_can_be_held_back_for_a_whole_step(fails):
    engine = Engine()
    engine.planner.defer_saves()
    engine.compute(engine.start("abcd"))
    engine.step()
    if fails:
        engine.planner.reject_unverified("failed_step")
    engine.settle()
    assert engine.hit("abcd") == (0 if fails else 4)
    assert engine.counts["dropped_blocks", "failed_step"] == (4 if fails else 0)


def test_a_failure_with_nothing_unverified_costs_nothing():
    engine = Engine()
    engine.compute(engine.start("abcd"))
    engine.planner.reject_unverified()
    engine.settle()
    assert engine.hit("abcd") == 4 and not engine.gpu.emptied


def test_what_is_computed_on_borrowed_kv_stays_in_dram():
    engine = Engine(has_other_connectors=True).with_dram("ab")
    engine.serve("abcd", local=2, borrowed=True)
    assert engine.with_dram().serve("abcdef") == 4
    assert engine.saved == ["ef"]
    assert engine.hit("abcdef") == 6
    assert engine.with_files().hit("abcdef") == 2


def test_a_request_s_own_blocks_replace_borrowed_ones():
    engine = Engine(has_other_connectors=True).with_dram("ab")
    engine.serve("abcd", local=2, borrowed=True)
    engine.with_dram().serve("abcdef", may_load=False)
    assert engine.saved == ["cdef"]
    assert engine.with_files().hit("abcdef") == 6


def test_borrowed_kv_is_not_copied_over_a_file_s_blocks():
    engine = Engine(has_other_connectors=True).with_files("abcd")
    engine.serve("abcd", borrowed=True, may_load=False)
    assert not any(isinstance(job, Save | Write) for plan in engine.plans for job in plan.jobs)
