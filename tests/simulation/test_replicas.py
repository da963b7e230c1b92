"""Servers that share a folder, and what stays on a disk that is full."""

import math
import pickle
import random

import pytest

from harness.models import prompt
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES, Folder

# Long enough for the placement policy to learn from. The small disk holds about 64 of them.
TOKENS, STORED = 257, 256
SMALL_DISK = FOLDER_OVERHEAD_BYTES + 64 * 17_000


def one_offs(first=1000):
    return (prompt(TOKENS, seed) for seed in range(first, 1 << 30))


@pytest.mark.parametrize("evicted", ["shorter", "longer"])
def test_a_prefix_in_overlapping_extents_outlives_either_file(start, evicted):
    world, prefix = start(replicas=2, shape="mla_with_indexer"), prompt(33)
    prompts = [prefix, prefix + prompt(40, 1)]
    for engine, tokens in zip(world.engines, prompts, strict=True):
        engine.ask(tokens)
    world.idle_for(1)
    shorter, longer = sorted(world.disk.files(), key=lambda path: path.stat().st_size)
    for engine in world.engines:
        engine.serve(prompt(1))  # a step, to hear of the other's file
    Folder(world.root / "0").remove({(shorter if evicted == "shorter" else longer).name: math.inf})
    world.idle_for(1)

    assert [sum(engine.serve(prefix).values()) for engine in world.engines] == [32, 32]
    for seed in range(2, 16):  # more than DRAM holds
        world.serve(prompt(321, seed))
    world.restart()
    assert world.serve(prefix) == {"disk": 32}


def test_replicas_that_store_the_same_prefixes_at_once_keep_their_books(start):
    world, rng = start(replicas=2, disk_bytes=1_000_000), random.Random(0)
    for turn in range(300):
        document = prompt(33, rng.randrange(150 if rng.random() < 0.5 else 20))
        for replica, engine in enumerate(world.engines):
            if rng.random() < 0.7:
                engine.scheduler.reset_prefix_cache()
                engine.ask(document + prompt(rng.choice((1, 1, 40)), 1000 + 2 * turn + replica))
        world.run()
        for engine in world.engines:
            engine.check_idle()
    assert world.disk.lost, "the disk never filled"


def test_a_restart_of_one_replica_leaves_the_other_serving(start):
    world = start(replicas=2, slots=0)
    request = world.ask(document := prompt(321), 20)
    world.step_until(lambda: request.num_output_tokens)
    world.restart(1)
    world.idle_for(1)
    assert world.answered(request)
    assert world.engines[1].serve(document) == {"disk": 320}


def test_an_idle_replica_queues_no_more_events_than_the_folder_has_files(start):
    world, documents = start(replicas=2, slots=0, disk_bytes=SMALL_DISK), one_offs()
    busy, idle = world.engines

    def queued_bytes_after(writes):
        for _ in range(writes):
            busy.serve(next(documents))
            world.idle_for(0.1)
        idle.reports = []
        idle.serve(prompt(1))
        return len(pickle.dumps(idle.reports))

    queued_bytes_after(100)
    few, many = queued_bytes_after(100), queued_bytes_after(500)
    assert len(world.disk.files()) < 100
    assert many < 1.5 * few


def mixed_traffic(engine, rng, requests):
    """Prompts of which some come back, so that what the disk evicts is worth something."""
    for _ in range(requests):
        engine.serve(prompt(TOKENS, 1000 + rng.randrange(300)))


def test_a_dram_hit_on_a_full_disk_keeps_the_file(start):
    world, files, hits = start(disk_bytes=SMALL_DISK), {}, 0
    for seed in range(4):
        world.serve(prompt(TOKENS, seed))
        (files[seed],) = set(world.disk.files()) - set(files.values())
    for _ in range(200):
        mixed_traffic(world.engine, world.rng, 2)
        world.idle_for(0.3)
        had_file = files[seed := world.rng.randrange(4)].exists()
        world.disk.lost.clear()
        if world.serve(prompt(TOKENS, seed)) == {"dram": STORED} and had_file:
            hits += bool(world.count("evicted_blocks", "disk"))
            world.idle_for(0.3)
            assert files[seed] not in world.disk.lost
    assert hits > 20


def test_a_prefix_that_turns_hot_on_a_full_disk_survives_a_crash(start):
    world, hot = start(slots=256, disk_bytes=SMALL_DISK), prompt(TOKENS)
    mixed_traffic(world.engine, world.rng, 300)
    assert world.count("evicted_blocks", "disk")
    for _ in range(10):
        world.serve(hot)
        mixed_traffic(world.engine, world.rng, 2)
    world.idle_for(1)
    world.restart()
    assert world.serve(hot) == {"disk": STORED}


@pytest.mark.parametrize("slots", [0, 256])
def test_a_hot_set_keeps_its_hits_while_another_replica_scans(start, slots):
    world, scan = start(replicas=2, slots=slots, disk_bytes=2 * SMALL_DISK), one_offs()
    serving, scanning = world.engines
    hot_set, hits = [prompt(TOKENS, seed) for seed in range(45)], []
    for _ in range(9):
        for document in world.rng.sample(hot_set, len(hot_set)):
            hits.append(sum(serving.serve(document).values()))
            scanning.serve(next(scan))
            world.idle_for(0.3)
    hits = hits[len(hot_set) :]
    share = sum(hits) / (STORED * len(hits))
    print(f"With {slots} slots, the hot set keeps {share:.1%} of its hits")
    assert len(world.disk.lost) > 100, "the scan never filled the disk"
    assert share >= 0.9
