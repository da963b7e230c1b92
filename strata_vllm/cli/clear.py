"""`strata clear`."""

import itertools
import os
import time
from collections import defaultdict
from typing import Annotated

import typer

from strata_vllm.cli.ages import parse_age
from strata_vllm.cli.extents import ExtentFile, Paths, list_files, open_folders
from strata_vllm.cli.output import AsJson, Failure, counted, print_json, print_table, progress, say
from strata_vllm.config import format_size
from strata_vllm.storage import manifest
from strata_vllm.storage.extent import MAX_MODEL_NAME
from strata_vllm.storage.folder import Folder

_LEAST_NAMESPACE_DIGITS = 8


def clear(
    paths: Paths,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this model or namespace, as `inspect` shows it."),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Only what has not been used for this long, such as 7d."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase all of a cache, one model, or what is old, in running servers too."""
    before = float("inf") if older_than is None else time.time() - parse_age(older_than)
    folders = open_folders(paths)
    files = list_files(folders)
    names, namespaces = _model_names(folders, files), {""}
    if model is not None:
        namespaces = _namespaces_of(model, names)
        files = [file for file in files if file.id.namespace in namespaces]
    files = [file for file in files if file.used_at < before]
    if not dry_run:
        _erase(folders, namespaces, before, len(files))

    sizes = defaultdict(list)
    for file in files:
        sizes[file.id.namespace].append(file.size)
    models = [
        {"model": names.get(space), "namespace": space, "files": len(some), "bytes": sum(some)}
        for space, some in sizes.items()
    ]
    total = sum(file.size for file in files)
    if as_json:
        totals = {"files": len(files), "bytes": total}
        print_json({"dry_run": dry_run, "models": models} | totals)
        return
    if sizes:
        rows = (
            (names.get(space, "(unknown)"), space[:8], f"{len(some):,}", format_size(sum(some)))
            for space, some in sizes.items()
        )
        print_table(("Model", "Namespace", "Files", "Size"), rows)
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {counted(len(files), 'file')}, {format_size(total)}.")


def _model_names(folders: list[Folder], files: list[ExtentFile]) -> dict[str, str]:
    """By namespace. A damaged file goes with its model, since its name has the namespace."""
    names: dict[str, str] = {}
    for file in files:
        if file.id.namespace not in names and (header := file.header()):
            names[file.id.namespace] = header.model
    # A running server may hold a model that has no file yet.
    for known in manifest.read_all(folder.root for folder in folders).values():
        names = dict.fromkeys(known.namespaces, known.model) | names
    return names


def _namespaces_of(model: str, names: dict[str, str]) -> set[str]:
    found = {
        namespace
        for namespace, name in names.items()
        if name.rstrip("/") in (model.rstrip("/"), model[-MAX_MODEL_NAME:].rstrip("/"))
        or (len(model) >= _LEAST_NAMESPACE_DIGITS and namespace.startswith(model))
    }
    if not found:
        held = ", ".join(sorted(set(names.values()))) or "none"
        raise Failure(f"there is no model {model!r} here, so nothing was removed. Models: {held}")
    return found


def _erase(folders: list[Folder], namespaces: set[str], before: float, files: int) -> None:
    # A folder that is no cache gets no lock file.
    caches, token = [folder for folder in folders if folder.is_cache], os.urandom(8)
    # All records first, so that running servers need not wait for the files to go.
    for folder, namespace in itertools.product(caches, namespaces):
        folder.start_erasure(token, namespace, before)
    with progress("Removing", files) as advance:
        for folder in caches:
            folder.finish_erasures(advance)
            folder.tidy()  # the temporary files of crashed writers hold KV too
