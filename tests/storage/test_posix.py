import errno
import fcntl
import os

import numpy as np
import pytest

from strata_vllm.config import MIB
from strata_vllm.device.pages import SECTOR, host_buffer
from strata_vllm.storage.extent import Damaged
from strata_vllm.storage.posix import PosixFile, probe_direct
from strata_vllm.storage.rates import drive_rates, link_rates


def is_direct(fd):
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT


@pytest.fixture
def fd(tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        try:
            os.close(os.open(file.name, os.O_DIRECT))
        except OSError:
            pytest.skip("the temporary folder has no O_DIRECT")
        yield file.fileno()


def refuse(monkeypatch, name, code):
    """Fails the call only where it is direct."""
    real = getattr(os, name)

    def call(fd, buffers, offset):
        if is_direct(fd):
            raise OSError(code, os.strerror(code))
        return real(fd, buffers, offset)

    monkeypatch.setattr(os, name, call)


def round_trip(file):
    sent, received = host_buffer(3 * SECTOR).data, host_buffer(3 * SECTOR).data
    sent[:] = np.random.default_rng(0).integers(256, size=len(sent))
    file.write(sent, SECTOR)
    file.read(received, SECTOR)
    assert np.array_equal(sent, received)


def test_transfers_are_direct_and_go_on_after_a_partial_one(fd, monkeypatch):
    for name in ("preadv", "pwritev"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, b, at, real=real: real(fd, [b[0][:SECTOR]], at))
    round_trip(PosixFile(fd, pytest.fail))
    assert is_direct(fd)


@pytest.mark.parametrize("call", ["preadv", "pwritev"])
def test_einval_falls_back_to_buffered_and_says_so_once(fd, tmp_path, monkeypatch, call):
    assert probe_direct(str(tmp_path)) is None
    refuse(monkeypatch, call, errno.EINVAL)
    refusals = []
    round_trip(PosixFile(fd, refusals.append))
    assert [error.errno for error in refusals] == [errno.EINVAL]
    assert probe_direct(str(tmp_path)) == "Invalid argument"
    assert drive_rates(tmp_path, MIB, MIB).direct_refusal == "Invalid argument"


def test_a_file_that_refuses_the_flag_is_buffered(fd, monkeypatch):
    real, refusals = fcntl.fcntl, []

    def no_direct(fd, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", no_direct)
    round_trip(PosixFile(fd, refusals.append))
    assert len(refusals) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_other_errors_are_no_reason_to_fall_back(fd, monkeypatch, code):
    refuse(monkeypatch, "pwritev", code)
    with pytest.raises(OSError, match=os.strerror(code)):
        round_trip(PosixFile(fd, pytest.fail))


@pytest.mark.parametrize("size", [0, SECTOR, SECTOR + 100])
def test_a_file_cut_short_under_a_reader_is_damaged(fd, size):
    os.ftruncate(fd, size)
    with pytest.raises(Damaged, match="cut short"):
        PosixFile(fd, lambda error: None).read(host_buffer(2 * SECTOR).data, 0)


def test_the_drive_is_measured_on_every_chunk_and_nothing_is_left(tmp_path, monkeypatch):
    offsets, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, b, at: offsets.append(at) or real(fd, b, at))
    moved = []
    drive_rates(tmp_path, 5 * MIB - 1, MIB, threads=2, on_progress=moved.append)
    assert sorted(offsets) == list(range(0, 5 * MIB, MIB))
    assert sum(moved) == 10 * MIB
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda
def test_the_link_is_measured_with_copies_that_have_ended():
    # No link comes near this: it would be the time to queue a copy.
    assert max(link_rates()) < 2e12
