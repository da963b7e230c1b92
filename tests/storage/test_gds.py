import importlib.util
import inspect
import os
import runpy
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from strata_vllm.storage import gds
from strata_vllm.storage.extent import Damaged

FAKES = Path(__file__).parents[1] / "fixtures" / "fake_gds"


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def probe(tmp_path, monkeypatch):
    def run(fault):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
        monkeypatch.chdir(tmp_path)
        os.environ.update(PYTHONPATH=str(FAKES), FAKE_CUFILE=fault, FAKE_EXIT="crash")
        os.environ["KVIKIO_COMPAT_MODE"] = "AUTO"
        verdict = gds.probe(str(tmp_path), 0)
        assert not list(tmp_path.iterdir())
        return verdict

    return run


def fake(name, fault=""):
    os.environ["FAKE_CUFILE"] = fault
    return SimpleNamespace(**runpy.run_path(str(FAKES / f"{name}.py")))


def test_a_round_trip_proves_gds_though_cufile_crashes_at_exit(probe):
    assert probe("") is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no library", "libcufile.so.0: cannot open"),
        ("5030", "cuFile error at: file_handle.cpp:180: internal error (5030)"),
        ("abort", "cuFile crashed with SIGABRT"),
        ("compat", "cuFile insists on its POSIX fallback"),
        ("reads nothing", "cuFile read back other bytes"),
    ],
)
def test_the_probe_names_the_fault_and_leaves_nothing(probe, fault, reason):
    assert probe(fault).startswith(reason)


def test_the_probe_gives_up_on_a_hang(probe, monkeypatch):
    monkeypatch.setattr(gds, "_PROBE_TIMEOUT_S", 1)
    assert probe("hang") == "cuFile did not answer in 1 s"


def test_the_probe_says_what_is_missing(tmp_path, monkeypatch):
    assert gds.probe(str(tmp_path), None) == "there is no GPU"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    assert "No such file" in gds.probe(str(tmp_path / "absent"), 0)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "strata-vllm[gds]" in gds.probe(str(tmp_path), 0)


def test_a_short_file_is_damaged_but_a_failing_cufile_is_not(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"........")
    monkeypatch.setitem(sys.modules, "kvikio", fake("kvikio"))
    file, data = gds.GdsFile(path, "r+"), bytearray(4)
    file.write(b"abc", 2)
    file.read(data, 1)
    assert data == b".abc"
    with pytest.raises(Damaged, match="cut short"):
        file.read(data, 6)
    file.close()

    monkeypatch.setitem(sys.modules, "kvikio", fake("kvikio", "short write"))
    with pytest.raises(gds.GdsRefused, match="cut short"):
        gds.GdsFile(path, "r+").write(b"abc", 0)
    monkeypatch.setitem(sys.modules, "kvikio", fake("kvikio", "5030"))
    with pytest.raises(gds.GdsRefused, match="5030"):
        gds.GdsFile(path, "r")


def test_the_fakes_take_the_calls_that_the_real_libraries_do():
    kvikio, cupy = pytest.importorskip("kvikio"), pytest.importorskip("cupy")
    driver = importlib.import_module("kvikio.cufile_driver")

    def parameters(module, name):
        signature = inspect.signature(attrgetter(name)(module))
        return [(p.name, p.default, p.kind) for p in signature.parameters.values()]

    names = [f"CuFile.{name}" for name in ("__init__", "raw_read", "raw_write", "close")]
    for name in [*names, "memory_register", "cufile_driver.driver_open", "cufile_driver.get"]:
        assert parameters(fake("kvikio"), name) == parameters(kvikio, name)
    assert hasattr(type(driver.properties), "allow_compat_mode")
    methods = ["ndarray.fill", "ndarray.tobytes", "cuda.Device.use", "cuda.Device.synchronize"]
    for name in ["frombuffer", *methods]:
        assert callable(attrgetter(name)(cupy))


def test_the_real_kvikio_is_refused_in_one_line_on_a_gpu_that_is_not_there(tmp_path):
    pytest.importorskip("kvikio")
    assert "cudaError" in gds.probe(str(tmp_path), 999)
    assert not list(tmp_path.iterdir())
