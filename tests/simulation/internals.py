"""All that the simulation knows of Strata's private state: the conservation checks, and seams."""

import functools

import msgspec

from strata_vllm import connector
from strata_vllm.config import parse_settings
from strata_vllm.scheduler import cohorts, planner
from strata_vllm.vllm_compat import scheduler as adapter
from tests.simulation.model import BLOCK


def install(patch, clock):
    patch.setattr(adapter, "Planner", functools.partial(planner.Planner, clock=clock))
    patch.setattr(cohorts, "LEAST_SHARED_TOKENS", 2 * BLOCK)
    patch.setattr(connector, "parse_settings", _parse_tiny_sizes)


def _parse_tiny_sizes(extra_config):
    """Tiers are smaller than an operator may ask for, so that a few tiny extents fill them."""
    sizes = {key: extra_config[key] for key in ("dram_size", "disk_size")}
    others = {key: value for key, value in extra_config.items() if key not in sizes}
    return msgspec.structs.replace(parse_settings(others), **sizes)


def _planner(engine):
    return engine.connector._scheduler.planner


def request_weight_check(engine):
    _planner(engine).doubt_weights()


def check_conservation(engine):
    """What holds after every step."""
    tiers = _planner(engine).tiers
    assert len(set(tiers.free_slots)) == len(tiers.free_slots) <= tiers.room.slots
    assert tiers.disk_used >= 0


def check_idle(engine):
    """What holds as well once the engine has nothing to do."""
    books = _planner(engine)
    tiers, extents = books.tiers, list(books.index.by_name.values())
    slots = [*tiers.free_slots, *(slot for extent in extents for slot in extent.slots)]
    assert sorted(slots) == list(range(engine.setup.slots)), "slots leak or are shared"
    assert not any(e.pins or e.incoming or e.writing for e in extents), "a pin leaks"
    assert all(e.on_disk or len(e.slots) == len(e.keys) for e in extents), "an empty extent"
    assert tiers.disk_used == sum(e.disk_bytes for e in extents if e.on_disk), "bytes leak"
    assert not (books.loads.parked or books.loads._claims or books.prefetcher.held_slots)
    assert not (books.prefilling or books._live or engine.connector._scheduler.requests)
    assert not any(runner.connector._rank.worker._open for runner in engine.runners)
