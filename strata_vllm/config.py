"""The settings in `kv_connector_extra_config`, checked and in bytes."""

import difflib
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import msgspec

MIB = 1 << 20
GIB = 1 << 30

# Over half a second of reading at 100 GB/s. A larger staging window is a mistake in the unit.
_MOST_STAGING_BYTES = 64 * GIB

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?")


class ConfigError(ValueError):
    """A setting or a setup that Strata refuses. The message names the fix."""


def parse_size(value: object) -> int:
    """Bytes from a number or from text such as `64GiB`, `64 GB` or `1.5t`.

    `GB` is decimal and `GiB` binary. A bare letter is binary, as in Docker and `df -h`.
    """
    text = str(value).strip().lower().replace("_", "")
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(
            f"{value!r} is not a size: use bytes, or a number and a unit such as '64GiB' or "
            "'1.5TB', with a point for decimals and no thousands separator"
        )
    number, prefix, binary = match.groups()
    base = 1000 if text.endswith(("b", "byte", "bytes")) and not binary else 1024
    size = Decimal(number) * base ** ("kmgtp".index(prefix) + 1 if prefix else 0)
    if not prefix and size != int(size):
        raise ValueError(f"{value!r} is a fraction of a byte: add a unit, such as '{number}GiB'")
    return int(size)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


class Settings(msgspec.Struct, frozen=True):
    """What the operator asked for. None stands for a default that depends on the machine."""

    dram_size: int | None = None
    disk_path: tuple[str, ...] = ()
    disk_size: int | None = None
    chunk_size: int = 8 * MIB
    staging_size: int = 256 * MIB
    placement: Literal["tiered", "flat"] = "tiered"
    io: Literal["auto", "gds", "posix"] = "auto"
    layerwise: Literal["auto", "always", "never"] = "auto"
    coalesce: bool = True
    namespace: str | None = None

    @property
    def has_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_size != 0


def _folders(value: object) -> tuple[str, ...]:
    paths = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(path, str | Path) and str(path).strip() for path in paths):
        raise ValueError(f"{value!r} is not a folder or a list of folders")
    if any("://" in str(path) for path in paths):
        raise ValueError(f"{value!r} is a URL: give the path of a mounted folder")
    resolved = (Path(str(path).strip()).expanduser().resolve() for path in paths)
    return tuple(dict.fromkeys(map(str, resolved)))


def _choice(**options: object) -> Callable[[object], object]:
    def parse(value: object) -> object:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"{value!r} is not one of {', '.join(options)}")
        return options[word]

    return parse


def _one_of(*words: str) -> Callable[[object], object]:
    return _choice(**{word: word for word in words})


def _name(value: object) -> str | None:
    if not isinstance(value, str | int):
        raise ValueError(f"{value!r} is not a name: use text")
    return str(value).strip() or None


_PARSERS: dict[str, Callable[[object], Any]] = {
    "dram_size": parse_size,
    "disk_path": _folders,
    "disk_size": parse_size,
    "chunk_size": parse_size,
    "staging_size": parse_size,
    "placement": _one_of("tiered", "flat"),
    "io": _one_of("auto", "gds", "posix"),
    "layerwise": _one_of("auto", "always", "never"),
    "coalesce": _choice(true=True, false=False, yes=True, no=False, on=True, off=False),
    "namespace": _name,
}


def parse_settings(extra_config: Mapping[str, object] | None) -> Settings:
    """Raises ConfigError for an unknown key, a bad value or settings that contradict."""
    values = {}
    for typed, value in (extra_config or {}).items():
        key = typed.strip().lower().replace("-", "_")
        if key not in _PARSERS:
            near = difflib.get_close_matches(key, _PARSERS, n=1)
            hint = f"Did you mean {near[0]!r}? " if near else ""
            raise ConfigError(
                f"Strata has no setting {typed!r}. {hint}The settings are {', '.join(_PARSERS)}."
            )
        if key in values:
            raise ConfigError(f"Strata's {key} is given twice: remove {typed!r}.")
        try:
            if value is not None:
                values[key] = _PARSERS[key](value)
        except (ValueError, RuntimeError) as error:  # pathlib: an unknown ~user, a loop of links
            raise ConfigError(f"Strata's {key}: {error}.") from None
    settings = Settings(**values)
    _check(settings)
    return settings


def _check(settings: Settings) -> None:
    if not settings.disk_path and (settings.disk_size or settings.io == "gds"):
        key = "disk_size" if settings.disk_size else "io"
        raise ConfigError(f"Strata's {key} is set but there is no disk tier: add disk_path.")
    for key in ("dram_size", "disk_size", "chunk_size"):
        size = getattr(settings, key)
        if size is not None and size < MIB and (size or key == "chunk_size"):
            raise ConfigError(
                f"Strata's {key} is {size} bytes, under the least of 1MiB. "
                "A number with no unit counts bytes: add a unit, such as MiB or GiB."
            )
    if settings.staging_size > _MOST_STAGING_BYTES:
        raise ConfigError(
            f"Strata's staging_size is {format_size(settings.staging_size)}, over the most of "
            f"{format_size(_MOST_STAGING_BYTES)}. It is pinned memory that each rank's disk "
            "transfers pass through: lower it, and size the cache with dram_size and disk_size."
        )
    least = 2 * settings.chunk_size * len(settings.disk_path)
    if settings.staging_size < least:
        raise ConfigError(
            f"Strata's staging_size must hold two chunks for each disk_path: raise it to "
            f"{format_size(least)} or lower chunk_size."
        )
