"""What Strata changes in a server before its engines start: nothing, unless it is turned on."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from harness.server import environment
from harness.strata import strata

WITHOUT_STRATA = """
import gc, json, os, sys, types
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs

config = EngineArgs(sys.argv[1], data_parallel_size=2).create_engine_config()
assert "StrataConnector" in KVConnectorFactory._registry
functions = (f.__code__ for f in gc.get_objects() if type(f) is types.FunctionType)
print(json.dumps({
    "closures": [c.co_qualname for c in functions if "vllm_compat" in c.co_filename
                 and "<locals>" in c.co_qualname],
    "connector": "strata_vllm.connector" in sys.modules,
    "variables": {k: v for k, v in os.environ.items() if "STRATA_" in k + v and k != sys.argv[2]},
    "shutdown_timeout": config.shutdown_timeout,
}))
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in ("STRATA_LOCAL_ENGINES", "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"):
        monkeypatch.setenv(name, "")  # so that it is restored afterwards
        monkeypatch.delenv(name)


def configure(model, transfer, **args):
    transfer = KVTransferConfig(**transfer)
    return EngineArgs(str(model), kv_transfer_config=transfer, **args).create_engine_config()


def inside_multi_connector(config):
    extra = {"connectors": [config]}
    return config | {"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}


def test_a_server_without_strata_is_left_untouched(llama, tmp_path):
    """A patched method would be a closure, and only the connector's module patches on import."""
    command = [sys.executable, "-c", WITHOUT_STRATA, llama, "STRATA_CPU_ENGINE"]
    output = subprocess.check_output(command, env=environment(), cwd=tmp_path, text=True)

    assert json.loads(output.splitlines()[-1]) == {
        "closures": [],
        "connector": False,
        "variables": {},
        "shutdown_timeout": 0,
    }


@pytest.mark.parametrize("wrap", [dict, inside_multi_connector])
def test_a_disk_tier_gets_time_to_finish_its_writes(llama, tmp_path, wrap):
    on_disk = wrap(strata(disk_path=str(tmp_path)))

    assert configure(llama, on_disk).shutdown_timeout == 5
    assert configure(llama, on_disk, shutdown_timeout=60).shutdown_timeout == 60
    for no_disk in ({}, {"disk_path": None}, {"namespace": "disk"}):
        assert configure(llama, wrap(strata(**no_disk))).shutdown_timeout == 0


@pytest.mark.parametrize("wrap", [dict, inside_multi_connector])
def test_engines_and_ray_s_workers_learn_how_many_engines_share_the_machine(llama, wrap):
    config = configure(llama, wrap(strata()), data_parallel_size=3)
    # As an engine of a dense model would derive one for its drafter.
    config.parallel_config.data_parallel_size_local = 1
    config.cache_config._extensible_kv_cache_resolved = False
    replace(config)

    assert os.environ["STRATA_LOCAL_ENGINES"] == "3"
    assert "STRATA_LOCAL_ENGINES" in os.environ["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"].split(",")


def test_the_cli_starts_without_vllm_or_torch():
    imports = "import sys, strata_vllm.cli, strata_vllm.vllm_compat.identity.classification"
    check = "assert not {'vllm', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", f"{imports}; {check}"], check=True)
