"""The image's entry point, with a stand-in for `vllm` that prints how it was started."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FLAG = "--kv-transfer-config"


@pytest.fixture
def start(tmp_path):
    vllm = tmp_path / "vllm"
    report = "dict(args=sys.argv[1:], env=dict(os.environ), pid=os.getpid())"
    vllm.write_text(f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps({report}))")
    vllm.chmod(0o755)
    (tmp_path / "cache").mkdir()

    def run(*args, **env):
        base = {"PATH": tmp_path, "HOME": tmp_path, "STRATA_VOLUME": tmp_path / "cache"}
        command = [sys.executable, ROOT / "deploy/entrypoint.py", *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=base | env, cwd=tmp_path, text=True, **pipes) as child:
            out, said = child.communicate()
        result = json.loads(out or "{}") | {"said": said, "status": child.returncode}
        # The same process, so signals sent to the container reach vLLM.
        assert child.returncode or result["pid"] == child.pid
        return result

    return run


def settings(started):
    assert started["args"][-2] == FLAG
    return json.loads(started["args"][-1])["kv_connector_extra_config"]


def test_a_model_alone_gets_both_tiers_and_lasting_caches(start, tmp_path):
    started = start("org/model", "--max-model-len", "8k", STRATA_DRAM_SIZE="")
    assert started["args"][:-2] == ["serve", "org/model", "--max-model-len", "8k"]
    assert settings(started) == {"disk_path": f"{tmp_path}/cache/strata"}
    assert started["env"]["VLLM_CACHE_ROOT"] == f"{tmp_path}/cache/vllm"
    assert started["env"]["HF_HOME"] == f"{tmp_path}/cache/huggingface"


def test_variables_become_settings_and_stay_text(start):
    text = 'a "b", $(c) `d`\\'
    started = start("m", STRATA_DRAM_SIZE="2 GB", STRATA_DISK_PATH="/a b:/c", STRATA_NAMESPACE=text)
    assert settings(started) == {
        "dram_size": "2 GB",
        "disk_path": ["/a b", "/c"],
        "namespace": text,
    }


@pytest.mark.parametrize(
    "own",
    [
        [FLAG, "{}"],
        ["--kv_transfer_config={}"],
        [f"{FLAG}.kv_connector", "NixlConnector"],
        ["--kv-offloading-size", "8"],
        ["--config", "own.yaml"],
    ],
)
def test_the_users_own_connector_wins(start, tmp_path, own):
    (tmp_path / "own.yaml").write_text("kv-transfer-config: {kv_connector: NixlConnector}")
    assert start("m", *own, STRATA_DRAM_SIZE="1GiB")["args"] == ["serve", "m", *own]


def test_other_arguments_leave_strata_on(start, tmp_path):
    (tmp_path / "other.yaml").write_text("port: 9000")
    assert "disk_path" in settings(start("--config", "other.yaml", "--kv-cache-dtype", "fp8"))


def test_without_a_volume_there_is_no_disk_tier(start, tmp_path):
    started = start("m", STRATA_VOLUME=tmp_path / "absent")
    assert settings(started) == {}
    assert "no disk tier" in started["said"]
    assert "VLLM_CACHE_ROOT" not in started["env"]


def test_the_users_own_caches_stay(start, tmp_path):
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    env = start("m", VLLM_CACHE_ROOT="/own")["env"]
    assert env["VLLM_CACHE_ROOT"] == "/own"
    assert "HF_HOME" not in env


def test_a_user_with_no_home_or_name_gets_them(start, tmp_path):
    env = start("m", HOME=tmp_path / "absent")["env"]
    assert env["HOME"] == f"{tmp_path}/cache/home"
    assert Path(env["HOME"]).is_dir() and env["USER"]


def test_mistakes_are_named_before_vllm_starts(start):
    started = start("m", STRATA_DRAM_SIZE="lots", STRATA_DISK_SZIE="1TB", STRATA_PORT="8000")
    assert started["status"] == 1 and "args" not in started
    assert "dram_size: 'lots' is not a size" in started["said"]
    assert "Did you mean STRATA_DISK_SIZE?" in started["said"]
    assert "STRATA_PORT" not in started["said"]


def test_the_image_builds_on_the_tested_vllm():
    tag = re.search(r"^FROM vllm/vllm-openai:v(\S+)", (ROOT / "Dockerfile").read_text(), re.M)
    assert tag[1] == version("vllm").split("+")[0]
