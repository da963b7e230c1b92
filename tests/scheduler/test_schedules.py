"""Random schedules of requests, steps and failures."""

import random
from collections import deque
from dataclasses import fields, is_dataclass
from enum import Enum

import numpy as np
import pytest

from strata_vllm.cache.engine import CacheGroup
from strata_vllm.cache.extent import Extent
from strata_vllm.protocol import ErasureSeen
from strata_vllm.scheduler.request import LOADING, POLLING, WAITING, Request
from tests.scheduler.engine import BLOCK, Engine, Gpu, sliding_window

PROMPTS = ["abcdefghijkl", "abcdefstuvwx", "abcdyz", "mnopqr"]
SEEDS = range(12)


def run_schedule(seed, between_events=lambda engine: None):
    rng = random.Random(seed)
    engine = Engine(
        rng.choice([[CacheGroup(0, BLOCK)], sliding_window(2)]),
        dram=rng.choice([0, 8, 64]),
        gpu_blocks=20,
        prefix_caching=rng.random() < 0.7,
        placement=rng.choice(["tiered", "tiered", "flat"]),
    ).with_files(*PROMPTS[::2])
    for _ in range(150):
        between_events(engine)
        match rng.choice(["arrive", "advance", "advance", "advance", "step", "end", "upset"]):
            case "arrive":
                engine.add(rng.choice(PROMPTS)[: rng.randint(3, 12)], may_load=rng.random() < 0.9)
            case "advance" if requests := list(engine.planner.requests):
                advance(engine, rng.choice(requests), rng)
            case "step":
                engine.step(after_s=rng.choice([0.01, 0.01, 0.01, 20]))
            case "end":
                for job in rng.sample(engine.running, (len(engine.running) + 1) // 2):
                    engine.end(job, failed=rng.random() < 0.1)
            case "upset":
                upset(engine, rng)
    return engine


def advance(engine, request, rng):
    if request.state in (POLLING, WAITING):
        engine.admit(request)
    elif request.state is LOADING:
        engine.settle()
        engine.run(request)
    elif request.computed_tokens < request.prompt_tokens:
        blocks = request.computed_tokens // BLOCK + rng.randint(2, 8)
        engine.compute(request, blocks if blocks <= len(request.hashes) else None)
    else:
        engine.decode(request, "0")
        engine.finish(request)


def upset(engine, rng):
    match rng.randrange(12), list(engine.planner.requests):
        case 0, _:
            engine.planner.mark_weights_stale()
        case 1, _:
            engine.planner.clear_dram()
        case 2, _:
            engine.measure(disk=rng.choice([1, 1000]), prefill=10)
        case 3, _:
            engine.report(file_events=[ErasureSeen("shard", 1, engine.now - 30)])
        case 4 | 5, [*_, request]:
            engine.planner.on_preempted(request)
        case 6, [request, *_]:
            engine.finish(request)


def snapshot(value, seen):
    """All that can be reached from a value, in a form that compares by content."""
    if isinstance(value, dict):
        return [snapshot(item, seen) for item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [snapshot(item, seen) for item in value]
    if callable(value) or isinstance(value, Gpu):
        return None
    if isinstance(value, Enum) or not type(value).__module__.startswith("strata_vllm"):
        return value.tolist() if isinstance(value, np.ndarray) else repr(value)
    if id(value) in seen:
        return type(value)
    seen[id(value)] = value
    names = [field.name for field in fields(value)] if is_dataclass(value) else vars(value)
    return {name: snapshot(getattr(value, name, None), seen) for name in names}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lookup_changes_nothing(seed):
    def ask_about_everything(engine):
        for request in engine.planner.requests.of(POLLING, WAITING):
            engine.planner.may_load_async(request)
            engine.ask(request, local=2, fork=3)
            assert engine.ask(request) == engine.ask(request)

    plain, asked = run_schedule(seed), run_schedule(seed, ask_about_everything)
    assert plain.plans == asked.plans
    assert vars(plain.gpu) == vars(asked.gpu)
    assert snapshot(plain.planner, {}) == snapshot(asked.planner, {})


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_held_once_the_requests_have_left(seed):
    engine = run_schedule(seed)
    for request in list(engine.planner.requests):
        engine.finish(request)
    engine.settle()
    engine.planner.clear_dram()
    assert not engine.planner.has_work and not engine.gpu.pins
    assert not any(extent.pins or extent.slots for extent in engine.planner.cache.extents.values())
    engine.planner.forget_all()
    snapshot(engine.planner, reachable := {})
    assert not any(isinstance(value, Extent | Request) for value in reachable.values())
