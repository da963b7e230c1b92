import json
import shlex
import sys
from types import SimpleNamespace

import pytest

from strata_vllm.cli import gds_advice
from strata_vllm.config import parse_settings
from strata_vllm.storage import gds, rates


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The names of the GPUs that torch sees: none, until a test adds one."""
    names = []
    cuda = SimpleNamespace(
        is_available=lambda: bool(names),
        device_count=names.__len__,
        get_device_name=names.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return names


def printed_config(output):
    flag, config = shlex.split(output.splitlines()[-1])
    assert flag == "--kv-transfer-config"
    return json.loads(config)


def test_no_gpu_is_a_finding_and_the_config_survives_a_shell(strata, tmp_path):
    path = tmp_path / "it's $HOME [red]\x1b" / "caché"
    output = strata("doctor", path, "--size", "8MiB")
    assert "GDS does not work: there is no GPU" in output
    assert printed_config(output) == {
        "kv_connector": "StrataConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"disk_path": str(path)},
    }
    assert not list(tmp_path.iterdir())


def test_no_path_gives_a_config_for_dram_alone(strata):
    assert printed_config(strata("doctor"))["kv_connector_extra_config"] == {}


def test_many_drives_give_a_config_that_a_server_takes(strata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = strata("doctor", *range(9), "--size", "1", "--json")
    expected = tuple(str(tmp_path / str(number)) for number in range(9))
    assert tuple(drive["path"] for drive in report["drives"]) == expected
    extra = report["kv_transfer_config"]["kv_connector_extra_config"]
    assert tuple(extra["disk_path"]) == parse_settings(extra).disk_path == expected


def test_a_gpu_is_measured_and_gds_is_tried_on_it(strata, tmp_path, monkeypatch, gpus):
    gpus += ["first", "second"]
    monkeypatch.setattr(rates, "link_rates", {1: (55e9, 50e9)}.get)
    monkeypatch.setattr(gds, "probe", lambda folder, gpu: None if gpu == 1 else "wrong GPU")
    output = strata("doctor", tmp_path, "--size", "8MiB", "--gpu", 1)
    assert "second: 55.00 GB/s from DRAM, 50.00 GB/s to DRAM" in output
    assert "GDS works" in output
    assert "no GPU 2" in strata("doctor", "--gpu", 2, status=2)


def test_a_full_gpu_is_a_finding(strata, monkeypatch, gpus):
    def link_rates(gpu):
        raise RuntimeError("CUDA out of memory.\nMore")

    gpus.append("busy")
    monkeypatch.setattr(rates, "link_rates", link_rates)
    assert "could not be measured: CUDA out of memory.\n" in strata("doctor")


def test_the_advice_names_only_what_is_lacking(tmp_path, monkeypatch):
    def advice(refusal="error 5030", file_system="xfs", direct=True):
        return " ".join(gds_advice.gds_advice(refusal, True, file_system, direct)[:-1])

    for name in ("_UDEV", "_MODULE", "_DEVICE"):
        monkeypatch.setattr(gds_advice, name, tmp_path)
    assert advice() == advice(file_system="lustre") == ""
    assert "pip install" in advice("kvikio is not installed")
    assert "XFS" in advice(file_system="overlay")
    assert "XFS" in advice(direct=False)
    for name, fix in (("_DEVICE", "--device"), ("_MODULE", "P2PDMA"), ("_UDEV", "/run/udev")):
        assert fix not in advice()
        monkeypatch.setattr(gds_advice, name, tmp_path / "absent")
        assert fix in advice()


def test_bad_arguments_name_the_fix(strata, tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory. Give a folder" in strata("doctor", tmp_path / "file", status=2)
    assert "'lots' is not a size" in strata("doctor", "--size", "lots", status=2)
