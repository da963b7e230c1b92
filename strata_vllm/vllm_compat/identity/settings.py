"""The config fields and environment variables that count, wherever they are not at their default.

vLLM's version counts too, and fixes the defaults. Only what is known to be no secret is spelled
out. The rest appears as a digest.
"""

import dataclasses
import importlib.util
import json
import os
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, SpeculativeConfig

from strata_vllm.vllm_compat.identity.classification import (
    COUNTED,
    HARMLESS,
    OTHER_VARIABLES,
    ROUNDING,
)
from strata_vllm.vllm_compat.identity.values import digest, plain

# These choose their frequencies without regard to max_model_len. The migration relies on this list.
_FIXED_ROPE = {"default", "linear", "llama3", "yarn", "deepseek_yarn", "mrope"}
_CONFIGS = {owner for table in (COUNTED, ROUNDING, *HARMLESS.values()) for owner in table}


def counted_settings(vllm_config: Any, draft_has_kv: bool) -> dict[str, str]:
    """By name, such as `cache_config.cache_dtype` or `VLLM_BATCH_INVARIANT`."""
    return dict(_fields(vllm_config, "", draft_has_kv)) | dict(_variables())


def rope_length(model_config: Any) -> int | None:
    """max_model_len, if the rotary frequencies follow from it."""
    ropes = set(re.findall(r'"rope_type": "(\w+)"', json.dumps(plain(model_config.hf_config))))
    return None if ropes <= _FIXED_ROPE else model_config.max_model_len


def _fields(config: Any, prefix: str, draft_has_kv: bool) -> Iterator[tuple[str, str]]:
    if isinstance(config, SpeculativeConfig) and not draft_has_kv:
        return
    owner = _owner(config)
    ignored, shown = _ignored(owner), COUNTED.get(owner, "").split()
    values = {
        field.name: getattr(config, field.name, None)
        for field in dataclasses.fields(config)
        if field.name not in ignored
    }
    if isinstance(config, ModelConfig):
        values["max_model_len"] = rope_length(config)
        yield f"{prefix}runner_type", f"{config.runner_type} {config.convert_type}"
        for key, item in plain(values.pop("hf_config")).items():
            yield f"{prefix}hf_config.{key}", _text(item, isinstance(item, int | float | None))
    for name, value in values.items():
        if _owner(value):
            yield from _fields(value, f"{prefix}{name}.", draft_has_kv)
        elif plain(value) != plain(_default(config, name)):
            yield prefix + name, _text(value, name in shown)


def _variables() -> Iterator[tuple[str, str]]:
    ignored, shown, defaults = _ignored("envs"), COUNTED["envs"].split(), _default_getters()
    for name, getter in envs.environment_variables.items():
        if name not in ignored:
            try:
                value = getter()
            except ValueError:  # a bad value stops vLLM only if vLLM reads it
                value = os.environ.get(name)
            if name not in defaults or value != defaults[name]():
                yield name, _text(value, name in shown)
    for name in os.environ.keys() & OTHER_VARIABLES.split():
        yield name, os.environ[name]


def _owner(config: Any) -> str:
    """The class under which a config's fields are listed. Empty for any other value."""
    return next((cls.__name__ for cls in type(config).__mro__ if cls.__name__ in _CONFIGS), "")


def _ignored(owner: str) -> set[str]:
    tables = [*HARMLESS.values(), {} if envs.VLLM_BATCH_INVARIANT else ROUNDING]
    return {name for table in tables for name in table.get(owner, "").split()}


def _default(config: Any, name: str) -> Any:
    field = config.__dataclass_fields__[name]
    if hasattr(field.default, "default_factory"):  # pydantic's Field
        field = field.default
    return field.default_factory() if callable(field.default_factory) else field.default


def _default_getters() -> dict[str, Any]:
    """Loads a copy of `vllm.envs` that sees no variables. Other threads still need os.environ."""
    copy: Any = importlib.util.module_from_spec(envs.__spec__)
    envs.__spec__.loader.exec_module(copy)
    copy.os = SimpleNamespace(environ={}, getenv=lambda key, default=None: default, path=os.path)
    return copy.environment_variables


def _text(value: Any, is_public: bool) -> str:
    value = plain(value)
    # A map or a list is free-form, so it may hold a secret.
    is_public = isinstance(value, bool) or (is_public and not isinstance(value, dict | list))
    return str(value) if is_public else digest(value)
