"""SIGKILL during writes and evictions. STRATA_TEST_KILLS sets the number of rounds."""

import itertools
import os
import random
import signal
import time
import traceback
from collections import Counter

import numpy as np

from strata_vllm.config import MIB
from strata_vllm.storage.extent import FileId, read_header
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES, Folder
from tests.fixtures.extents import content, describe, load, store

ROUNDS = int(os.environ.get("STRATA_TEST_KILLS", "25"))
LIMIT = MIB


def open_folder(root):
    folder = Folder(root)
    folder.limit = LIMIT
    return folder


def write_forever(root, seed, ready):
    folder, rng = open_folder(root), random.Random(seed)
    for count in itertools.count():
        header = describe(rng.getrandbits(60), 0, rng.randint(1, 6), [8192, 1376, 20480])
        store(folder, header, used_at=time.time())
        if count % 5 == 4:
            folder.remove({rng.choice(folder.names()): float("inf")})
        if not count:
            os.write(ready, b".")


def kill_a_writer(root, seed, after_s):
    heard, ready = os.pipe()
    if not (writer := os.fork()):
        try:
            write_forever(root, seed, ready)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        os.close(ready)
        os.read(heard, 1)
        time.sleep(after_s)
    finally:
        os.kill(writer, signal.SIGKILL)
        os.close(heard)
    assert os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]) == -signal.SIGKILL


def test_a_killed_writer_leaves_whole_extents_and_no_stray_bytes(tmp_path):
    rng, seen, known = random.Random(0), Counter(), set()
    survivor = open_folder(tmp_path)
    for seed in range(ROUNDS):
        kill_a_writer(tmp_path, seed, rng.uniform(0, 0.03))
        left = list(tmp_path.glob("*/*"))
        assert sum(path.stat().st_size for path in left) + FOLDER_OVERHEAD_BYTES <= LIMIT
        seen["kills that left a temporary file"] += any(path.suffix == ".tmp" for path in left)

        # A server beside the dead one needs no restart to learn what it did last.
        survivor.refresh()
        restarted = open_folder(tmp_path)
        restarted.tidy()
        published = {path.name for path in left if path.suffix == ".strata"}
        assert {path.name for path in tmp_path.glob("*/*")} == published
        assert set(restarted.names()) == set(survivor.names()) == published
        for name in published:
            with (path := restarted.path(name)).open("rb") as file:
                header, _ = read_header(file.fileno(), FileId.parse(name))
            assert np.array_equal(load(path, header), content(header))
        seen.update({"extents read back": len(published), "seen to go": len(known - published)})
        known = published
    print(f"{ROUNDS} kills: {dict(seen)}")
    assert all(seen.values())
