import contextlib
import errno
import fcntl
import math
import multiprocessing
import os
import stat
import time

import psutil
import pytest

from strata_vllm.config import MIB
from strata_vllm.storage import folder as folder_module
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES, Folder, stored_namespaces
from tests.fixtures.extents import describe, file_bytes, make_newer, store

SMALL = file_bytes(describe())


def room_for(extents):
    return FOLDER_OVERHEAD_BYTES + extents * (SMALL + 256)


def fill(folder, count):
    """Oldest first."""
    return [store(folder, describe(prompt), used_at=1e9 + prompt) for prompt in range(count)]


def remove(folder, *paths):
    folder.remove({path.name: math.inf for path in paths})


def present(paths):
    return [path.exists() for path in paths]


def usage(root):
    """As `du --apparent-size` counts."""
    return sum(path.lstat().st_size for path in [root, *root.rglob("*")])


@contextlib.contextmanager
def holding_lock(folder):
    with (folder.root / "strata.lock").open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def raising(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


def write_share(root, limit, rank):
    folder, written, prompt = Folder(root), 0, 0
    folder.limit = limit
    while written < 5 * limit / 4:
        header = describe(prompt, 0, 1 + prompt % 7, [65536] * 3, f"model {rank // 2}", rank % 2)
        store(folder, header, used_at=1e9 + prompt)
        written, prompt = written + file_bytes(header), prompt + 1


def test_four_processes_write_five_times_the_budget_and_stay_within_it(folder):
    limit, samples = 16 * MIB, []
    folder.tidy()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=write_share, args=(folder.root, limit, n)) for n in range(4)]
    for rank in ranks:
        rank.start()
    while not samples or any(rank.is_alive() for rank in ranks):
        # A walk is no snapshot: with no lock it would count a file and the one that replaces it.
        with holding_lock(folder):
            samples.append(usage(folder.root))
        time.sleep(0.003)
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert 0.85 * limit < max(*samples, usage(folder.root)) <= limit
    assert not list(folder.root.rglob("*.tmp"))


def test_a_write_in_progress_counts_against_others_and_is_not_tidied_away(folder):
    other = Folder(folder.root)
    folder.limit = other.limit = room_for(2)
    (old,) = fill(folder, 1)
    with folder.create(str(describe(7).file_id), SMALL, 1.0) as (_, temporary):
        store(other, describe(8))
        other.tidy()
        assert present([old, temporary]) == [False, True]
        assert other.names() == [str(describe(8).file_id)]
    other.refresh()
    assert other.used == room_for(2)


def test_a_lower_limit_at_the_next_start_keeps_the_newest(folder):
    paths, restarted = fill(folder, 6), Folder(folder.root)
    restarted.limit = room_for(2)
    restarted.tidy()
    assert present(paths) == [False] * 4 + [True] * 2


def test_models_share_one_budget_by_age(folder):
    other = Folder(folder.root)
    folder.limit = other.limit = room_for(3)
    paths = fill(folder, 3)
    paths += [store(other, describe(n, model="other"), used_at=2e9) for n in range(2)]
    assert present(paths) == [False, False, True, True, True]


def test_tails_leave_before_heads_though_they_were_written_later(folder):
    folder.limit = room_for(10)
    paths = [store(folder, describe(start=3 * n), used_at=1e9 - n / 1000) for n in range(10)]
    restarted = Folder(folder.root)
    restarted.limit = folder.limit
    for prompt, writer in enumerate([folder, restarted, folder], 1):
        store(writer, describe(prompt), used_at=2e9)
    assert present(paths) == [True] * 7 + [False] * 3


def test_a_use_by_another_process_saves_a_file(folder):
    folder.limit = room_for(3)
    paths = fill(folder, 3)
    Folder(folder.root).touch(paths[0].name, 2e9)
    store(folder, describe(9))
    assert present(paths) == [True, False, True]


def test_others_see_each_file_that_comes_and_goes(folder):
    changes = []
    watcher = Folder(folder.root, lambda *change: changes.append(change))
    first, second = fill(folder, 2)
    watcher.refresh()
    assert sorted(changes) == sorted([(first.name, True), (second.name, True)])
    remove(folder, first, folder.path(str(describe(9).file_id)))
    watcher.refresh()
    second.unlink()
    watcher.invalidate()
    watcher.refresh()
    assert changes[2:] == [(first.name, False), (second.name, False)]
    assert watcher.used == FOLDER_OVERHEAD_BYTES


def test_only_its_own_files_are_deleted(folder, tmp_path):
    (own,) = fill(folder, 1)
    (precious := tmp_path / "precious").write_text("x")
    link, pipe, subfolder = (folder.path(str(describe(n).file_id)) for n in (1, 2, 3))
    for path in (link, pipe, subfolder):
        path.parent.mkdir(exist_ok=True)
    link.symlink_to(precious)
    os.mkfifo(pipe)
    subfolder.mkdir()
    names = ["notes.txt", "a.strata", "a.0123456789abcdef.tmp", f"{own.name}.bak"]
    files = [folder.root / own.name, *(own.with_name(name) for name in names)]
    for path in files:
        path.write_text("x")
    restarted = Folder(folder.root)
    restarted.limit = 0
    restarted.tidy()
    remove(restarted, link, pipe, subfolder)
    assert not own.exists()
    assert all(present([precious, link, pipe, subfolder, *files]))


def test_a_newer_format_is_counted_but_never_removed(folder):
    folder.limit = room_for(2)
    newer, old = fill(folder, 2)
    make_newer(newer)
    before = newer.read_bytes()
    remove(folder, newer)
    store(folder, describe(9))
    assert not old.exists()
    assert newer.read_bytes() == before


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o277, 0o777], ids=oct)
def test_everything_is_private_to_its_owner(folder, umask):
    before = os.umask(umask)
    try:
        fill(folder, 2)
    finally:
        os.umask(before)
    paths = [folder.root, *folder.root.rglob("*")]
    assert {stat.filemode(path.stat().st_mode) for path in paths} == {"drwx------", "-rw-------"}


@pytest.mark.parametrize("call", ["ftruncate", "pwritev", "utime", "rename"])
def test_a_failed_write_leaves_nothing_and_returns_its_room(folder, monkeypatch, call):
    descriptors = psutil.Process().num_fds()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, call, raising(errno.ENOSPC))
        store(folder, describe())
    assert not list(folder.root.glob("*/*"))
    assert folder.used == FOLDER_OVERHEAD_BYTES
    assert psutil.Process().num_fds() == descriptors
    assert store(folder, describe()).exists()


@pytest.mark.parametrize("excess", [1, MIB])
def test_an_extent_that_cannot_fit_evicts_nothing(folder, excess):
    folder.limit = room_for(2)
    paths = fill(folder, 2)
    size = folder.limit - FOLDER_OVERHEAD_BYTES - 256 + excess
    with pytest.raises(OSError, match="no room"), folder.create(str(describe(9).file_id), size, 1):
        pass
    assert all(present(paths))


def test_a_drive_that_others_have_filled_is_a_limit_too(folder, monkeypatch):
    paths = fill(folder, 3)
    full = os.statvfs_result((4096, 4096, 1000, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: full)
    paths.append(store(folder, describe(9)))
    assert present(paths) == [False, True, True, True]


def test_files_can_be_removed_from_a_drive_too_full_to_rewrite_the_lock(folder, monkeypatch):
    """As on a copy-on-write file system."""
    (path,) = fill(folder, 1)
    monkeypatch.setattr(os, "pwrite", raising(errno.ENOSPC))
    remove(folder, path)
    assert not path.exists()


def test_a_file_that_could_not_be_evicted_is_tried_again(folder, monkeypatch):
    folder.limit = room_for(2)
    paths = fill(folder, 2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Read-only"):
        patch.setattr(os, "unlink", raising(errno.EROFS))
        store(folder, describe(9))
    store(folder, describe(9))
    assert present(paths) == [False, True]


def test_a_held_lock_fails_changes_but_not_readers(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "_LOCK_TIMEOUT_S", 0.02)
    (path,), reader = fill(folder, 1), Folder(folder.root)
    with holding_lock(folder):
        with pytest.raises(OSError, match="locked"):
            store(folder, describe(9))
        with pytest.raises(OSError, match="locked"):
            remove(folder, path)
        reader.refresh()
        assert reader.names() == [path.name]
    assert store(folder, describe(9)).exists()


def test_a_folder_that_was_removed_whole_is_made_again(folder):
    fill(folder, 3)
    folder.root.rename(folder.root.with_name("gone"))
    path = store(folder, describe(9))
    assert (folder.names(), folder.used) == ([path.name], room_for(1))


def test_manifests_count_against_the_budget(folder):
    folder.limit = room_for(3)
    paths = fill(folder, 3)
    (manifest := folder.root / f"{'0' * 32}.manifest").write_text("{}")
    folder.tidy()
    assert present([manifest, *paths]) == [True, False, True, True]

    manifest.unlink()
    folder.tidy()
    assert folder.used == room_for(2)


def test_the_search_for_namespaces_stops_at_the_one_that_is_wanted(folder, tmp_path):
    headers = [describe(number, model=str(number)) for number in range(8)]
    first = min((store(folder, header).parent, header.namespace) for header in headers)[1]
    roots = [tmp_path / "missing", folder.root]

    assert stored_namespaces(roots) == {header.namespace for header in headers}
    assert {first} <= stored_namespaces(roots, until=[first]) < stored_namespaces(roots)
