"""Whether a load runs layer by layer in its step, or in the background."""

import pytest

from strata_vllm.protocol import StepSize, StepTime
from strata_vllm.scheduler.request import LOADING, PREFILLING
from tests.scheduler.engine import BLOCK, Engine


def busy_engine(**options):
    """Loading one of its prompts takes 40 ms, and computing a block 10 ms."""
    engine = Engine(**options).with_dram("abcd", "efgh")
    engine.measure(link=100, prefill=100)
    engine.add("z")
    return engine


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ({"layerwise": "always"}, PREFILLING),
        ({"layerwise": "never"}, LOADING),
        ({"layerwise": "always", "can_layerwise": False}, LOADING),
    ],
)
@pytest.mark.parametrize("link", [1, 10_000])
def test_the_setting_and_the_model_decide_before_the_cost(options, state, link):
    engine = Engine(**options).with_dram("abcd")
    engine.measure(link=link)
    assert engine.start("abcd").state is state
    assert engine.step().jobs[0].layerwise == (state is PREFILLING)


def test_a_miss_is_not_a_layerwise_load():
    engine = Engine(layerwise="always")
    assert not engine.ask(engine.add("abcd")).layerwise


def test_a_short_hit_in_dram_is_layerwise_before_anything_is_timed():
    engine = Engine().with_dram("abcd")
    assert engine.ask(engine.add("abcd")).layerwise


def test_a_disk_hit_is_layerwise_only_once_the_disk_has_proved_fast():
    engine = Engine().with_files("abcd")
    request = engine.add("abcd")
    assert not engine.ask(request).layerwise
    engine.measure(disk=1000)
    assert engine.ask(request).layerwise


@pytest.mark.parametrize(("link", "disk"), [(10, 1000), (1000, 10)])
def test_a_disk_hit_is_as_slow_as_the_slower_of_disk_and_link(link, disk):
    engine = Engine().with_files("abcd")
    engine.measure(link=link, disk=disk)
    assert not engine.ask(engine.add("abcd")).layerwise


def test_a_layerwise_load_can_be_forced_on_a_disk_that_is_not_timed():
    engine = Engine(layerwise="always").with_files("abcd")
    assert engine.serve("abcd") == 4


def test_a_lone_request_may_stall_its_step_for_longer():
    engine = Engine().with_dram("abcd")
    engine.measure(link=100)
    request = engine.add("abcd")
    assert engine.ask(request).layerwise
    engine.add("z")
    assert not engine.ask(request).layerwise


@pytest.mark.parametrize(
    ("text", "local", "layerwise"),
    [("abcduvw", 0, False), ("abcduvwx", 0, True), ("abcdu", 3, True)],
)
def test_a_load_is_layerwise_if_the_request_s_own_prefill_hides_it(text, local, layerwise):
    engine = busy_engine()
    assert engine.ask(engine.add(text), local).layerwise == layerwise


def test_only_one_step_of_a_long_prefill_hides_a_load():
    engine = busy_engine(step_tokens=3 * BLOCK)
    assert not engine.ask(engine.add("abcduvwxyz")).layerwise
    engine.start("mn")
    assert not engine.ask(engine.add("abcduvwxyz")).layerwise


@pytest.mark.parametrize(("local", "layerwise"), [(0, True), (1, False)])
def test_another_request_s_prefill_hides_a_load_in_the_same_step(local, layerwise):
    engine = busy_engine()
    engine.start("uvwx", local)
    request = engine.add("abcd")
    assert engine.ask(request).layerwise == layerwise
    engine.step()
    assert not engine.ask(request).layerwise


def test_a_step_s_compute_hides_only_so_many_loads():
    engine = busy_engine()
    engine.start("uvwxyz")
    assert engine.admit(engine.add("abcd")).layerwise
    assert not engine.ask(engine.add("efgh")).layerwise


def test_a_step_s_fixed_cost_hides_a_load():
    engine = busy_engine()
    engine.report(steps=[StepTime(StepSize(1), 0.05)])
    assert engine.ask(engine.add("abcd")).layerwise
