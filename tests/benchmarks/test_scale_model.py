import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.scale import gpu, race, systems
from benchmarks.scale.host import Host
from benchmarks.scale.pacing import BIN_S, Event, Ledger, Stream, Work
from benchmarks.scale.results import Part, write_report
from benchmarks.scale.run import conditions
from benchmarks.scale.server import kv
from benchmarks.scale.workloads import Documents, Replay
from benchmarks.serving.client import Answer
from benchmarks.serving.deployment import Round
from strata_vllm.config import MIB, parse_settings
from strata_vllm.storage.posix import probe_direct

BLOCK = 64
DOCUMENTS = Documents(Host(dram_gib=2), seconds=10, per_second=2)


def test_a_prefill_costs_more_later_in_a_prompt():
    assert gpu.step_seconds([(65_536, 8192)]) > 2 * gpu.step_seconds([(0, 8192)])


def test_decodes_share_the_weights_but_not_their_contexts():
    one = gpu.step_seconds([(100, 1)])
    assert gpu.step_seconds([(100, 1)] * 16) < 1.5 * one
    assert gpu.step_seconds([(100_000, 1)] * 4) > 3 * one


@pytest.fixture
def ledger(tmp_path):
    return Ledger.create(tmp_path, dict.fromkeys(Work, 100) | {Work.DISK_WRITE: 50})


def test_reads_and_writes_share_the_drive_and_the_link_is_duplex(ledger):
    ends = [ledger.reserve(work, 100, earliest=10) for work in Work]
    assert ends == pytest.approx([11, 13, 11, 11, 11, 12])
    assert ledger.reserve(Work.DISK_READ, 100, earliest=20) == pytest.approx(21)


def test_the_timeline_shows_when_work_was_done(ledger):
    ledger.reserve(Work.DISK_READ, 100 * 1.5 * BIN_S, earliest=21 * BIN_S)
    timeline = ledger.timeline(20 * BIN_S, 23 * BIN_S)
    assert timeline[Work.DISK_READ] == pytest.approx([0, 1, 0.5, 0])
    assert not timeline[Work.PREFILL].any()


def test_a_stream_waits_for_an_event_without_blocking(ledger):
    stream, later = Stream(ledger), Event(time.monotonic() + 1000)
    stream.wait(later)
    stream.enqueue(Work.TO_GPU, 200)
    assert later.elapsed_time(stream.record()) == pytest.approx(2000)
    assert not stream.record().query()


def test_only_direct_io_takes_the_modelled_drive_s_time(ledger, tmp_path):
    if refusal := probe_direct(str(tmp_path)):
        pytest.skip(refusal)
    ledger.set_rates(dict.fromkeys(Work, 5 * MIB))
    script = (
        "import mmap, os, sys; data = mmap.mmap(-1, 1 << 20)\n"
        "os.write(os.open(sys.argv[1], os.O_CREAT | os.O_WRONLY), data)\n"
        "os.preadv(os.open(sys.argv[1], os.O_DIRECT), [data], 0)"
    )
    began, command = time.monotonic(), [sys.executable, "-Sc", script, tmp_path / "file"]
    subprocess.run(command, env=os.environ | ledger.environment(), check=True)
    timeline = ledger.timeline(began, ended := time.monotonic())
    assert ended - began >= 0.2
    assert timeline[Work.DISK_READ].sum() * BIN_S == pytest.approx(0.2)
    assert not timeline[Work.DISK_WRITE].any()


@pytest.mark.parametrize(
    ("first_token", "blocks", "wrong"),
    [
        (8, [1, 2, 3, 5], set()),
        (8, [1, 3, 2, 5], {2, 3}),
        (8, [1, 2, 4, 5], {4}),  # never written
        (9, [1, 2, 3, 5], {1, 2, 3}),  # the same tokens after another first one
    ],
)
def test_the_check_finds_each_block_with_wrong_kv(first_token, blocks, wrong):
    pages, (rows,) = np.zeros((6, BLOCK, 128), np.uint8), kv.sample_rows(1, 128)
    tokens = list(range(8, 8 + 4 * BLOCK))
    checked, written = kv.RequestKv(tokens, 1, [1, 2, 3, 0], BLOCK).advance(0, len(tokens))
    written.write(pages, rows)
    assert not len(checked.blocks)
    hit = kv.RequestKv([first_token, *tokens[1:]], 1, blocks, BLOCK)
    checked, _ = hit.advance(3 * BLOCK, 1)
    assert checked.wrong_blocks(pages, rows) == wrong
    assert not len(hit.advance(3 * BLOCK + 1, 1)[0].blocks)


def test_a_seed_fixes_the_requests_and_every_seed_has_the_same_load():
    first, again, other = (DOCUMENTS.requests(seed) for seed in (0, 0, 1))
    assert first == again != other
    for requests in first, other:
        assert sum(request.arrival_s >= DOCUMENTS.lead_in_s for request in requests) == 20


def test_a_trace_fills_the_cache_with_each_conversation_s_last_turn(tmp_path):
    turns = [(0, [1, 2, 3]), (1, [7, 8, 9]), (2, [1, 2, 3, 4]), (101, [1, 2, 3, 4, 5]), (200, [6])]
    lines = (
        json.dumps({"timestamp": 1000 * second, "input_length": 512 * len(ids), "hash_ids": ids})
        for second, ids in turns
    )
    (tmp_path / "trace").write_text("\n".join(lines))
    replay = Replay(Host(), seconds=10, speed=0.5, path=tmp_path / "trace", start_s=100)
    (request,), (other, earlier) = replay.requests(0), replay.fill(0)
    assert request.arrival_s == replay.lead_in_s + 2
    assert (len(other), earlier) == (3 * 512, request.prompt[: 4 * 512])


def test_sizes_in_a_label_are_scaled(tmp_path):
    host = Host(scale=8)
    strata = systems.scaled_system("strata:staging_size=1GiB", host, tmp_path)
    with strata.launch(host.budget(), tmp_path) as launch:
        settings = parse_settings(launch.settings)
    assert (settings.chunk_size, settings.staging_size) == (MIB, 128 * MIB)
    assert (
        settings.dram_size // host.budget().model.bytes_per_token == (64 << 30) // gpu.TOKEN_BYTES
    )


def part(system, ttft_s, seed=0):
    counts = dict.fromkeys(["computed", "gpu", "external", "disk", "disk_read", "disk_written"], 1)
    one = Round("", 1, 1, [Answer(0, 1, "", ttft_s, [1])], counts, 0)
    timeline = {work.name.lower(): [0.25] * 4 for work in Work}
    return Part("w", conditions(DOCUMENTS), system, seed, {}, "", [], 1, one, 0, 0, timeline, 0, 0)


def test_the_race_is_against_the_sweep_s_best(tmp_path, monkeypatch):
    gains, ran = {"block_size=1024": 0.2, "eviction_policy=arc": 0.1, "n_read_threads=4": -0.1}, []

    def run(group, system, seed, *_):
        ran.append(system.label)
        yield part(system.label, 1 - sum(gains[c] for c in gains if c in system.label), seed)

    monkeypatch.setattr(race, "run", run)
    own = race.Race(tmp_path, tmp_path, tmp_path, 1, [])
    own.sweep({"w": DOCUMENTS}, "offloader", 0)
    ran.clear()
    own.sweep({"w": DOCUMENTS}, "offloader", 0)
    own.race({"w": DOCUMENTS}, ["strata", "offloader"], range(1))
    assert ran == ["strata", "offloader:block_size=1024,eviction_policy=arc"]


def test_the_report_compares_equal_seeds_and_conditions_only(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.report._draw", lambda *_: False)
    monkeypatch.setattr("benchmarks.scale.results._draw_timeline", lambda *_: None)
    parts = [part("strata", 1), part("strata", 9, seed=1), part("offloader", 3), part("lmcache", 2)]
    parts.append(replace(part("lmcache", 0.1), conditions="another host", other_cpu=0.5))
    write_report("scale", parts, tmp_path)
    ours, *_, elsewhere = json.loads((tmp_path / "scale.json").read_text())["rows"]
    assert (ours["ttft_s"], ours["ttft_by_run"]) == (5, "1-9")
    assert (ours["ttft_vs_peer"], ours["ttlt_vs_peer"], ours["drive_pct"]) == (2, 1.5, 50)
    assert (ours["disturbed"], elsewhere["disturbed"]) == (None, 1)
