"""Chosen schedules. Times are on the simulation's clock, so they are the same on any machine."""

import pytest
from vllm.v1.request import RequestStatus

from harness.models import prompt
from strata_vllm.worker.drive import RETRY_S
from tests.simulation.conftest import DOCUMENT, PARKED, STORED
from tests.simulation.faulty_disk import FAILING, FULL, HUNG, SLOW
from tests.simulation.model import SHAPES


def spoil_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + bytes(byte ^ 0x40 for byte in data[4096:]))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layerwise", ["always", "never"])
@pytest.mark.parametrize("shape", SHAPES)
def test_restores_from_both_tiers(start, shape, layerwise, ranks):
    identical = ranks > 1 and shape == "mla_with_indexer"
    world = start(shape=shape, layerwise=layerwise, ranks=ranks, identical_ranks=identical)
    assert world.serve(DOCUMENT) == {}
    assert world.serve(DOCUMENT) == {"dram": STORED}
    world.restart()
    assert world.serve(DOCUMENT) == {"disk": STORED}
    assert world.serve(DOCUMENT) == {"dram": STORED}
    shards = {path.stem[-1] for path in world.disk.files()}
    assert len(shards) == (1 if identical else ranks)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_next_turn_hits_the_generated_blocks(start, shape):
    world = start(shape=shape)
    first = world.ask(prompt(100), 40)
    world.engine.run()
    world.restart()
    assert world.serve([*first.all_token_ids, *prompt(30, 1)]) == {"disk": 128}


@pytest.mark.parametrize("shape", ["window", "mamba"])
def test_a_hybrid_learns_where_prompts_fork(start, shape):
    world = start(shape=shape)
    hits = [world.serve(prompt(160) + prompt(100, seed)) for seed in (1, 2, 3)]
    assert hits == [{}, {}, {"dram": 160}]


@pytest.mark.parametrize(("length", "hit"), [(1, 0), (16, 0), (255, 240), (256, 240), (257, 256)])
@pytest.mark.parametrize("layerwise", ["always", "never"])
def test_one_token_is_left_to_compute(start, length, hit, layerwise):
    world = start(layerwise=layerwise)
    world.serve(prompt(length))
    assert world.serve(prompt(length)).get("dram", 0) == hit


@pytest.mark.parametrize("slots", [0, 4])
def test_a_prompt_larger_than_dram_reaches_the_disk(on_disk, slots):
    assert on_disk(slots=slots).serve(DOCUMENT) == {"disk": STORED}


@pytest.mark.parametrize("max_requests", [1, 8])
@pytest.mark.parametrize("slots", [0, 8, 256])
def test_a_burst_reads_its_document_once(on_disk, slots, max_requests):
    world = on_disk(slots=slots, max_requests=max_requests)
    world.serve(DOCUMENT)
    once = world.count("bytes", "disk_read")
    world.restart()
    requests = [world.ask(DOCUMENT + prompt(5, seed), 2) for seed in range(50)]
    world.engine.run()
    assert all(map(world.answered, requests))
    assert world.count("bytes", "disk_read") == once
    assert world.count("coalesced_requests") > 0


def test_requests_that_overlap_in_part_share_that_part(on_disk):
    world = on_disk(layerwise="never")
    world.ask(DOCUMENT[:161]), world.ask(DOCUMENT), world.ask(DOCUMENT[:241])
    world.engine.run()
    assert world.count("hit_tokens", "disk") + world.count("hit_tokens", "dram") == STORED


def test_without_coalescing_each_request_loads(on_disk):
    world = on_disk(layerwise="never", coalesce=False, slots=0)
    world.ask(DOCUMENT), world.ask(DOCUMENT)
    world.engine.run()
    assert world.count("hit_tokens", "disk") == 2 * STORED


@pytest.mark.parametrize("fate", ["abort", "damage"])
def test_a_lost_leader_strands_nobody(on_disk, fate):
    world = on_disk(layerwise="never")
    if fate == "damage":
        spoil_pages(world.disk.files()[0])
    leader, *followers = [world.ask(DOCUMENT) for _ in range(4)]
    world.step_until(lambda: leader.status == PARKED)
    if fate == "abort":
        world.engine.scheduler.finish_requests(leader.request_id, RequestStatus.FINISHED_ABORTED)
    began = world.runtime.now
    world.engine.run()
    assert all(map(world.answered, followers))
    assert world.runtime.now - began < 5  # far from the limit on waiting
    world.engine.check_idle()


@pytest.mark.parametrize(
    "setup",
    [{"chunk_tokens": 48}, {"prefix_caching": False}, {"shape": "mamba", "step_tokens": 64}],
    ids=str,
)
def test_a_cold_prefix_is_computed_once(start, setup):
    world = start(**setup)
    requests = [world.ask(DOCUMENT[:256] + prompt(20, seed)) for seed in range(1, 5)]
    world.engine.run()
    assert all(map(world.answered, requests))
    assert world.engine.computed_tokens == 256 + 4 * 20


def test_a_short_request_does_not_wait_behind_the_disk(on_disk):
    world = on_disk()
    world.serve(prompt(40, 1))
    world.engine.scheduler.reset_prefix_cache()
    world.disk.fault = SLOW
    long, short = world.ask(DOCUMENT), world.ask(prompt(40, 1))
    world.step_until(short.is_finished)
    assert world.count("hit_tokens", "dram") == 32
    assert long.status == PARKED


def test_a_load_runs_while_the_batch_is_full(on_disk):
    world = on_disk(max_requests=1, step_tokens=64)
    prefill, restore = world.ask(prompt(400, 1)), world.ask(DOCUMENT)
    world.step_until(
        lambda: restore.request_id in world.engine.scheduler.finished_recving_kv_req_ids
    )
    assert prefill.num_computed_tokens < 400


@pytest.mark.parametrize(("slots", "tier"), [(256, "dram"), (0, "disk")])
def test_a_queued_request_is_prefetched_if_there_is_room(on_disk, slots, tier):
    # The pool holds one of the two, so the second has to queue.
    world = on_disk(gpu_blocks=32, slots=slots)
    world.ask(prompt(300, 1), 30), world.ask(DOCUMENT)
    world.engine.run()
    assert world.count("hit_tokens", tier) == STORED


def test_small_reads_go_before_large_ones(start):
    world = start(slots=0, layerwise="never", gpu_blocks=64)
    documents = [prompt(321, 1), prompt(305, 2), prompt(113, 3)]
    for document in documents:
        world.serve(document)
    world.engine.scheduler.reset_prefix_cache()
    _, large, small = [world.ask(document) for document in documents]
    world.step_until(lambda: small.is_finished() or large.is_finished())
    assert small.is_finished()


def test_restores_that_compete_for_a_small_pool_all_finish(start):
    world = start(gpu_blocks=24, layerwise="never")
    documents = [prompt(200, seed) for seed in range(8)]
    for document in documents:
        world.serve(document)
    world.restart()
    requests = [
        world.ask(document, 200 if n < 2 else 30)
        for n, document in enumerate([d[:150] for d in documents])
    ]
    world.engine.run()
    assert all(map(world.answered, requests))
    assert sum(request.num_preemptions for request in requests) > 0
    world.engine.check_idle()


def test_a_disk_slower_than_prefill_is_left_alone_and_tried_again(on_disk):
    world = on_disk(slots=0, token_s=1e-4)
    world.serve(prompt(400, 1))
    world.disk.fault = SLOW
    hits = [world.serve(DOCUMENT) for _ in range(8)]
    assert hits[0] == {"disk": STORED}
    assert hits[-1] == {}
    world.disk.fault = None
    world.runtime.sleep(31)
    assert world.serve(DOCUMENT) == {"disk": STORED}


def test_a_load_is_abandoned_once_the_disk_proves_too_slow(start):
    world = start(shape="mla_with_indexer", slots=16, token_s=1e-4)
    world.serve(prompt(481))
    world.restart()
    world.serve(prompt(400, 1))
    world.disk.fault, began = SLOW, world.runtime.now
    request = world.ask(prompt(481))
    world.step_until(request.is_finished)
    assert request.has_failed_kv_load
    assert world.answered(request)
    assert world.runtime.now - began < 2.5  # its 30 files would take 3 s


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layerwise", ["always", "never"])
def test_damage_costs_a_recompute_and_is_stored_again(on_disk, layerwise, ranks):
    world = on_disk(layerwise=layerwise, ranks=ranks)
    spoil_pages(world.disk.files()[-1])
    assert world.serve(DOCUMENT) == {}
    assert world.count("errors", "bad_checksum") >= 1
    world.restart()
    assert world.serve(DOCUMENT) == {"disk": STORED}


@pytest.mark.parametrize("layerwise", ["always", "never"])
def test_a_hung_disk_is_taken_out_while_dram_goes_on(on_disk, layerwise):
    world = on_disk(layerwise=layerwise, ranks=2)
    world.disk.fault = HUNG
    assert world.serve(DOCUMENT) == {}
    assert world.count("errors", "hung_disk") == 2
    assert world.serve(DOCUMENT) == {"dram": STORED}
    world.disk.fault = None
    world.runtime.sleep(RETRY_S + 1)
    world.serve(prompt(100, 1))
    world.serve(prompt(100, 2))
    world.restart()
    assert world.serve(prompt(100, 2)) == {"disk": 96}


@pytest.mark.parametrize("fault", [FULL, FAILING, HUNG], ids=["full", "failing", "hung"])
def test_with_no_writes_every_request_ends_and_dram_serves(start, fault):
    world = start()
    world.disk.fault = fault
    requests = [world.ask(prompt(40, seed)) for seed in range(100)]
    world.engine.run()
    assert all(map(world.answered, requests))
    assert world.count("errors", "hung_disk" if fault is HUNG else "write_error") >= 1
    assert not world.disk.files()
    assert world.serve(prompt(40, 99)) == {"dram": 32}


def test_lookups_that_load_nothing_leave_no_pins(on_disk):
    world = on_disk()
    requests = [world.ask(DOCUMENT) for _ in range(10)]
    for request in requests * 100:
        world.engine.connector.get_num_new_matched_tokens(request, 0)
    world.engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    world.engine.run()
    world.engine.check_idle()


@pytest.mark.parametrize(("limit", "hit"), [(0, 0), (100, 96), ("100", 0), (-1, 0)])
def test_a_request_can_limit_what_is_stored(start, limit, hit):
    world = start()
    world.ask(DOCUMENT, 40, extra_args={"kv_transfer_params": {"max_offload_tokens": limit}})
    world.engine.run()
    assert world.serve(DOCUMENT).get("dram", 0) == hit


@pytest.mark.parametrize(
    ("params", "hit"),
    [
        ({"lmcache.skip_save": True}, 0),
        ({"lmcache.skip_save": "true", "max_offload_tokens": 100}, 0),
        ({"lmcache.skip_save": False}, STORED),
        ({"lmcache.max_offload_tokens": 0}, 0),
        ({"lmcache.max_offload_tokens": 100, "max_offload_tokens": 200}, 96),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", ["full", "window"])
def test_a_request_can_opt_out_in_lmcache_s_words(start, shape, params, hit):
    world = start(shape=shape)
    world.ask(DOCUMENT, 40, extra_args={"kv_transfer_params": params})
    world.engine.run()
    assert bool(world.disk.files()) == bool(hit)
    assert world.serve(DOCUMENT).get("dram", 0) == hit


def test_equal_drives_take_turns(start):
    world = start(drives=2, slots=32)
    world.serve(DOCUMENT)
    on_first = sum(path.parent.parent.name == "0" for path in world.disk.files())
    assert (on_first, len(world.disk.files())) == (5, 10)
    world.restart()
    assert world.serve(DOCUMENT) == {"disk": STORED}


def test_a_prefix_that_the_gpu_holds_does_not_block_a_load_behind_it(on_disk):
    world, system_prompt = on_disk(max_requests=1, step_tokens=64), prompt(64, 2)
    world.serve(system_prompt + prompt(5, 3))
    prefill = world.ask(prompt(400, 1))
    world.ask(system_prompt + prompt(5, 4))
    restore = world.ask(DOCUMENT)
    world.step_until(lambda: restore.num_computed_tokens)
    assert restore.status == PARKED
    assert prefill.num_computed_tokens <= 128


@pytest.mark.parametrize("past_a_block", [1, 2, 3])
@pytest.mark.parametrize("shape", ["window", "mamba"])
def test_a_hybrid_s_next_turn_hits_when_the_template_drops_tokens(start, shape, past_a_block):
    """Reasoning templates end a prompt with tokens that the next turn's history lacks."""
    world, first_turn = start(shape=shape), prompt(160 + past_a_block)
    world.serve(first_turn, 40)
    assert world.serve(first_turn[:-4] + prompt(60, 1)) == {"dram": 144}


@pytest.mark.parametrize(
    "setup",
    [{}, {"overlap": False}, {"step_tokens": 64}, {"chunk_tokens": 48}, {"slots": 0}],
    ids=str,
)
@pytest.mark.parametrize("shape", ["window", "mamba"])
def test_every_turn_of_a_hybrid_hits_when_the_template_drops_tokens(start, shape, setup):
    """Later turns start from a load, and the first leaves another's prompt, so it owes two."""
    world, system_prompt = start(shape=shape, **setup), prompt(64, 9)
    world.serve(system_prompt + prompt(40, 8))
    turn = system_prompt + prompt(97)
    world.serve(turn, 20)
    for seed, hit in enumerate([144, 208, 272, 336], 1):
        if seed % 2 == 0:
            world.restart()
        turn = turn[:-4] + prompt(68, seed)
        assert sum(world.serve(turn, 20).values()) == hit
    assert sum(world.serve(system_prompt + prompt(40, 7)).values()) == 64


def loads_in_the_background(world, tokens):
    before = world.count("hit_tokens", "dram") + world.count("hit_tokens", "disk")
    assert world.engine.scheduler.reset_prefix_cache()
    request = world.ask(tokens)
    world.step_until(lambda: request.num_computed_tokens)
    parked = request.status == PARKED
    world.engine.run()
    assert world.count("hit_tokens", "dram") + world.count("hit_tokens", "disk") > before
    return parked


def test_auto_loads_layer_by_layer_from_dram(start):
    world = start()
    world.serve(DOCUMENT)
    assert not loads_in_the_background(world, DOCUMENT)


def test_auto_loads_in_the_background_from_a_disk_that_has_not_been_timed(on_disk):
    assert loads_in_the_background(on_disk(), DOCUMENT)


def test_auto_hides_a_slow_load_only_behind_enough_compute(on_disk):
    world = on_disk(slots=0, token_s=0.01)
    world.serve(prompt(400, 1))
    world.disk.fault = SLOW
    assert [world.serve(DOCUMENT) for _ in range(3)] == [{"disk": STORED}] * 3
    assert loads_in_the_background(world, DOCUMENT)
    assert not loads_in_the_background(world, DOCUMENT + prompt(150, 2))


def test_a_long_answer_reaches_the_disk_before_it_ends(start):
    """It is shorter than an extent, so only the time limit on an open extent stores it."""
    world = start(token_s=0.5)
    request = world.ask(prompt(20), 200)
    world.step_until(lambda: request.num_output_tokens >= 160)
    world.restart()
    assert world.serve(list(request.all_token_ids)).get("disk", 0) >= 96
