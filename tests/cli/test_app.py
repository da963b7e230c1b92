import os
import pty
import subprocess
import sys
from importlib.metadata import version

import pytest

from strata_vllm.cli.ages import format_age, parse_age
from strata_vllm.cli.output import Failure
from tests.fixtures.extents import describe, store


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("--help", {"numba", "httpx", "asyncio"}),
        ("inspect", {"numba"}),
        ("verify", set()),
        ("clear", {"numba"}),
    ],
)
def test_a_command_imports_nothing_slow_that_it_does_not_need(folder, command, unwanted):
    store(folder, describe())
    arguments = [sys.executable, "-X", "importtime", "-m", "strata_vllm.cli", command, folder.root]
    report = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "vllm", "triton", *unwanted}


def test_progress_goes_to_a_terminal_and_leaves_the_result_alone(folder, strata):
    store(folder, describe())
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "strata_vllm.cli", "inspect", folder.root, "--json"]
    environment = os.environ | {"TERM": "xterm"}
    result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment)
    os.close(terminal)
    with open(screen, "rb", 0) as shown:
        assert b"Reading headers" in shown.read(1 << 16)
    assert result.stdout.startswith(b"{")
    assert "Reading headers" not in strata("inspect", folder.root)


def test_the_version(strata):
    assert strata("--version") == f"strata {version('strata-vllm')}\n"


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (7 * 86400, ["7d", "7D", " 7 days ", "1w", "1 week", "168h"]),
        (5400, ["90m", "90 min", "90 mins", "1.5h", "1h30m", "1 hour 30 minutes", "5400s"]),
        (0, ["0s"]),
    ],
)
def test_ages_as_people_type_them(seconds, spellings):
    assert {parse_age(text) for text in spellings} == {seconds}


@pytest.mark.parametrize("text", ["", "7", "d", "-7d", "1,5h", "1M", "5ms", "1mo", "1h30", "1e3s"])
def test_an_age_that_could_mean_two_things_is_refused(text):
    with pytest.raises(Failure, match="such as 7d"):
        parse_age(text)


def test_ages_are_shown_in_their_largest_unit():
    shown = [format_age(seconds) for seconds in (-5, 59, 60, 7300, 10 * 86400)]
    assert shown == ["0s ago", "59s ago", "1m ago", "2h ago", "10d ago"]
