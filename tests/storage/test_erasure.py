import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_vllm.storage import erasure
from strata_vllm.storage.erasure import MAX_RECORDS, Erased, Erasure
from strata_vllm.storage.folder import Folder
from tests.fixtures.extents import describe, store

records = st.builds(
    Erasure,
    st.integers(1, 2**64 - 1),
    st.binary(min_size=8, max_size=8),
    st.sampled_from(["", describe().namespace]),
    st.sampled_from([math.inf, 1.8e9]),
    st.booleans(),
)


@given(st.lists(records, min_size=1, max_size=MAX_RECORDS), st.data())
def test_records_come_back_and_a_damaged_one_erases_nothing(erasures, data):
    raw = bytearray(erasure.encode(erasures))
    assert erasure.decode(raw) == erasures
    assert 512 + len(raw) <= 4096
    at = data.draw(st.integers(0, len(raw) - 1))
    raw[at] ^= 1 << data.draw(st.integers(0, 7))
    del erasures[at * len(erasures) // len(raw)]
    assert erasure.decode(raw) == erasures


def listener(root):
    seen = []
    (folder := Folder(root, on_erasure=seen.append)).refresh()
    return folder, seen


def test_no_covered_file_is_published_until_somebody_has_finished_the_erasure(folder):
    gone, kept = store(folder, describe()), store(folder, describe(model="other"))
    Folder(folder.root).start_erasure(b"operator", describe().namespace)
    with pytest.raises(Erased):
        store(folder, describe(1))
    assert store(folder, describe(1, model="other")).exists()
    folder.finish_erasures()
    assert (gone.exists(), kept.exists()) == (False, True)
    assert store(folder, describe()).exists()
    assert not list(folder.root.glob("*/*.tmp"))


def test_whoever_comes_late_to_an_erasure_leaves_the_new_files(folder):
    store(folder, describe())
    (late := Folder(folder.root)).start_erasure(b"operator")
    folder.refresh()
    folder.finish_erasures()
    again = store(folder, describe())
    late.finish_erasures()
    assert again.exists()


def test_a_server_sees_each_later_erasure_once(folder):
    folder.start_erasure(b"too soon")
    server, seen = listener(folder.root)
    for token in (b"first...", b"first...", b"second.."):
        folder.start_erasure(token)
        folder.finish_erasures()
        server.refresh()
    (folder.root / "strata.lock").unlink()
    Folder(folder.root).start_erasure(b"third...")
    server.refresh()
    assert [each.token for each in seen] == [b"first...", b"second..", b"third..."]


def test_a_server_that_has_missed_records_erases_everything(folder):
    server, seen = listener(folder.root)
    for number in range(MAX_RECORDS + 1):
        folder.start_erasure(b"%8d" % number, describe(model="other").namespace, before=1)
    server.refresh()
    assert [(each.namespace, each.before) for each in seen] == [("", math.inf)]
    assert (folder.root / "strata.lock").stat().st_size <= 4096


def test_an_erasure_by_age_leaves_a_file_that_was_written_again_meanwhile(folder):
    headers = [describe(prompt) for prompt in range(20)]
    for header in headers:
        store(folder, header, used_at=1e9)
    (eraser := Folder(folder.root)).start_erasure(b"operator", before=1.5e9)
    eraser.finish_erasures(
        lambda files: [store(folder, h, used_at=2e9) for h in headers if files > 4]
    )
    assert len(list(folder.root.glob("*/*.strata"))) == 20
