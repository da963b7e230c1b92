"""Where a hybrid model's sliding windows and recurrent states are stored."""

import pytest

from strata_vllm.scheduler.request import WaitForPrefill
from strata_vllm.scheduler.saves import next_checkpoint
from tests.scheduler.engine import BLOCK, Engine, recurrent, sliding_window


def windows(engine):
    return [letters for letters in engine.saved if letters.isupper()]


@pytest.mark.parametrize(
    ("extra_tokens", "reserved_tokens", "saved"),
    [(50, 1, ["GH"]), (3, 1, ["F", "GH"]), (0, 1, ["F", "GH"]), (50, 3 * BLOCK, ["DE", "GH"])],
)
def test_windows_are_saved_where_a_repeat_or_a_next_turn_resumes(
    extra_tokens, reserved_tokens, saved
):
    engine = Engine(sliding_window(2), reserved_tokens=reserved_tokens)
    engine.compute(engine.start("abcdefgh", extra_tokens=extra_tokens))
    engine.step()
    assert windows(engine) == saved


def test_a_next_turn_hits_when_the_template_rewrites_the_prompt_s_last_tokens():
    engine = Engine(sliding_window(2)).with_files("abcdefgh")
    engine.start("abcdefgxyz")
    (load,) = engine.step().jobs
    assert engine.sources(load) == ("", "abcdefgFG")
    engine.end(load)


def test_a_window_is_saved_as_its_blocks_are_computed_and_once():
    engine = Engine(sliding_window(3))
    request = engine.start("abcdefgh", extra_tokens=50)
    engine.compute(request, 6)
    engine.end(*engine.step().jobs, failed=True)
    engine.compute(request)
    engine.step()
    assert windows(engine) == ["F", "GH"]


def test_a_window_is_saved_at_the_answer_s_end_and_not_before():
    engine = Engine(sliding_window(2))
    engine.compute(request := engine.start("abcd", extra_tokens=50))
    engine.decode(request, "efg")
    engine.decode(request, "hi")
    engine.finish(request)
    engine.settle()
    assert windows(engine) == ["CD", "HI"]
    assert engine.hit("abcdefghijk") == 9


def test_a_window_is_saved_at_a_request_s_limit():
    engine = Engine(sliding_window(2))
    engine.compute(engine.start("abcdefgh", max_save_tokens=4 * BLOCK))
    engine.step()
    assert engine.saved == ["abcd", "CD"]


def test_the_second_prompt_at_a_fork_leaves_a_window_for_the_third():
    engine = Engine(sliding_window(2)).with_dram("abcdefgh")
    assert [engine.serve(text) for text in ("abcdstuv", "abcdwxyz")] == [0, 4]


def test_blocks_before_a_fork_count_as_used_though_they_do_not_hit():
    engine = Engine(sliding_window(2)).with_dram("abcdefghijkl")
    engine.add("abcdwxyz")
    assert list(engine.step().touches) == list(engine.files)[:1]


def test_a_hit_uses_its_window_and_no_other():
    engine = Engine(sliding_window(2))
    engine.serve("abcd", extra_tokens=50)
    engine.serve("abcdefgh", extra_tokens=50)
    engine.add("abcdefgh")
    touched = [engine.files[name][-1] for name in engine.step().touches]
    assert sorted(touched) == [(0, "abcd"), (0, "abcdefgh"), (1, "abcdefgh")]


def test_a_request_leaves_a_window_where_a_queued_one_forks():
    engine = Engine(sliding_window(2))
    leader, _, follower = map(engine.add, ["abcdefgh", "stuvwxyz", "abcdwxyz"])
    assert engine.admit(leader).fork_tokens == 4 * BLOCK
    engine.compute(leader)
    engine.settle()
    assert engine.admit(follower).tokens == 4 * BLOCK


@pytest.mark.parametrize("options", [{"groups": sliding_window(2), "coalesce": False}, {}])
def test_queued_requests_set_no_fork_without_coalescing_or_windows(options):
    engine = Engine(**options)
    leader, _ = engine.add("abcdefgh"), engine.add("abcdwxyz")
    assert engine.ask(leader).fork_tokens == 0


def test_a_fork_that_vllm_has_seen_comes_first_unless_the_hit_reaches_it():
    engine = Engine(sliding_window(2))
    leader, _ = engine.add("abcdefgh"), engine.add("abcdefyz")
    assert engine.ask(leader, local=1, fork=2).fork_tokens == 2 * BLOCK
    assert engine.ask(leader, local=2, fork=2).fork_tokens == 6 * BLOCK


def test_a_follower_s_arrival_has_the_leader_leave_a_window():
    engine = Engine(sliding_window(2))
    leader, follower = engine.start("abcdefgh"), engine.add("abcdwxyz")
    engine.compute(leader)
    engine.settle()
    assert engine.admit(follower).tokens == 4 * BLOCK


def test_a_leader_serves_its_followers_forks_one_after_another():
    engine = Engine(sliding_window(1))
    leader = engine.start("abcdefgh", extra_tokens=50)
    _, second = engine.add("abcxxxxx"), engine.add("abcdexxx")
    engine.compute(leader, 3)
    assert engine.admit(second) == WaitForPrefill(leader, 5 * BLOCK)
    engine.compute(leader)
    engine.step()
    assert windows(engine) == ["C", "E", "H"]


def save_state(engine, request, tokens):
    position = tokens // engine.groups[1].block_tokens - 1
    (block,) = engine.gpu.blocks(request.id, 1, position, position + 1)
    engine.gpu.missing.add((request.id, 1, position))  # only vLLM knows which block holds it
    engine.planner.saver.save_state(request, engine.groups[1], tokens, block)


def test_a_state_is_saved_only_where_vllm_has_left_one():
    engine = Engine(recurrent(2))
    request = engine.start("abcdefgh", max_save_tokens=4 * BLOCK)
    engine.compute(request)
    save_state(engine, request, 2 * BLOCK)
    save_state(engine, request, 4 * BLOCK)
    engine.finish(request)
    engine.settle()
    assert engine.saved == ["abcd", "B", "D"]
    engine.start("abcdefgh")
    (load,) = engine.step().jobs
    assert engine.sources(load) == ("abcdD", "")
    engine.end(load)


def test_a_recurrent_model_s_hit_ends_at_its_last_state():
    engine = Engine(recurrent())
    engine.compute(request := engine.start("abcdefgh"))
    save_state(engine, request, 3 * BLOCK)
    engine.finish(request)
    engine.settle()
    assert engine.hit("abcdefgh") == 3


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [
        (2 * BLOCK + 1, {}),
        (5 * BLOCK, {}),
        (3 * BLOCK, {"max_save_tokens": 3 * BLOCK - 1}),
        (3 * BLOCK, {"lora_id": 1, "may_load": False}),
    ],
    ids=["inside a block", "no hash", "past the limit", "unknown adapter"],
)
def test_a_state_that_nobody_may_hit_is_not_saved(tokens, fields):
    engine = Engine(recurrent())
    save_state(engine, engine.start("abcd", **fields), tokens)
    engine.step()
    assert not engine.saved


@pytest.mark.parametrize(
    ("groups", "extra_tokens", "fork", "computed", "checkpoint"),
    [
        (recurrent(), 3, 0, 0, 7),
        (recurrent(), 3, 4, 2, 4),
        (recurrent(), 3, 4, 4, 7),
        (recurrent(), 3, 4, 7, 4),
        (recurrent(), 50, 0, 0, 0),
        (sliding_window(2), 3, 0, 0, 0),
    ],
)
def test_vllm_is_asked_for_a_state_at_the_fork_and_then_before_a_rewritten_end(
    groups, extra_tokens, fork, computed, checkpoint
):
    engine = Engine(groups)
    request = engine.add("abcdefgh", extra_tokens)
    tokens = next_checkpoint(engine.config, request, fork * BLOCK, computed * BLOCK)
    assert tokens == checkpoint * BLOCK
