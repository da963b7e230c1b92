"""`strata inspect`."""

import time
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strata_vllm.cli.ages import format_age
from strata_vllm.cli.extents import ExtentFile, Paths, list_files, open_folders
from strata_vllm.cli.output import AsJson, counted, print_json, print_table, progress, say
from strata_vllm.config import format_size
from strata_vllm.storage.extent import Header


@dataclass
class _Cache:
    """One namespace: a model with one set of weights and settings."""

    model: str = ""
    files: list[ExtentFile] = field(default_factory=list)
    # By group and its tokens a block, the keys' hashes: a large folder has millions.
    keys: defaultdict[tuple[int, int], "array[int]"] = field(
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
    """List the models in a cache, with their bytes, tokens and ages."""
    files = list_files(open_folders(paths))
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
    if as_json:
        print_json({"models": models, "files": len(files), "bytes": total, "unread_files": unread})
        return
    if models:
        titles = "Model", "Namespace", "Files", "Size", "Tokens", "Last used", "Oldest"
        print_table(titles, map(_row, models))
    say(f"{counted(len(files), 'file')}, {format_size(total)} in all.")
    if unread:
        say(f"{counted(unread, 'file')} could not be read: `strata verify` says why.")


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
