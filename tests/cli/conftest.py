import json

import pytest
from typer.testing import CliRunner

from strata_vllm.cli import app
from strata_vllm.storage.folder import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "cache")


@pytest.fixture
def strata():
    """Runs a command that must end with `status`, and returns its JSON or all that it printed."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert all(c.isprintable() or c == "\n" for c in result.output)
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run
