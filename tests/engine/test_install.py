"""Strata as a user installs it: outside the checkout, beside a stock vLLM."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from harness import Server, agree
from harness.models import prompt
from harness.strata import count

CHECKOUT = Path(__file__).parents[2]


def uv(*args):
    subprocess.run([sys.executable, "-P", "-m", "uv", "--quiet", *map(str, args)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, CHECKOUT)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_is_pure_python_with_one_package(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = [*CHECKOUT.glob("strata_vllm/**/*.py"), *CHECKOUT.glob("triton_kernels/*.py")]
    names = (str(path.relative_to(CHECKOUT)) for path in sources)
    assert packaged == {name.replace("triton_kernels/", "strata_vllm/kernels/") for name in names}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_name_alone_serves_dram_hits(llama, wheel, tmp_path, source):
    if source == "git" and not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    python = tmp_path / "venv/bin/python"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    package = wheel if source == "wheel" else f"git+{CHECKOUT.as_uri()}"
    uv("pip", "install", "--python", python, "--no-deps", package)
    # vLLM comes from this environment. Its editable Strata does not: that needs a .pth file run.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "vllm.pth").write_text(sysconfig.get_path("purelib"))
    where = "import strata_vllm.kernels as k; print(k.__file__)"
    assert str(site) in subprocess.check_output([python, "-P", "-c", where], text=True)

    config = {"kv_connector": "StrataConnector", "kv_role": "kv_both"}
    with Server(llama, config, python=python) as server:
        cold = server.complete(prompt(300))
        server.reset_gpu_cache()
        assert agree(server.complete(prompt(300)), cold)
        assert count(server, "hit_tokens", tier="dram") == 256
