"""What the worker reports about its files and drives, when they change or fail."""

import errno
import math
import os
import threading
import time
from types import SimpleNamespace

import pytest

from harness.rig import Rig, load, reads_of, save
from harness.strata import wait_until
from strata_vllm.protocol import (
    DriveStatus,
    Erase,
    ErasureSeen,
    FileAdded,
    FileCorrupt,
    FileDeleted,
    Plan,
    Prefetch,
    Report,
)
from strata_vllm.storage.erasure import MAX_RECORDS
from strata_vllm.storage.extent import FileId
from strata_vllm.storage.folder import Folder
from strata_vllm.storage.posix import PosixFile
from strata_vllm.worker import catalog, drive, extent_reader, worker
from tests.fixtures.extents import flip, make_newer
from tests.worker.test_worker import succeeded

NAMESPACE = "0" * 32


def open_rig(folder):
    return Rig([[4096] * 2], 16, 4, folder, {"io": "posix", "staging_size": "32MiB"}, gpu=None)


@pytest.fixture(autouse=True)
def quick_scans(monkeypatch):
    monkeypatch.setattr(catalog, "_SCAN_S", 0.01)


@pytest.fixture
def rig(tmp_path):
    """Has four files, which `rig.files` lists as the jobs that wrote them."""
    with open_rig(tmp_path) as rig:
        rig.files = [rig.writes(list(range(blocks)))[0] for blocks in range(1, 5)]
        assert [type(event) for event in rig.run(*rig.files).file_events] == [FileAdded] * 4
        yield rig


@pytest.fixture
def clock(monkeypatch):
    """Lets a test move the drives' clock ahead."""
    clock = SimpleNamespace(ahead_s=0.0, sleep=time.sleep)
    clock.monotonic = lambda: time.monotonic() + clock.ahead_s
    for module in ("drive", "reads", "transfer", "worker", "writes"):
        monkeypatch.setattr(f"strata_vllm.worker.{module}.time", clock)
    return clock


@pytest.fixture
def failing(monkeypatch):
    """Maps an extent's name to the error that opening its file gives."""
    errors, real_open = {}, extent_reader.open_extent

    def open_extent(path):
        if code := errors.get(path.name[:32]):
            raise OSError(code, os.strerror(code))
        return real_open(path)

    monkeypatch.setattr(extent_reader, "open_extent", open_extent)
    monkeypatch.setattr(catalog, "open_extent", open_extent)
    return errors


@pytest.fixture
def hang(rig, monkeypatch):
    """Reads and writes of pages wait until `hang.over` is set."""
    hang, move = SimpleNamespace(began=threading.Event(), over=threading.Event()), PosixFile._move

    def hanging(*arguments):
        hang.began.set()
        assert hang.over.wait(60)
        move(*arguments)

    monkeypatch.setattr(PosixFile, "_move", hanging)
    yield hang
    hang.over.set()


def path_of(rig, file):
    return Folder(rig.disk_path).path(str(FileId(file.name, NAMESPACE, 0)))


def read(rig, file):
    return rig.run(load(reads=reads_of([file], [15])))


def step(rig, plan=None):
    rig.worker.begin(plan or Plan())
    rig.worker.collect()
    return rig.worker.report().file_events


def next_events(rig, count=1):
    events = []
    wait_until(lambda: events.extend(step(rig)) or len(events) >= count, 10)
    return events


def catalog_of(rig):
    return rig.worker.disk.drives[0].catalog


def scan(rig):
    """Waits until the catalog has seen all that has happened so far, without a step."""
    catalog_of(rig).rescan()
    assert catalog_of(rig).scanned.wait(10)


def all_exist(rig):
    return all(path_of(rig, file).exists() for file in rig.files)


@pytest.mark.parametrize("byte", [9, 100, 4096], ids=["version", "header", "page"])
def test_damage_is_reported_with_the_failed_job(rig, byte):
    flip(path_of(rig, file := rig.files[0]), 8 * byte)
    report = read(rig, file)
    assert (succeeded(report), report.file_events) == (False, [FileCorrupt(file.name)])
    events = step(rig, Plan(deletes={file.name: math.inf})) or next_events(rig)
    assert events == [FileDeleted(file.name, 0, 0)]
    assert not path_of(rig, file).exists()


def test_a_start_removes_a_damaged_version_and_leaves_a_newer_format(rig):
    damaged, newer = (path_of(rig, file) for file in rig.files[:2])
    flip(damaged, 8 * 9)
    make_newer(newer)
    with open_rig(rig.disk_path) as restarted:
        names = {event.name for event in restarted.handshake.file_events}
        assert names == {file.name for file in rig.files[2:]}
        wait_until(lambda: not damaged.exists(), 10)
    assert newer.exists()


@pytest.mark.parametrize("back_after_s", [0, 0.2])
def test_a_missing_file_is_reported_with_the_failed_job_and_again_when_it_is_back(
    rig, back_after_s
):
    path = path_of(rig, file := rig.files[0])
    moved = path.rename(rig.disk_path / "elsewhere")
    report = read(rig, file)
    assert (succeeded(report), report.file_events) == (False, [FileDeleted(file.name, 0, 0)])
    time.sleep(back_after_s)
    with catalog_of(rig).folder.mutex:
        moved.rename(path)
        catalog_of(rig).folder.invalidate()  # as the next full scan does
    assert [(type(event), event.name) for event in next_events(rig)] == [(FileAdded, file.name)]


def test_events_name_the_drive(tmp_path):
    with Rig([[4096]], 4, 0, [tmp_path / "0", tmp_path / "1"], {"io": "posix"}) as rig:
        added = [rig.run(*rig.writes(list(range(n)))).file_events[0] for n in (1, 2)]
    assert {event.drive for event in added} == {0, 1}
    assert all(list(tmp_path.glob(f"{event.drive}/*/{event.name}*")) for event in added)


def test_a_file_that_a_replica_has_used_stays_and_is_reported_again(rig):
    used, unused = rig.files[:2]
    Folder(rig.disk_path).touch(path_of(rig, used).name, later := used.used_at + 0.002)
    time.sleep(0.002)
    events = step(rig, Plan(deletes={file.name: file.used_at for file in (used, unused)}))
    events += next_events(rig, 2 - len(events))
    events.remove(FileDeleted(unused.name, 0, 0))
    assert [(e.name, e.used_at) for e in events] == [(used.name, pytest.approx(later, abs=1e-4))]
    assert [path_of(rig, file).exists() for file in (used, unused)] == [True, False]


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM])
def test_a_process_limit_loses_no_file_and_no_drive(rig, failing, clock, code):
    for _ in range(4):
        failing.update({file.name: code for file in rig.files[:3]})
        for file in rig.files[:3]:
            report = read(rig, file)
            assert (succeeded(report), report.file_events) == (False, [])
        assert succeeded(read(rig, rig.files[3]))
        clock.ahead_s += drive.UNREADABLE_AFTER_S
    assert all_exist(rig)


def test_a_process_limit_does_not_pause_writes(rig, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr("strata_vllm.storage.folder.open_extent", refuse)
        assert not succeeded(rig.run(*rig.writes(list(range(5)))))
    assert succeeded(rig.run(*rig.writes(list(range(5)))))


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_one_failing_file_is_dropped_only_after_a_minute_on_a_working_drive(
    rig, failing, clock, code
):
    bad, good = rig.files[:2]
    failing[bad.name] = code
    for _ in range(5):
        assert read(rig, bad).file_events == []
    assert succeeded(read(rig, good))
    assert read(rig, bad).file_events == []
    clock.ahead_s += drive.UNREADABLE_AFTER_S
    assert read(rig, bad).file_events == [FileCorrupt(bad.name)]


def test_a_file_is_not_blamed_while_nothing_shows_that_the_drive_works(rig, failing, clock):
    failing[rig.files[0].name] = errno.EIO
    for _ in range(5):
        assert read(rig, rig.files[0]).file_events == []
        clock.ahead_s += drive.UNREADABLE_AFTER_S


def test_a_successful_read_clears_a_file_s_record(rig, failing, clock):
    file = rig.files[0]
    for _ in range(5):
        failing[file.name] = errno.EIO
        assert read(rig, file).file_events == []
        failing.clear()
        assert succeeded(read(rig, file))
        clock.ahead_s += drive.UNREADABLE_AFTER_S


def test_a_drive_goes_offline_when_three_files_fail_and_returns_unasked(rig, failing, clock):
    failing.update({file.name: errno.EIO for file in rig.files[:3]})
    for file in (rig.files[0], rig.files[1], rig.files[3], rig.files[2], rig.files[0]):
        assert read(rig, file).file_events == []
    assert read(rig, rig.files[1]).file_events == [DriveStatus(0, 0, online=False)]
    assert not succeeded(read(rig, rig.files[3]))
    assert not succeeded(rig.run(*rig.writes(list(range(5)))))
    assert DriveStatus(0, 0, online=False) in rig.worker.handshake().file_events
    failing.clear()
    clock.ahead_s += drive.RETRY_S + 1
    assert [e for e in step(rig) if not isinstance(e, FileAdded)] == [DriveStatus(0, 0, True)]
    assert all(succeeded(read(rig, file)) for file in rig.files)


def test_a_hung_drive_is_offline_until_its_call_returns_and_keeps_its_files(rig, hang, clock):
    rig.start(load(reads=reads_of(rig.files[:1], [15])))
    assert hang.began.wait(10)
    clock.ahead_s += drive.STALL_S + 1
    report = rig.finish()
    assert (succeeded(report), report.file_events) == (False, [DriveStatus(0, 0, online=False)])
    clock.ahead_s += drive.RETRY_S + 1
    assert step(rig) == []
    hang.over.set()
    assert next_events(rig) == [DriveStatus(0, 0, online=True)]
    assert all(succeeded(read(rig, file)) for file in rig.files)


@pytest.mark.parametrize("kind", ["load", "prefetch", "write"])
def test_any_job_fails_at_its_deadline(rig, hang, clock, kind):
    (reads,) = reads_of(rig.files[:1], [3])
    jobs = {"load": load(reads=[reads]), "prefetch": Prefetch(reads)}
    job = jobs.get(kind) or rig.writes(list(range(5)))[0]
    job.timeout_s = 2
    rig.start(job)
    assert hang.began.wait(10)
    clock.ahead_s += 3
    rig.worker.collect()
    report = rig.worker.report()
    assert ([result.failed for result in report.results], report.file_events) == ([True], [])


def test_a_drain_gives_up_on_a_copy_that_never_ends(rig, monkeypatch):
    monkeypatch.setattr(worker, "STALL_S", 0.05)
    monkeypatch.setattr(worker.Transfer, "end_copy", lambda transfer: None)
    rig.start(save([0], [0]))
    rig.worker.drain(0.2)
    assert rig.worker.report().counts["errors", "device"] == 1


def test_a_header_that_fails_at_the_start_is_retried_less_and_less_often(rig, failing):
    failing[rig.files[0].name] = errno.EIO
    with open_rig(rig.disk_path) as restarted:
        assert len(restarted.handshake.file_events) == 3
        time.sleep(0.7)
        assert 2 <= restarted.worker.report().counts["errors", "read_error"] <= 9
        failing.clear()
        assert [event.name for event in next_events(restarted)] == [rig.files[0].name]


def test_a_listing_that_fails_does_not_stop_the_start(rig, monkeypatch):
    scandir, is_failing = os.scandir, True

    def failing_scandir(path):
        if is_failing and str(rig.disk_path) in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing_scandir)
    with open_rig(rig.disk_path) as restarted:
        assert restarted.handshake.file_events == []
        is_failing = False
        assert {event.name for event in next_events(restarted, 4)} == {f.name for f in rig.files}


def test_an_idle_server_keeps_one_event_for_each_file(rig):
    known = rig.files[0]
    with open_rig(rig.disk_path) as replica:
        for blocks in range(5, 12):
            replica.run(*(writes := replica.writes(list(range(blocks)))))
            scan(rig)
            path_of(rig, writes[0]).unlink()
        path_of(rig, known).unlink()
    scan(rig)
    events = step(rig)
    events.remove(FileDeleted(known.name, 0, 0))
    assert sorted(event.name for event in events) == sorted(file.name for file in rig.files[1:])
    assert all(isinstance(event, FileAdded) for event in events)


def test_an_erasure_follows_its_files_events_though_they_are_removed_later(rig):
    Folder(rig.disk_path).start_erasure(b"operator")
    wait_until(lambda: not catalog_of(rig).folder.names(), 10)
    assert [type(event) for event in step(rig)] == [FileDeleted] * 4 + [ErasureSeen]


def test_an_idle_server_keeps_few_erasures_and_forgets_none(rig):
    operator = Folder(rig.disk_path)
    for number in range(MAX_RECORDS + 20):
        operator.start_erasure(b"%8d" % number, before=1.0 if number else math.inf)
        catalog_of(rig).folder.refresh()
    events = step(rig)
    assert [type(event) for event in events] == [FileDeleted] * 4 + [ErasureSeen] * MAX_RECORDS
    assert events[4].before == math.inf
    assert catalog_of(rig).is_erased(rig.files[0])


def test_work_for_a_hung_catalog_does_not_pile_up(rig, clock):
    own, report = catalog_of(rig), Report()
    with own.folder.mutex:
        for number in range(50):
            names = dict.fromkeys([f"{number:032x}", rig.files[0].name], 1.0)
            rig.worker.begin(Plan([Erase(b"%8d" % number, id=100 + number)], [], names, names))
            clock.ahead_s += drive.STALL_S + 1
            rig.worker.collect()
            report.aggregate(rig.worker.report())
        assert max(map(len, (own._deletes, own._touches, own._erase_jobs))) == 1
    assert [result.failed for result in report.results] == [True] * 50
    wait_until(lambda: not list(rig.disk_path.glob("*/*.strata")), 10)
