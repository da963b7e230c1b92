"""A folder that the first release's own server wrote still hits, whole.

The fixture holds that release's package, less its command line.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness import agree, models
from harness.strata import settle, strata
from tests.engine.extended import EXTENSIONS
from tests.engine.rows import PROMPT, BriefServer, Row, ask, assert_restores, compute, store

FIRST_RELEASE = Path(__file__).parent.parent / "fixtures/strata_vllm-0.1.0.zip"
# That release needs a call that some builds of Python lack.
WITH_MEMFD = """import ctypes, os
os.memfd_create = lambda name, flags=1: ctypes.CDLL(None).memfd_create(name.encode(), flags)
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """Gives a row's twin whose servers run the first release."""
    package = tmp_path_factory.mktemp("first_release")
    shutil.unpack_archive(FIRST_RELEASE, package)
    (package / "sitecustomize.py").write_text(WITH_MEMFD)
    return lambda row: replace(row, env=row.env | {"PYTHONPATH": str(package)})


def contents(row):
    return {path: path.read_bytes() for path in row.files()}


def serve_as_under_ray(row):
    config = strata(dram_size="256MiB", disk_path=row.disk)
    config["kv_connector_module_path"] = "server_extensions"
    return BriefServer(row.model, config, row.args, EXTENSIONS)


def test_the_model_an_adapter_and_updated_weights_all_hit(tmp_path, llama, first_release):
    adapter = models.lora(tmp_path / "adapter", llama)
    row = Row(llama, tmp_path / "disk", ("--enable-lora", "--lora-modules", f"a={adapter}"))
    updated = {"weights_path": str(models.llama(tmp_path / "updated", seed=1))}

    def update_weights(server):
        settle(server)
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": updated})

    with first_release(row).serve() as server:
        base, adapted = store(server), store(server, model="a")
        update_weights(server)
        new = store(server)
    assert not list(row.disk.glob("*.manifest"))
    written = contents(row)

    with serve_as_under_ray(row) as server:
        assert_restores(server, "disk", base)
        assert_restores(server, "disk", adapted, model="a")
        update_weights(server)
        assert_restores(server, "disk", new)
    assert contents(row) == written
    assert len(list(row.disk.glob("*.manifest"))) == 1


def eagle(folder):
    drafter = {"method": "eagle", "model": str(models.eagle(folder)), "num_speculative_tokens": 2}
    return "--speculative-config", drafter


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "args", "settings"),
    [
        ("lfm2", lambda _: ("-pp", 2), {}),
        ("deepseek", lambda _: ("-tp", 2), {"namespace": "team"}),
        ("llava", lambda _: ("--kv-cache-dtype", "fp8"), {}),
        ("llama", eagle, {}),
        ("gemma3", lambda _: ("--load-format", "dummy"), {"namespace": "dummy-1"}),
    ],
    ids=["stages", "identical ranks", "images and fp8", "drafter", "named weights"],
)
def test_other_set_ups_hit(tmp_path, first_release, family, args, settings):
    model = getattr(models, family)(tmp_path / "model")
    row = Row(model, tmp_path / "disk", args(tmp_path / "drafter"))
    with first_release(row).serve(**settings) as server:
        answer = compute(server, PROMPT)
        tokens = sum(ask(server, PROMPT)[1].values())

    with row.serve(**settings) as server:
        restored, hits = ask(server, PROMPT)
    assert hits == {"disk": tokens}
    assert agree(restored, answer, 0.05)


@pytest.mark.slow
def test_a_switch_that_it_did_not_record_misses_and_leaves_the_files(
    tmp_path, llama, first_release
):
    row = Row(llama, tmp_path / "disk")
    with first_release(row).serve() as server:
        case = store(server)

    with replace(row, env={"VLLM_FLOAT32_MATMUL_PRECISION": "medium"}).serve() as server:
        compute(server, PROMPT)
    assert "whether they were made with VLLM_FLOAT32_MATMUL_PRECISION" in server.log
    with row.serve() as server:
        assert_restores(server, "disk", case)
