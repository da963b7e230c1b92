"""`inspect`, `verify` and `clear`."""

import contextlib
import errno
import itertools
import os
import random
import threading
import time

import pytest

from strata_vllm.cli import verify
from strata_vllm.device.pages import SECTOR
from strata_vllm.storage import manifest
from strata_vllm.storage.erasure import Erased
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES, Folder
from tests.fixtures.extents import FORMAT_1, describe, flip, make_newer, store

DAY = 86400
HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J\n"
ESCAPED = r"[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J\n"


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_inspect_counts_tokens_once_over_shards_groups_overlaps_and_drives(
    strata, folder, tmp_path
):
    drives, now, paths = [folder, Folder(tmp_path / "second")], time.time(), []
    for shard, drive in enumerate(drives):
        paths += [
            store(drive, describe(blocks=4, shard=shard), now - 3 * DAY),
            store(drive, describe(start=2, blocks=4, shard=shard), now - 7200),
            store(drive, describe(prompt=1, blocks=2, shard=shard), now - 7200),
            store(drive, describe(start=1, blocks=2, shard=shard, group=1, tokens=32), now - DAY),
        ]
    other = store(folder, describe(blocks=1, model="other"), now)
    roots = [drive.root for drive in drives]
    report = strata("inspect", *roots, f"{folder.root}/.", "--json")
    size = sum(path.stat().st_size for path in paths)
    assert report["models"][0] == {
        "model": "tiny",
        "namespace": describe().namespace,
        "shards": 2,
        "files": 8,
        "bytes": size,
        "tokens": (6 + 2) * 16,
        "newest_age_s": pytest.approx(7200, abs=600),
        "oldest_age_s": pytest.approx(3 * DAY, abs=600),
    }
    assert (report["models"][1]["tokens"], report["bytes"]) == (16, size + other.stat().st_size)
    row = strata("inspect", *roots).splitlines()[1].split()
    assert row[-5:] == ["128", "2h", "ago", "3d", "ago"]


def test_inspect_names_what_sets_a_model_s_latest_start_apart(strata, folder):
    def start(name, model, has_files=True, **factors):
        namespace = describe(model=name).namespace
        manifest.write(folder.root, namespace, manifest.Manifest(model, [namespace], factors))
        os.utime(folder.root / f"{namespace}.manifest", (next(clock),) * 2)
        if has_files:
            store(folder, describe(model=name))
        return namespace

    clock = itertools.count(1)
    copied = start("copied", "/old/path", weights="1", vllm="0.36.0")
    start("emptied", "org/a", has_files=False, weights="2")
    latest = start("latest", "org/a", has_files=False, weights="1", vllm="0.36.1", seed=HOSTILE)
    start("unrelated", "org/b", weights="3")
    (folder.root / f"{'0' * 32}.manifest").write_text('{"model": "org/a", "namespaces": []}')

    assert strata("inspect", folder.root, "--json")["differences"] == [
        {
            "model": "org/a",
            "namespace": latest,
            "other_namespace": copied,
            "factors": {"seed": [HOSTILE, None], "vllm": ["0.36.1", "0.36.0"]},
        }
    ]
    assert strata("inspect", folder.root).splitlines()[-1] == (
        f"org/a, as last started: {latest[:8]} differs from {copied[:8]} in: "
        f"seed ({ESCAPED}, not the default); vllm (0.36.1, not 0.36.0)."
    )


def test_inspect_and_verify_change_nothing(strata, folder):
    store(folder, describe())
    flip(store(folder, describe(1)), 200)
    before = snapshot(folder.root)
    assert "1 file could not be read" in strata("inspect", folder.root)
    strata("verify", folder.root, status=1)
    assert snapshot(folder.root) == before


@pytest.mark.parametrize("command", ["inspect", "verify", "clear"])
def test_a_wrong_path_is_an_error_and_a_foreign_folder_is_left_as_it_is(strata, tmp_path, command):
    assert f"{ESCAPED} is not a folder" in strata(command, tmp_path / HOSTILE, status=2)
    (tmp_path / "notes.txt").write_text("x")
    assert "0 files" in strata(command, tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "notes.txt": b"x"}


def test_an_error_from_the_system_is_one_line(strata, tmp_path):
    (tmp_path / "strata.lock").mkdir()
    assert strata("inspect", tmp_path, status=2).endswith("strata.lock: Is a directory\n")


@pytest.mark.parametrize("command", ["inspect", "clear"])
def test_a_name_from_a_header_stays_text(strata, folder, command):
    store(folder, describe(model=HOSTILE))
    assert ESCAPED in strata(command, folder.root)
    store(folder, describe(model=HOSTILE))
    assert strata(command, folder.root, "--json")["models"][0]["model"] == HOSTILE


def test_verify_passes_the_fixture_and_files_of_any_shape(strata, folder, monkeypatch):
    monkeypatch.setattr(verify, "_CHUNK_BYTES", 2 * SECTOR)
    for prompt, page_bytes in enumerate([[16], [4096, 4096], [1376, 48, 20000], [48] * 9]):
        store(folder, describe(prompt, blocks=13, page_bytes=page_bytes))
    assert strata("verify", folder.root, FORMAT_1, "--json")["whole_files"] == 5


@pytest.mark.parametrize("chunk_bytes", [SECTOR, 1 << 20])
def test_verify_finds_a_flipped_bit_anywhere(strata, folder, monkeypatch, chunk_bytes):
    monkeypatch.setattr(verify, "_CHUNK_BYTES", chunk_bytes)
    rng, expected = random.Random(0), {}
    # Five blocks of 48 and of 1376 bytes, each layer padded to a sector.
    regions = [
        ("bad_header", 12, 4096),
        ("bad_checksum", 4096, 4336),
        ("bad_padding", 4336, 8192),
        ("bad_checksum", 8192, 15072),
        ("bad_padding", 15072, 16384),
    ]
    for cause, start, stop in regions:
        for byte in (start, stop - 1, *rng.sample(range(start, stop), 8)):
            path = store(folder, describe(len(expected), blocks=5))
            flip(path, 8 * byte + rng.randrange(8))
            expected[str(path)] = cause
    store(folder, describe(999))
    report = strata("verify", folder.root, "--json", status=1)
    assert {file["path"]: file["cause"] for file in report["damaged"]} == expected
    assert report["whole_files"] == 1


def test_verify_names_short_and_swapped_files(strata, folder):
    short, swapped, source = (store(folder, describe(n)) for n in range(3))
    os.truncate(short, 2 * SECTOR)
    source.rename(swapped)
    output = strata("verify", folder.root, status=1)
    assert f"{short}: it has 8192 bytes" in output
    assert f"{swapped}: it holds another extent" in output


def test_a_newer_format_is_neither_damaged_nor_whole_nor_cleared(strata, folder):
    make_newer(path := store(folder, describe()))
    report = strata("verify", folder.root, "--json", status=2)
    assert ([f["cause"] for f in report["unchecked"]], report["damaged"]) == (["newer_format"], [])
    for flags in ([], ["--dry-run"]):
        assert "0 files, 0 B.\nLeft 1 file of a newer" in strata("clear", folder.root, *flags)
    assert path.exists()


@pytest.mark.parametrize(("code", "status"), [(errno.EIO, 1), (errno.EPERM, 2), (errno.ESTALE, 0)])
def test_verify_tells_a_failing_drive_from_a_refusal_and_an_eviction(
    strata, folder, monkeypatch, code, status
):
    def read(*arguments):
        raise OSError(code, os.strerror(code))

    store(folder, describe())
    monkeypatch.setattr(os, "preadv", read)
    assert strata("verify", folder.root, "--json", status=status)["whole_files"] == 0


def test_a_file_evicted_after_the_listing_is_not_damage(strata, folder, monkeypatch):
    evicted, _ = (store(folder, describe(n)) for n in range(2))
    real = verify._check_all
    victims = {evicted.name: float("inf")}
    monkeypatch.setattr(verify, "_check_all", lambda *a: (folder.remove(victims), real(*a)))
    assert "1 file whole (16 KiB), 0 damaged, 1 removed" in strata("verify", folder.root)


@pytest.fixture
def files(folder):
    now = time.time()
    return {
        f"{model} {days}": store(folder, describe(days, model=f"org/{model}"), now - days * DAY)
        for model in ("a", "ab")
        for days in (1, 8)
    }


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], []),
        (["--model", "org/a"], ["ab 1", "ab 8"]),
        (["--model", "org/ab/"], ["a 1", "a 8"]),
        (["--model", describe(model="org/a").namespace[:8]], ["ab 1", "ab 8"]),
        (["--older-than", "7d"], ["a 1", "ab 1"]),
        (["--older-than", "7d", "--model", "org/a"], ["a 1", "ab 1", "ab 8"]),
        (["--older-than", "2w"], ["a 1", "a 8", "ab 1", "ab 8"]),
    ],
    ids=str,
)
def test_clear_removes_what_was_asked_and_says_so(strata, folder, files, flags, kept):
    planned = strata("clear", folder.root, *flags, "--dry-run", "--json")
    report = strata("clear", folder.root, *flags, "--json")
    assert [key for key, path in files.items() if path.exists()] == kept
    assert report == planned | {"dry_run": False}
    assert (report["files"], report["bytes"]) == (4 - len(kept), (4 - len(kept)) * 4 * SECTOR)
    assert sum(model["files"] for model in report["models"]) == report["files"]
    folder.refresh()
    assert len(folder.names()) == len(kept)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "org"], "Models: org/a, org/ab"),
        (["--model", ""], "no model ''"),
        (["--older-than", "7"], "not an age"),
        (["--older-than", ""], "not an age"),
    ],
)
def test_clear_removes_nothing_on_a_slip(strata, folder, files, flags, message):
    assert message in strata("clear", folder.root, *flags, status=2)
    assert all(path.exists() for path in files.values())


def test_clear_takes_damaged_and_abandoned_files_but_no_write_in_progress(strata, folder):
    damaged, _, abandoned = (store(folder, describe(n)) for n in range(3))
    flip(damaged, 200)
    abandoned.rename(f"{abandoned}.{'0' * 16}.tmp")
    with folder.create(str(describe(9).file_id), SECTOR, 1.0) as (_, in_progress):
        assert "Removed 2 files" in strata("clear", folder.root, "--model", "tiny")
        assert list(folder.root.glob("*/*")) == [in_progress]


def test_all_three_run_beside_a_writer_that_evicts(strata, folder):
    folder.limit, stop, written = FOLDER_OVERHEAD_BYTES + 40 * 4 * SECTOR, threading.Event(), []

    def write():
        while not stop.is_set():
            with contextlib.suppress(Erased):
                written.append(store(folder, describe(len(written)), time.time()))

    store(folder, describe(model="first"))
    (writer := threading.Thread(target=write)).start()
    try:
        while len(written) < 200 and writer.is_alive():
            assert strata("inspect", folder.root, "--json")["unread_files"] == 0
            strata("verify", folder.root)
            strata("clear", folder.root)
        assert writer.is_alive()
    finally:
        stop.set()
        writer.join()
    folder.refresh()
    assert set(folder.names()) == {path.name for path in folder.root.glob("*/*")}
