"""LoRA adapters, and weights that change under a running engine."""

import pytest

from strata_vllm.protocol import BASE_MODEL, CheckWeights, PollWorkers, RankWeights
from strata_vllm.scheduler.request import POLLING, Offer, WaitForPoll, WaitForWeights
from tests.scheduler.engine import BLOCK, Engine, sliding_window


def report(engine, revision=0, model=b"", adapter=None, rank=0):
    digests = {BASE_MODEL: model} | ({1: adapter} if adapter else {})
    engine.report(weights=[RankWeights(rank, revision, digests)])


def test_the_model_as_it_was_loaded_is_stored_under_vllm_s_hashes():
    engine = Engine(dram=0)
    engine.compute(request := engine.start("abcd"))
    assert engine.step().jobs[0].keys == request.hashes


def test_each_set_of_weights_hits_only_its_own_kv():
    engine = Engine().with_dram("abcd")
    report(engine, adapter=b"one")
    assert [engine.serve("abcd", lora_id=1) for _ in range(2)] == [0, 4]
    report(engine, 1, adapter=b"two")
    assert (engine.hit("abcd"), engine.hit("abcd", lora_id=1)) == (4, 0)
    report(engine, 2, model=b"new", adapter=b"one")
    assert (engine.hit("abcd"), engine.hit("abcd", lora_id=1)) == (0, 0)
    report(engine, 3, adapter=b"one")
    assert (engine.hit("abcd"), engine.hit("abcd", lora_id=1)) == (4, 4)


def test_loads_and_saves_name_the_weights_that_they_are_for():
    engine = Engine(ranks=2, layerwise="never")
    report(engine, 3, model=b"new", rank=1)
    engine.with_dram("abcd").start("abcd")
    engine.compute(engine.start("wxyz"))
    assert [job.revisions for job in engine.step().jobs] == [(0, 3), (0, 3)]


def test_a_request_for_an_unknown_adapter_waits_for_its_digest():
    engine = Engine()
    report(engine, adapter=b"one")
    engine.serve("abcd", lora_id=1)
    report(engine)
    request = engine.add("abcd", lora_id=1)
    assert engine.admit(request) == WaitForPoll()
    report(engine, adapter=b"one")
    engine.settle()
    assert engine.admit(request).tokens == 4 * BLOCK


@pytest.mark.parametrize("groups", [None, sliding_window(2)])
def test_an_adapter_s_request_neither_hits_nor_saves_until_every_rank_has_loaded_it(groups):
    engine = Engine(groups, ranks=2).with_dram("abcd")
    request = engine.add("abcdef", lora_id=1)
    engine.settle()
    assert engine.admit(request).tokens == 0
    report(engine, adapter=b"one", rank=0)
    engine.compute(request)
    engine.settle()
    assert not engine.saved and not any(plan.touches for plan in engine.plans)
    report(engine, adapter=b"one", rank=1)
    engine.finish(request)
    engine.settle()
    assert engine.hit("abcdef", lora_id=1) == 6
    assert not engine.gpu.emptied and not engine.gpu.isolated


def test_new_weights_void_all_that_the_old_ones_computed():
    engine, told = Engine(), []
    engine.planner.on_new_weights = lambda: told.append(True)
    running, queued = engine.start("abcdefgh"), engine.add("wxyz")
    engine.compute(running, 4)
    report(engine, 1, model=b"new")
    assert told and engine.gpu.emptied and engine.gpu.isolated == {running.id}
    assert engine.counts["dropped_blocks", "new_weights"] == 4
    engine.admit(queued)
    engine.compute(running)
    engine.compute(queued)
    engine.settle()
    assert engine.saved == ["wxyz"] and engine.hit("wxyz") == 4


def test_a_replaced_adapter_isolates_only_its_own_requests():
    engine = Engine()
    report(engine, adapter=b"one")
    _, adapted = engine.start("abcd"), engine.start("wxyz", lora_id=1)
    report(engine, 1, adapter=b"two")
    assert engine.gpu.isolated == {adapted.id}


def test_an_unloaded_adapter_isolates_nobody():
    engine = Engine()
    report(engine, adapter=b"one")
    engine.compute(request := engine.start("abcd", lora_id=1))
    report(engine)
    engine.decode(request, "efgh")
    engine.settle()
    assert engine.saved == ["abcd", "efgh"] and not engine.gpu.isolated


@pytest.mark.parametrize("adapter", [None, b"one"])
def test_a_request_is_isolated_if_weights_change_before_its_digest_is_known(adapter):
    engine = Engine()
    request = engine.start("abcd", lora_id=1, may_load=False)
    report(engine, 1, model=b"new", adapter=adapter)
    assert engine.gpu.isolated == {request.id}


def test_a_preempted_request_returns_under_the_new_weights():
    engine = Engine().with_dram("abcd")
    request = engine.start("abcd")
    report(engine, 1, model=b"new")
    engine.planner.on_preempted(request)
    assert engine.admit(request).tokens == 0


@pytest.mark.parametrize(
    ("marks", "kind"),
    [
        ([{}], CheckWeights),
        ([{"model": False}], PollWorkers),
        ([{}, {"model": False}], CheckWeights),
    ],
)
def test_stale_weights_are_checked_once_when_the_next_request_comes(marks, kind):
    engine = Engine().with_dram("abcd")
    for mark in marks:
        engine.planner.mark_weights_stale(**mark)
    assert not engine.planner.has_work
    assert engine.add("abcd").state is engine.add("abcd").state is POLLING
    assert [type(job) for job in engine.step().jobs] == [kind]
    engine.settle()
    assert engine.hit("abcd") == 4 and not engine.gpu.emptied


def test_a_queued_request_waits_for_one_check_and_no_more():
    engine = Engine()
    request = engine.add("abcd")
    for _ in range(2):
        engine.planner.mark_weights_stale()
        assert engine.admit(request) == WaitForWeights()
        engine.step()
    engine.end(engine.running[0])
    assert isinstance(engine.admit(request), Offer)


def test_every_queued_request_waits_for_a_check_that_another_has_started():
    engine = Engine()
    requests = engine.add("abcd"), engine.add("wxyz")
    engine.planner.mark_weights_stale()
    assert [engine.admit(request) for request in requests] == [WaitForWeights()] * 2


def test_a_request_that_vllm_left_queued_waits_for_the_next_check_too():
    engine = Engine()
    request = engine.add("abcd")
    for _ in range(2):
        engine.planner.mark_weights_stale()
        assert engine.admit(request) == WaitForWeights()
        engine.settle()
        engine.planner.on_not_admitted(request, engine.ask(request))


def test_a_long_check_does_not_use_up_the_wait_for_a_leader():
    engine = Engine()
    leader, follower = engine.start("abcd"), engine.add("abcd")
    engine.planner.mark_weights_stale()
    engine.admit(follower)
    engine.end(*engine.step(after_s=100).jobs)
    assert engine.admit(follower).leader is leader


@pytest.mark.parametrize("arrives_first", [True, False])
def test_a_request_that_cannot_wait_for_the_check_gets_an_empty_gpu_cache(arrives_first):
    engine = Engine()
    engine.add("wxyz")
    if not arrives_first:
        engine.planner.mark_weights_stale()
    request = engine.add("abcd", may_load=False)
    assert engine.gpu.emptied != arrives_first
    if arrives_first:
        engine.planner.mark_weights_stale()
    assert engine.gpu.emptied
    assert isinstance(engine.admit(request), Offer)
    assert [type(job) for job in engine.step().jobs] == [CheckWeights]
