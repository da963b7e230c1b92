"""`strata inspect`."""

import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strata_vllm.cli.ages import format_age
from strata_vllm.cli.extents import ExtentFile, Paths, list_files, open_folders
from strata_vllm.cli.output import AsJson, counted, print_json, print_table, progress, say
from strata_vllm.config import format_size
from strata_vllm.storage import manifest
from strata_vllm.storage.extent import Header
from strata_vllm.storage.manifest import Manifest


@dataclass
class _Cache:
    """One namespace: a model with one set of weights and settings."""

    model: str = ""
    files: list[ExtentFile] = field(default_factory=list)
    # By group and its tokens a block, the keys' hashes: a large folder has millions.
    keys: defaultdict[tuple[int, int], array[int]] = field(
        default_factory=lambda: defaultdict(lambda: array("q"))
    )

    def add(self, file: ExtentFile, header: Header) -> None:
        self.model = header.model
        self.files.append(file)
        keys, size = header.keys, header.key_bytes
        hashes = (hash(keys[at : at + size]) for at in range(0, len(keys), size))
        self.keys[header.group, header.block_tokens].extend(hashes)

    def summary(self, now: float) -> dict[str, Any]:
        times = [file.used_at for file in self.files]
        return {
            "model": self.model,
            "namespace": self.files[0].id.namespace,
            "shards": len({file.id.shard for file in self.files}),
            "files": len(self.files),
            "bytes": sum(file.size for file in self.files),
            # Shards repeat keys, and groups hold the same tokens or some of them.
            "tokens": max(len(np.unique(keys)) * size for (_, size), keys in self.keys.items()),
            "newest_age_s": round(now - max(times)),
            "oldest_age_s": round(now - min(times)),
        }


def inspect(paths: Paths, as_json: AsJson = False) -> None:
    """List the models in a cache, and what sets a model's namespaces apart."""
    folders = open_folders(paths)
    files = list_files(folders)
    caches: defaultdict[str, _Cache] = defaultdict(_Cache)
    with progress("Reading headers", len(files)) as advance:
        for file in files:
            if header := file.header():
                caches[header.namespace].add(file, header)
            advance(1)
    now = time.time()
    models = sorted((cache.summary(now) for cache in caches.values()), key=lambda m: -m["bytes"])
    files = [file for file in files if not file.gone]
    total, unread = sum(file.size for file in files), sum(bool(file.error) for file in files)
    manifests = manifest.read_all(folder.root for folder in folders)
    pairs = list(_contrasts(list(manifests.values()), caches.keys()))
    if as_json:
        totals = {"files": len(files), "bytes": total, "unread_files": unread}
        print_json({"models": models, "differences": [_difference(*p) for p in pairs]} | totals)
        return
    if models:
        titles = "Model", "Namespace", "Files", "Size", "Tokens", "Last used", "Oldest"
        print_table(titles, map(_row, models))
    say(f"{counted(len(files), 'file')}, {format_size(total)} in all.")
    if unread:
        say(f"{counted(unread, 'file')} could not be read: `strata verify` says why.")
    for latest, other in pairs:
        say(f"{latest.model}, as last started: {latest.contrast(other)}")


def _contrasts(manifests: list[Manifest], stored: Set[str]) -> Iterator[tuple[Manifest, Manifest]]:
    """Each model's latest start, with each of its other namespaces that has files."""
    while manifests:
        latest = manifests.pop()
        for other in reversed(manifests):
            has_other_files = not stored.isdisjoint(set(other.namespaces) - set(latest.namespaces))
            if has_other_files and latest.is_same_model(other):
                yield latest, other
        manifests = [other for other in manifests if not latest.is_same_model(other)]


def _difference(latest: Manifest, other: Manifest) -> dict[str, Any]:
    return {
        "model": latest.model,
        "namespace": latest.namespaces[0],
        "other_namespace": other.namespaces[0],
        "factors": latest.differences(other),
    }


def _row(model: dict[str, Any]) -> list[str]:
    return [
        model["model"],
        model["namespace"][:8],
        f"{model['files']:,}",
        format_size(model["bytes"]),
        f"{model['tokens']:,}",
        format_age(model["newest_age_s"]),
        format_age(model["oldest_age_s"]),
    ]
