#!/usr/bin/env python3
"""The image's entry point: `vllm serve` with Strata, set up from STRATA_* variables."""

import difflib
import json
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from strata_vllm.config import ConfigError, Settings, parse_settings

_VARIABLES = {f"STRATA_{name.upper()}": name for name in Settings.__struct_fields__}
# vLLM takes a flag's name with underscores, cut short, or followed by a dotted key.
_CONNECTOR_FLAGS = ("--kv-t", "--kv-offloading-s")


def _say(message: str) -> None:
    print(f"Strata: {message}", file=sys.stderr, flush=True)


def _names_a_connector(args: list[str]) -> bool:
    flags = list(args)
    for flag, value in pairwise(args):
        if flag == "--config":
            try:
                flags += [f"--{key}" for key in yaml.safe_load(Path(value).read_text())]
            except OSError, ValueError, TypeError, yaml.YAMLError:
                continue  # vLLM says what is wrong with it
    return any(flag.replace("_", "-").startswith(_CONNECTOR_FLAGS) for flag in flags)


def _settings(volume: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for variable, value in os.environ.items():
        if variable in _VARIABLES:
            if value.strip():  # Compose passes an unset variable as an empty one
                settings[_VARIABLES[variable]] = value
        elif near := difflib.get_close_matches(variable, _VARIABLES, n=1, cutoff=0.85):
            _say(f"{variable} is not a setting. Did you mean {near[0]}?")
    if "disk_path" in settings:
        settings["disk_path"] = settings["disk_path"].split(os.pathsep)
    elif volume.is_dir():
        settings["disk_path"] = str(volume / "strata")
    else:
        # A cache in the container's own layer would fill the host's system drive.
        _say(f"nothing is mounted at {volume}, so there is no disk tier.")
    return settings


def _place_caches(volume: Path) -> None:
    """Puts on the volume what makes the next start fast, and gives any user a home."""
    usable = volume.is_dir() and os.access(volume, os.W_OK)
    home = os.environ.get("HOME", "")
    if usable:
        os.environ.setdefault("VLLM_CACHE_ROOT", str(volume / "vllm"))
        if not os.access(Path(home, ".cache/huggingface"), os.F_OK):
            os.environ.setdefault("HF_HOME", str(volume / "huggingface"))
    if not os.access(home, os.W_OK):
        os.environ["HOME"] = str(volume / "home") if usable else tempfile.mkdtemp()
        Path.home().mkdir(0o700, exist_ok=True)
    # torch asks for the user's name, and the id given to --user may have none.
    os.environ.setdefault("USER", "vllm")


def main(args: list[str]) -> None:
    volume = Path(os.environ.get("STRATA_VOLUME") or "/cache")
    if _names_a_connector(args):
        _say("the arguments choose the connector, so STRATA_* settings are not used.")
    else:
        settings = _settings(volume)
        try:
            parse_settings(settings)
        except ConfigError as error:
            sys.exit(str(error))
        config = {
            "kv_connector": "StrataConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": settings,
        }
        args = [*args, "--kv-transfer-config", json.dumps(config)]
    _place_caches(volume)
    # vLLM takes this process's place, and so gets the container's signals.
    os.execvp("vllm", ["vllm", "serve", *args])


if __name__ == "__main__":
    main(sys.argv[1:])
