"""vLLM's values as text that is the same in every process."""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Mapping
from typing import Any

_BOOKKEEPING = {"_name_or_path", "_commit_hash", "transformers_version"}


class Unidentified(Exception):
    """Stored KV could not be told apart from another model's. The message says why."""


def digest(value: Any) -> str:
    """32 hex digits. Names on disk follow from them, so they must never change."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:32]


def pick(config: Any, names: str) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names.split()}


def plain(value: Any) -> Any:
    """Converts a value to JSON types, without the addresses or paths that vary by process."""
    if isinstance(value, type | enum.Enum):
        return repr(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if key not in _BOOKKEEPING}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "to_dict"):
        return plain(value.to_dict())
    if dataclasses.is_dataclass(value):
        names = " ".join(field.name for field in dataclasses.fields(value))
        return [type(value).__name__, plain(pick(value, names))]
    return plain(vars(value)) if getattr(value, "__dict__", None) else repr(value)
