"""All that the simulation knows of Strata's private state: the conservation checks, and seams."""

import functools
from collections import Counter
from itertools import chain, pairwise

import msgspec
from vllm.v1.request import RequestStatus

from strata_vllm import connector
from strata_vllm.cache.extent import ABSENT, DISK, DRAM, READABLE
from strata_vllm.cache.manager import CacheManager, DramFill, FileWrite
from strata_vllm.config import parse_settings
from strata_vllm.scheduler import coalescing, loads, planner, split
from strata_vllm.scheduler.loads import PendingLoad
from strata_vllm.scheduler.request import LOADING
from strata_vllm.scheduler.save_queue import PendingSave
from strata_vllm.vllm_compat import scheduler as adapter
from tests.simulation.model import BLOCK


def install(patch, clock):
    patch.setattr(adapter, "Planner", functools.partial(planner.Planner, clock=clock))
    patch.setattr(coalescing, "LEAST_SHARED_TOKENS", 2 * BLOCK)
    patch.setattr(connector, "parse_settings", _parse_tiny_sizes)


def split_at_random(patch, rng):
    def plan_chunk(splitter, helper, readers):
        helper.goal_tokens = helper.max_tokens
        helper.chunk_tokens = BLOCK * rng.choice((0, 1, 1, 2, 3, 8))
        return helper.chunk_tokens and helper.computed_tokens < helper.goal_tokens

    def cut(_, group, first, stop, splits):
        starts = range(first, stop, rng.choice((1, 2, 5)) if splits else 1 << 20)
        return list(pairwise([*starts, stop]))

    patch.setattr(split.Splitter, "_plan_chunk", plan_chunk)
    patch.setattr(loads.Loads, "_cut", cut)


def client_request_id(engine, request_id):
    """A helper computes the KV of the request that it helps."""
    helper = _planner(engine).splitter.helper
    return helper.load.request.id if helper and helper.id == request_id else request_id


def watch_for_full_disk(patch, on_full):
    """Writes reserve their room when they are planned, long before the folder shows it."""
    start_write = CacheManager._start_write

    def watched(cache, extent, placement, from_gpu):
        if extent.disk_bytes > cache.usage.free(DISK):
            on_full()
        return start_write(cache, extent, placement, from_gpu)

    patch.setattr(CacheManager, "_start_write", watched)


def _parse_tiny_sizes(extra_config):
    """Tiers are smaller than an operator may ask for, so that a few tiny extents fill them."""
    sizes = {key: extra_config[key] for key in ("dram_size", "disk_size")}
    others = {key: value for key, value in extra_config.items() if key not in sizes}
    return msgspec.structs.replace(parse_settings(others), **sizes)


def _planner(engine):
    return engine.connector._scheduler.planner


def request_weight_check(engine):
    _planner(engine).mark_weights_stale()


def readable_extents(engine):
    return {name for name, e in _planner(engine).cache.extents.items() if e.file is READABLE}


def check_conservation(engine):
    """Every slot, pin and byte has exactly one holder. This is true after every step."""
    books = _planner(engine)
    records = [*(job.record for job in books.jobs._open.values()), *books.save_queue._deferred]
    saves = [record for record in records if isinstance(record, PendingSave)]
    records += [save.reservation for save in saves]
    fills = [record for record in records if isinstance(record, DramFill)]
    writes = [record for record in records if isinstance(record, FileWrite)]
    loads = [record for record in records if isinstance(record, PendingLoad)]
    pins = Counter(
        chain(
            (reservation.extent for reservation in (*fills, *writes)),
            (span.extent for load in loads for span in load.offer.match.spans),
            *(pinned.extents for pinned in books.prefetcher._pinned.values()),
        )
    )
    # An extent that was dropped under a job is known only to that job.
    extents = {*books.cache.extents.values(), *pins}
    assert {e: e.pins for e in extents if e.pins} == dict(pins), "an extent's pin leaks"
    _check_dram(engine, books.cache, extents, fills)
    _check_disk(books.cache.usage, extents, writes)
    _check_gpu_pins(engine, saves, loads)
    _check_requests(engine, books)


def _check_dram(engine, cache, extents, fills):
    slots = [*cache._free_slots, *(slot for holder in (*extents, *fills) for slot in holder.slots)]
    assert sorted(slots) == list(range(engine.setup.slots)), "slots leak or are shared"
    used = (len(slots) - len(cache._free_slots)) * engine.setup.slot_bytes * engine.setup.shards
    assert cache.usage.used[DRAM] == used <= cache.usage.capacity[DRAM], "DRAM bytes leak"
    incoming = {extent: extent.incoming for extent in extents if extent.incoming}
    assert incoming == {fill.extent: len(fill.slots) for fill in fills}, "a fill leaks"


def _check_disk(usage, extents, writes):
    used = sum(e.disk_bytes for e in extents if e.writing or e.file is not ABSENT)
    assert usage.used[DISK] == used, "disk bytes leak"
    assert {e for e in extents if e.writing} == {write.extent for write in writes}, "a write leaks"
    writing = [sum(w.extent.dram_bytes for w in writes if w.from_gpu == gpu) for gpu in (0, 1)]
    assert [usage.writing_from_dram, usage.writing_from_gpu] == writing, "written bytes leak"


def _check_gpu_pins(engine, saves, loads):
    """A block's references are those of vLLM's requests and of Strata's saves and split loads."""
    scheduler, pool = engine.scheduler, engine.pool
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    tables = [table for manager in managers for table in manager.req_to_blocks.values()]
    tables += [engine.taken_blocks, *(blocks for _, blocks in scheduler.deferred_frees)]
    holders = Counter(block.block_id for table in tables for block in table if not block.is_null)
    holders.update(block for save in saves for block in save.blocks)
    holders.update(block for load in loads for head in load.head.values() for block in head)
    assert all(pool.blocks[b].ref_cnt == n for b, n in holders.items()), "a GPU pin leaks"
    assert pool.get_num_free_blocks() == len(pool.blocks) - 1 - len(holders), "GPU blocks leak"


def _check_requests(engine, books):
    unfinished = {id for id, r in engine.scheduler.requests.items() if not r.is_finished()}
    helpers = {id for id in unfinished if id.startswith("strata-helper")}
    assert len(helpers) <= 1, "a helper leaks"
    assert {request.id for request in books.requests} == unfinished - helpers, "a request leaks"
    assert set(books.requests[LOADING]) == set(books._loads._background), "a load leaks"
    for request in books.requests:
        status = engine.scheduler.requests[request.id].status
        assert request.is_running or status != RequestStatus.RUNNING, f"{request.state} runs"


def check_idle(engine):
    """With nothing to do nothing is held, and the index and the policy agree with the extents."""
    check_conservation(engine)
    books = _planner(engine)
    cache, loads, saves, prefetcher = books.cache, books._loads, books.save_queue, books.prefetcher
    assert not (books.jobs or books.requests or engine.connector._scheduler.requests)
    assert not (books.splitter.helper or engine.scheduler.requests), "a helper leaks"
    assert not (loads._spans or any(loads._held_blocks.values())), "a load leaks"
    assert not (saves.unverified or saves._direct_writes or saves.blocks_bound_for_dram)
    assert not (prefetcher.queue or prefetcher._pinned or prefetcher._reading_bytes)
    assert not any(runner.connector._rank.worker._open for runner in engine.runners)

    extents = cache.extents.values()
    servable = {e for e in extents if e.file is READABLE or len(e.slots) == len(e.keys)}
    assert all(e in servable or e.file is not ABSENT for e in extents), "an empty extent leaks"
    index = cache.index
    found = [*chain(*(table.values() for table in index._tables.values()))]
    found += chain(*(others for table in index._overlaps.values() for others in table.values()))
    assert dict(Counter(found)) == {e: len(e.keys) for e in servable}, "keys leak"
    for tier in DRAM, DISK:
        evictable = [e for group in cache.policy.order.groups(tier) for e in group.members[tier]]
        held = {extent for extent in extents if extent.held_bytes(tier)}
        assert len(evictable) == len(held) and set(evictable) == held, "an extent cannot be evicted"
