from collections import Counter
from pathlib import Path

import pytest

from benchmarks.serving import traces
from benchmarks.serving.profiles import PROFILES
from benchmarks.serving.prompts import questions
from benchmarks.serving.systems import Budget, parse_system
from benchmarks.serving.workloads import Documents, Restore, Workload
from strata_vllm.simulator.trace import Record, Trace, make_trace

TURNS = 3


@pytest.fixture
def trace() -> Trace:
    """200 conversations a minute apart. All share one block, and each turn adds one."""
    return make_trace(
        Record(
            1000 * (60 * number + 10 * turn),
            512 * (turn + 2) + 256,
            ["system", *(f"{number} {block}" for block in range(turn + 2))],
        )
        for number in range(200)
        for turn in range(TURNS)
    )


def test_a_system_prompt_does_not_join_conversations(trace: Trace) -> None:
    assert Counter(Counter(traces.conversations(trace)).values()) == {TURNS: 200}


def test_a_sample_holds_whole_conversations_and_their_reuse(trace: Trace) -> None:
    turns = traces.sample(trace, 61, load=1)
    assert Counter(Counter(turn.conversation for turn in turns).values()) == {TURNS: 20}
    assert traces.part(trace, turns).ceiling == pytest.approx(trace.ceiling, abs=0.01)


def test_load_overlaps_conversations_and_keeps_their_turns_in_order(trace: Trace) -> None:
    def first_names(load: int) -> set[object]:
        return {turn.conversation for turn in traces.sample(trace, 60, load)[:TURNS]}

    assert len(first_names(1)) == 1
    assert len(first_names(1000)) == TURNS
    lengths = [turn.request.tokens for turn in traces.sample(trace, 60, 1000)]
    assert lengths[0] < lengths[-1]


def test_scaled_prompts_share_exactly_the_blocks_that_the_trace_shares(trace: Trace) -> None:
    turns = traces.sample(trace, 2 * TURNS, load=1)
    first, second, _, other, *_ = (r.prompt for r in traces.to_requests(trace, turns, 16, 2))
    assert (len(first), len(second)) == (2 * 16 + 8, 3 * 16 + 8)
    assert first[:32] == second[:32] and first[32:] != second[32:40]
    assert first[:16] == other[:16] and first[16:32] != other[16:32]


def test_questions_repeat_documents_but_never_prompts() -> None:
    asked = questions(["a", "b"], 64, 20, "seed", 1)
    assert asked == questions(["a", "b"], 64, 20, "seed", 1)
    assert len({tuple(request.prompt[:64]) for request in asked}) == 2
    assert len({tuple(request.prompt) for request in asked}) == 20


@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(workload, id=f"{profile}-{name}")
        for profile, workloads in PROFILES.items()
        for name, workload in workloads.items()
    ],
)
def test_budgets_fit_their_workloads(workload: Workload) -> None:
    """A mistake here would otherwise show only minutes into a run on a GPU."""
    budget, per_token = workload.budget, workload.budget.model.bytes_per_token
    assert (budget.max_tokens + 16) * per_token <= budget.gpu
    assert budget.gpu < budget.dram or workload in PROFILES["tight"].values()
    if isinstance(workload, Documents):
        working_set = len(workload.library(workload.tokens, 4 * budget.dram)) * workload.tokens
        assert 3.9 * budget.dram <= working_set * per_token <= 0.9 * budget.disk
        assert workload.tokens < budget.max_tokens
    if isinstance(workload, Restore):
        assert max(workload.lengths) < budget.max_tokens
        assert sum(workload.lengths) * per_token <= budget.dram / 2


def test_a_changed_setting_reaches_the_group_that_has_it(tmp_path: Path) -> None:
    system = parse_system("offloader:n_read_threads=2,eviction_policy=arc", tmp_path)
    budget: Budget = PROFILES["smoke"]["documents"].budget
    with system.launch(budget, tmp_path) as launch:
        extra = launch.kv_transfer_config["kv_connector_extra_config"]
    assert extra["eviction_policy"] == "arc"
    assert extra["secondary_tiers"][0]["n_read_threads"] == 2
    assert extra["secondary_tiers"][0]["capacity_bytes"] == budget.disk
