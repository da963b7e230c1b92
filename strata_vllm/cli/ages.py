"""Lengths of time, as people type and read them."""

import re

from strata_vllm.cli.output import Failure

_SECONDS = {"week": 604800, "day": 86400, "hour": 3600, "minute": 60, "second": 1}
_SHORT = {unit[0]: unit for unit in _SECONDS} | {"hr": "hour", "min": "minute", "sec": "second"}
_TERM = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-zA-Z]+)\s*")


def parse_age(text: str) -> float:
    """Seconds from `7d`, `1.5 hours` or `1d12h`."""
    terms = _TERM.findall(text)
    # Refuse `M`, which could be months or minutes, and `ms`, which is not the plural of `m`.
    units = [None if word in ("M", "ms") else _unit_seconds(word.lower()) for _, word in terms]
    if not terms or _TERM.sub("", text).strip() or None in units:
        raise Failure(
            f"{text!r} is not an age: use a number with s, m, h, d or w, such as 7d or 1.5h"
        )
    return sum(float(number) * (unit or 0) for (number, _), unit in zip(terms, units, strict=True))


def _unit_seconds(word: str) -> int | None:
    singular = word.removesuffix("s") or word
    return _SECONDS.get(_SHORT.get(singular, singular))


def format_age(seconds: float) -> str:
    unit = next((unit for unit in ("day", "hour", "minute") if seconds >= _SECONDS[unit]), "second")
    return f"{int(max(seconds, 0) // _SECONDS[unit])}{unit[0]} ago"
