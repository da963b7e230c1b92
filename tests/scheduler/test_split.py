"""When a helper computes the head of a load, how much of it, and what becomes of its blocks."""

import pytest

from strata_vllm.protocol import Load, StepSize, StepTime
from strata_vllm.scheduler.request import Offer, WaitForLoad
from tests.scheduler.engine import BLOCK, Engine, sliding_window

DOCUMENT, OTHER = "abcdefghijklmnopqrstuvwx", "yxwvutsrqponmlkjihgfedcb"


def timed(disk=100, prefill=100, *texts, **options):
    """Rates are in blocks a second. A decode step takes as long as two blocks of prefill."""
    options = {"layerwise": "never", "step_tokens": 16 * BLOCK} | options
    engine = Engine(**options).with_files(DOCUMENT, *texts)
    engine.measure(link=1e6, disk=disk, prefill=prefill)
    for _ in range(3):
        engine.measure(prefill=prefill)
    engine.report(steps=[StepTime(StepSize(1), 2.1 / (prefill or 100))])
    return engine


def start(engine, text=DOCUMENT, local=0):
    request = engine.start(text, local, may_split=True)
    return request, next(job for job in engine.step().jobs if isinstance(job, Load))


def chunk(engine):
    """Runs the helper for a step, and returns the blocks that it computes."""
    if not (helper := engine.planner.plan_helper()):
        return 0
    begin = helper.computed_tokens
    engine.planner.on_helper_scheduled(stop := helper.stop_tokens(begin, engine.config))
    return (stop - begin) // BLOCK


def head(engine):
    """All that helpers compute while the drive makes no progress."""
    return sum(iter(lambda: chunk(engine), 0))


def first_goal(engine):
    helper = engine.planner.plan_helper()
    return helper.goal_tokens // BLOCK if helper else 0


def decoding(engine, count):
    for number in range(count):
        engine.compute(engine.start(chr(0x100 + number), max_save_tokens=0))


def test_the_drive_reads_from_the_end_in_pieces_that_a_helper_can_replace():
    engine = timed()
    _, load = start(engine)
    pieces = [engine.letters(read.targets) for read in load.reads]
    assert pieces == [DOCUMENT[at : at + 2] for at in range(22, -1, -2)]


@pytest.mark.parametrize(("disk", "blocks"), [(10_000, 4), (30, 1)])
def test_a_piece_lies_between_a_sixteenth_of_a_step_and_an_extent(disk, blocks):
    _, load = start(timed(disk))
    assert {len(read.targets) for read in load.reads} == {blocks}


def test_a_request_that_may_not_split_is_read_in_order_and_gets_no_helper():
    engine = timed()
    engine.start(DOCUMENT)
    (load,) = engine.step().jobs
    assert (engine.sources(load), len(load.reads), head(engine)) == (("", DOCUMENT), 6, 0)


@pytest.mark.parametrize(("disk", "goal"), [(30, 18), (100, 10), (1000, 0)])
def test_the_gpu_s_share_follows_the_two_rates(disk, goal):
    start(engine := timed(disk))
    assert first_goal(engine) == goal


def test_the_share_shrinks_as_the_drive_gets_on():
    _, load = start(engine := timed())
    engine.report(read_bytes={load.id: 12 * engine.block_bytes})
    assert first_goal(engine) == 4


def test_a_helper_keeps_steps_short():
    start(engine := timed())
    assert chunk(engine) == 6


def test_the_request_gets_the_helper_s_blocks_when_the_rest_has_been_read():
    request, load = start(engine := timed(), local=2)
    blocks = chunk(engine)
    helper_id = engine.planner.splitter.helper.id
    assert engine.step().trims == {load.id: len(load.reads) - blocks // 2}
    assert engine.counts["split_tokens", ""] == blocks * BLOCK
    assert (len(engine.gpu.pins), engine.gpu.replaced) == (blocks, {})
    engine.end(load)
    places = [(helper_id, 0, position) for position in range(2, 2 + blocks)]
    assert (engine.gpu.replaced, engine.gpu.pins) == ({(request.id, 0, 2): places}, {})
    assert engine.planner.plan_helper() is None


@pytest.mark.parametrize("end", ["failure", "abort"])
def test_a_load_that_is_not_used_lets_the_helper_s_blocks_go(end):
    request, load = start(engine := timed())
    assert chunk(engine)
    if end == "abort":
        engine.finish(request)
    engine.end(load, failed=end == "failure")
    assert (engine.gpu.replaced, engine.gpu.pins, engine.planner.plan_helper()) == ({}, {}, None)


def test_a_hybrid_s_windows_are_always_read():
    _, load = start(engine := timed(30, groups=sliding_window(2)))
    head(engine)
    (needed,) = engine.step().trims.values()
    assert "WX" in "".join(engine.letters(read.targets) for read in load.reads[:needed])
    engine.end(load)
    assert [group for _, group, _ in engine.gpu.replaced] == [0]


def test_a_head_in_dram_is_computed_only_if_enough_is_read_after_it():
    engine = timed().with_dram(DOCUMENT[:12])
    start(engine)
    assert first_goal(engine) == 0


def test_one_helper_serves_the_loads_in_turn():
    engine = timed(100, 100, OTHER)
    loads = [start(engine, text)[1] for text in (DOCUMENT, OTHER)]
    head(engine)
    assert set(engine.step().trims) == {load.id for load in loads}


@pytest.mark.parametrize(("decodes", "blocks"), [(0, 6), (3, 2), (200, 0)])
def test_a_helper_takes_only_what_rides_along_with_decodes_that_would_lose_more(decodes, blocks):
    decoding(engine := timed(), decodes)
    start(engine)
    assert chunk(engine) == blocks


def test_more_waiting_readers_outweigh_more_decodes():
    decoding(engine := timed(100, 100, OTHER, "zyx" * 8), 2)
    start(engine)
    start(engine, OTHER)
    start(engine, "zyx" * 8)
    assert chunk(engine) == 6


def test_a_hit_takes_the_gpu_as_a_miss_would_if_the_drive_alone_is_slower():
    decoding(engine := timed(disk=30), 50)
    start(engine)
    assert (chunk(engine), engine.planner.splitter.helper.goes_last) == (8, False)


def test_a_helper_counts_the_prefills_ahead_of_it():
    engine = timed()
    engine.start("z" * 30)
    start(engine)
    assert first_goal(engine) == 0


@pytest.mark.parametrize(("disk", "hit"), [(30, 24), (20, 0)])
def test_only_a_far_slower_disk_is_given_up(disk, hit):
    assert timed(disk).hit(DOCUMENT, may_split=True) == hit


@pytest.mark.parametrize(("disk", "cancelled"), [(30, False), (5, True)])
def test_only_a_far_slower_disk_cancels_a_split_load(disk, cancelled):
    _, load = start(engine := timed(30))
    for _ in range(20):
        engine.measure(disk=disk)
    assert engine.step().cancels == [load.id] * cancelled


@pytest.mark.parametrize(("free_blocks", "goal"), [(1000, 10), (13, 6), (2, 0)])
def test_a_full_pool_shortens_the_head(free_blocks, goal):
    start(engine := timed())
    engine.gpu.free_blocks = free_blocks
    assert first_goal(engine) == goal


def test_a_helper_gives_its_blocks_up_to_a_waiting_request():
    start(engine := timed())
    engine.gpu.free_blocks = 60
    assert chunk(engine)
    engine.add("z" * 50)
    assert engine.planner.plan_helper() is None


def test_a_helper_takes_no_request_s_place_in_the_batch():
    start(engine := timed(max_num_seqs=2))
    assert chunk(engine)
    decoding(engine, 1)
    engine.add("z")
    assert engine.planner.plan_helper() is None


@pytest.mark.parametrize(("lora_id", "helps"), [(0, True), (1, True), (2, False)])
def test_a_helper_takes_no_other_adapter_s_slot(lora_id, helps):
    request, _ = start(engine := timed())
    request.lora_id = 1
    engine.add("z").lora_id = lora_id
    assert bool(chunk(engine)) == helps


def test_a_follower_of_the_load_does_not_need_the_helper_s_blocks():
    start(engine := timed())
    engine.gpu.free_blocks = 52
    assert chunk(engine)
    engine.gpu.free_blocks = 30
    assert isinstance(engine.admit(engine.add(DOCUMENT)), WaitForLoad)
    assert engine.planner.plan_helper()


def test_a_hybrid_s_helper_needs_blocks_for_its_windows_too():
    goals = []
    for groups in (None, sliding_window(2)):
        start(engine := timed(30, groups=groups))
        engine.gpu.free_blocks = 24
        goals.append(first_goal(engine))
    assert goals[0] > goals[1] > 0


@pytest.mark.parametrize("lack", ["blocks", "place"])
def test_a_slower_disk_is_given_up_if_no_helper_could_run(lack):
    decoding(engine := timed(30, max_num_seqs=2), 1 + (lack == "place"))
    engine.gpu.free_blocks = 30 if lack == "blocks" else 1000
    assert engine.hit(DOCUMENT, may_split=True) == 0


def test_a_helper_does_not_make_up_for_slow_windows():
    assert timed(40, groups=sliding_window(20)).hit(DOCUMENT, may_split=True) == 0
    assert timed(40, groups=sliding_window(2)).hit(DOCUMENT, may_split=True) == 24


@pytest.mark.parametrize(("disk", "blocks"), [(30, 4), (100, 0)])
def test_an_untimed_prefill_is_tried_once_beside_a_long_read(disk, blocks):
    start(engine := timed(disk, prefill=None))
    assert head(engine) == blocks


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_dropped_while_a_layerwise_load_that_the_helper_may_have_hit_can_fail(fails):
    engine = timed(50, layerwise="auto").with_dram("zzzz")
    engine.add("other requests are waiting")
    _, load = start(engine)
    offer = engine.admit(engine.add("zzzz"))
    assert isinstance(offer, Offer) and offer.layerwise
    assert head(engine)
    plan = engine.step()
    assert not plan.trims
    engine.end(*(job for job in plan.jobs if isinstance(job, Load)), failed=fails)
    chunk(engine)
    assert bool(engine.step().trims) != fails
    engine.end(load)
    assert bool(engine.gpu.replaced) != fails


@pytest.mark.parametrize("event", ["erasure", "pause", "new weights"])
def test_a_helper_stops_for_good(event):
    start(engine := timed())
    assert chunk(engine)
    if event == "erasure":
        engine.planner.erase_all()
    elif event == "new weights":
        engine.planner.mark_weights_stale()
    assert engine.planner.plan_helper(paused=event == "pause") is None
    assert engine.planner.plan_helper() is None


def test_the_blocks_of_several_chunks_follow_each_other():
    request, load = start(engine := timed(30))
    blocks = head(engine)
    assert blocks > 6
    engine.end(load)
    assert [place[2] for place in engine.gpu.replaced[request.id, 0, 0]] == [*range(blocks)]


def test_the_helper_leaves_the_drive_what_it_reads_in_a_few_steps():
    start(engine := timed())
    assert head(engine) == 18


@pytest.mark.parametrize("prefill", [None, 100])
def test_an_untimed_disk_is_read_by_extents_with_no_helper(prefill):
    _, load = start(engine := timed(None, prefill))
    assert ({len(read.targets) for read in load.reads}, head(engine)) == ({4}, 0)


def test_nothing_is_tried_before_any_step_has_been_timed():
    engine = Engine(layerwise="never").with_files(DOCUMENT)
    engine.measure(disk=30)
    start(engine)
    assert engine.planner.plan_helper() is None


def test_a_first_prefill_that_was_held_up_does_not_end_splits():
    start(engine := timed(30, prefill=None))
    engine.measure(prefill=1)
    assert head(engine) == 4
    engine.measure(prefill=100)
    assert first_goal(engine) >= 18


def test_the_first_step_has_no_helper():
    assert Engine().planner.plan_helper() is None


def test_a_trial_is_not_begun_for_a_short_read():
    start(engine := timed(100, prefill=None))
    assert engine.planner.plan_helper() is None


def test_a_piece_has_a_sixteenth_of_a_large_step():
    _, load = start(timed(30, step_tokens=32 * BLOCK))
    assert {len(read.targets) for read in load.reads} == {2}


def test_a_layerwise_load_is_not_cut():
    _, load = start(timed(layerwise="always"))
    assert [len(read.targets) for read in load.reads] == [4] * 6


def test_a_cancelled_load_s_helper_goes_to_the_next():
    engine = timed(30, 100, OTHER)
    _, load = start(engine)
    start(engine, OTHER)
    assert engine.planner.plan_helper().load.job is load
    engine.finish(engine.planner.splitter.helper.load.request)
    assert engine.planner.plan_helper().load.job is not load


def test_a_load_that_has_ended_is_no_reader():
    decoding(engine := timed(100, 100, OTHER), 1)
    engine.end(start(engine, OTHER)[1])
    start(engine)
    assert chunk(engine) == 2


def test_a_helper_that_has_moved_on_does_not_come_back():
    engine = timed(100, 100, OTHER)
    loads = [start(engine, text)[1] for text in (DOCUMENT, OTHER)]
    while engine.planner.plan_helper().load.job is loads[0]:
        chunk(engine)
    engine.end(loads[1])
    for _ in range(5):
        engine.measure(disk=10)
    assert engine.planner.plan_helper() is None


def test_requests_that_wait_for_room_to_load_count_as_readers():
    others = [letter * 24 for letter in "mn"]
    decoding(engine := timed(100, 100, *others, gpu_blocks=60, placement="flat", dram=0), 2)
    engine.gpu.free_blocks = 1000
    start(engine)
    for text in others:
        engine.admit(engine.add(text, may_split=True))
    engine.step()
    assert chunk(engine) == 6


def test_the_drive_s_queue_turns_no_hit_away_where_there_are_helpers():
    start(engine := timed(150, 100, OTHER))
    engine.gpu.free_blocks = 0
    assert (engine.hit(OTHER, may_split=True), engine.hit(OTHER)) == (24, 0)


def test_room_is_needed_only_for_what_the_gpu_lacks():
    engine = timed(30)
    engine.gpu.free_blocks = 30
    request = engine.add(DOCUMENT, may_split=True)
    assert engine.ask(request, local=12).tokens == 12 * BLOCK
    engine.admit(request, local=12)
    assert engine.planner.plan_helper().max_tokens == 24 * BLOCK


@pytest.mark.parametrize(
    ("decodes", "prefilled", "helps"), [(0, 29, True), (0, 0, False), (30, 29, False)]
)
def test_running_requests_keep_the_blocks_that_they_will_need(decodes, prefilled, helps):
    decoding(engine := timed(30), decodes)
    start(engine)
    engine.compute(engine.start("z" * 30, max_save_tokens=0), prefilled)
    engine.gpu.free_blocks = 30
    assert bool(chunk(engine)) == helps


def test_a_window_needs_blocks_for_one_step_only():
    engine = timed(40, groups=sliding_window(2), step_tokens=4 * BLOCK)
    hits = []
    for free_blocks in (63, 64):
        engine.gpu.free_blocks = free_blocks
        hits.append(engine.hit(DOCUMENT, may_split=True))
    assert hits == [0, 24]


def test_the_base_model_s_helper_takes_no_lora_slot_and_one_other_adapter_stops_another_s():
    request, _ = start(engine := timed())
    engine.add("y").lora_id, engine.add("z").lora_id = 1, 2
    assert engine.planner.plan_helper()
    request.lora_id = 1
    assert engine.planner.plan_helper() is None


@pytest.mark.parametrize(("disk", "decodes", "blocks"), [(50, 0, 8), (100, 3, 0)])
def test_beside_a_prefill_a_helper_takes_half_a_step_or_nothing(disk, decodes, blocks):
    decoding(engine := timed(disk), decodes)
    start(engine)
    engine.start("z")
    assert chunk(engine) == blocks


@pytest.mark.parametrize(("decodes", "tokens"), [(20, 1), (100, 0)])
def test_tokens_ride_along_only_while_their_attention_costs_little(decodes, tokens):
    decoding(engine := timed(), decodes)
    start(engine, local=8)
    assert chunk(engine) == tokens
