"""The manual's configs parse, its links lead somewhere, and the README's commands run."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from vllm.config import KVTransferConfig

from harness.server import environment, free_port
from harness.strata import wait_until
from strata_vllm.config import Settings, parse_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def configs(text):
    starts = (match.start() for match in re.finditer(r'\{\s*"kv_connector"', text))
    return [json.JSONDecoder().raw_decode(text, start)[0] for start in starts]


def test_every_config_parses():
    found = [config for page in PAGES for config in configs(page.read_text())]
    for config in found:
        assert KVTransferConfig(**config).kv_role == "kv_both"
    ours = [config for config in found if config["kv_connector"] == "StrataConnector"]
    assert len(ours) >= 5
    for config in ours:
        parse_settings(config.get("kv_connector_extra_config"))


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert set(Settings.__struct_fields__) <= set(documented)


@EACH_PAGE
def test_links_and_make_targets_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    targets = re.findall(r"(?:`|^)make ([\w-]+)", text, re.M)
    assert [target for target in targets if f"\n{target}:" not in makefile] == []


def test_the_readme_s_commands_give_a_hit(llama, tmp_path):
    """With a tiny model, a free port and a folder of the test's own. `test_install` installs."""
    port, text = free_port(), PAGES[0].read_text()
    for written, used in {
        "/mnt/nvme/strata": tmp_path / "kv",
        "HuggingFaceTB/SmolLM2-135M-Instruct": f"{llama} --port {port}",
        "strata warm": f"strata warm --url http://127.0.0.1:{port}",
        "127.0.0.1:8000": f"127.0.0.1:{port}",
    }.items():
        text = text.replace(written, str(used))
    _, _, start, ask = re.findall(r"```sh\n(.*?)```", text, re.S)
    doctor, serve = start.split("\n", 1)
    (tmp_path / "LICENSE").write_text((ROOT / "LICENSE").read_text()[:1000])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": environment() | {"PATH": path}, "text": True}

    def is_up():
        assert server.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    assert "--kv-transfer-config" in subprocess.check_output(["sh", "-ec", doctor], **options)
    hits = []
    for _ in range(2):
        with subprocess.Popen(["sh", "-c", f"exec {serve}"], **options) as server:
            try:
                wait_until(is_up, 600)
                output = subprocess.check_output(["sh", "-ec", ask], **options)
                hits += re.findall(r'^vllm:.*tier="disk"\} (\S+)', output, re.M)
            finally:
                server.send_signal(signal.SIGTERM)
    assert hits == ["0.0", "960.0"]
