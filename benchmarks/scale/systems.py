"""The systems of `benchmarks.serving`, with their settings fitted to a modelled host."""

from pathlib import Path

from benchmarks.scale.host import Host
from benchmarks.serving.systems import System, parse_system
from strata_vllm.config import MIB, ConfigError, Settings, parse_settings, parse_size

NAMES = ("vllm", "strata", "offloader", "lmcache")

# A label gives these at the modelled host's size, and they are divided by its scale.
_SIZES = {"chunk_size", "staging_size", "sync_load_budget_bytes", "read_max_bytes_in_flight"}
_SETTINGS = {
    "strata": {
        "io": "posix",
        "chunk_size": Settings().chunk_size,
        "staging_size": Settings().staging_size,
    },
    "offloader": {"sync_load_budget_bytes": "1GiB"},
    "lmcache": {"max-workers": 8, "read_max_bytes_in_flight": "384MiB"},
}
_WITHOUT_DISK = {
    "offloader": {"secondary_tiers": "[]"},
    # No room need be kept for disk hits.
    "lmcache": {
        "l2-adapter": "false",
        "l2-store-policy": "default",
        "eviction-trigger-watermark": 0.95,
        "eviction-ratio": 0.1,
    },
}
# The changes that a sweep tries.
_SWEEP = {
    "offloader": [
        "block_size=64",
        "block_size=1024",
        "sync_load_budget_bytes=0",
        "sync_load_budget_bytes=4GiB",
        "eviction_policy=arc",
    ],
    "lmcache": ["chunk-size=1024", "lmcache.mp.lazy_offload=true"],
}
_SWEEP_WITH_DISK = {
    "offloader": ["n_read_threads=4", "n_write_threads=2"],
    "lmcache": [
        "l2-store-policy=default",
        "l2-store-policy=default,eviction-trigger-watermark=0.8",
        "l2-store-policy=default,l2-prefetch-policy=retain",
        "l2-prefetch-inflight-watermark=0.9",
        "read_max_bytes_in_flight=96MiB",
    ],
}


def name_of(label: str) -> str:
    return label.partition(":")[0]


def is_peer(label: str) -> bool:
    return name_of(label) in _SWEEP


def changes_to_try(peer: str, host: Host) -> list[str]:
    return _SWEEP[peer] + (_SWEEP_WITH_DISK[peer] if host.disk_gib else [])


def combine(peer: str, labels: list[str]) -> str:
    """One label with the changes of all. Where they contradict, the first one's hold."""
    changes = {key: value for label in labels[::-1] for key, value in _changes(label).items()}
    return _label(peer, dict(sorted(changes.items())))


def scaled_system(label: str, host: Host, packages: Path) -> System:
    """Raises ValueError for a label that names no system, or has a size that is none."""
    if (name := name_of(label)) not in NAMES:
        raise ValueError(f"no system {name!r}: choose from {', '.join(NAMES)}")
    settings = _SETTINGS.get(name, {}) | ({} if host.disk_gib else _WITHOUT_DISK.get(name, {}))
    settings |= _changes(label)
    settings |= {key: parse_size(settings[key]) // host.scale for key in _SIZES & settings.keys()}
    if name == "strata":
        try:
            parse_settings({"chunk_size": settings["chunk_size"]})
        except ConfigError:  # the scaled chunk is under the least that Strata accepts
            settings["chunk_size"] = MIB
    system = parse_system(_label(name, settings), packages)
    system.label = label
    return system


def _changes(label: str) -> dict[str, str]:
    changes = filter(None, label.partition(":")[2].split(","))
    return dict(change.partition("=")[::2] for change in changes)


def _label(name: str, changes: dict[str, object]) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in changes.items())}".rstrip(":")
