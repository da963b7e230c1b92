"""A namespace's manifest: what went into its identity. See docs/format.md."""

import contextlib
import os
import re
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Annotated

import msgspec

from strata_vllm.storage.folder import MANIFEST_NAME, make_folder, manifest_files, open_extent

WEIGHTS = "weights"

_MAX_BYTES = 1 << 20
# Manifests whose namespace has no files. A running server may be about to write some.
_UNUSED_KEPT = 16
_DIGEST = re.compile(r"[0-9a-f]{32}")


class Manifest(msgspec.Struct):
    model: str
    # By rank. They differ only where a server has taken over the files of an earlier release.
    namespaces: Annotated[
        list[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]], msgspec.Meta(min_length=1)
    ]
    factors: dict[str, str]

    def is_same_model(self, other: Manifest) -> bool:
        return self.model == other.model or WEIGHTS not in self.differences(other)

    def differences(self, other: Manifest) -> dict[str, tuple[str | None, str | None]]:
        """This one's value and the other's, by factor. None stands for a default."""
        names = sorted(self.factors.keys() | other.factors.keys())
        pairs = {name: (self.factors.get(name), other.factors.get(name)) for name in names}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def contrast(self, other: Manifest) -> str:
        pairs = self.differences(other).items()
        named = "; ".join(
            f"{name} ({_brief(own)}, not {_brief(its)})" for name, (own, its) in pairs
        )
        return f"{self.namespaces[0][:8]} differs from {other.namespaces[0][:8]} in: {named}."


def read_all(roots: Iterable[Path]) -> dict[str, Manifest]:
    """By identity, with the latest start last. Damaged ones are left out."""
    files, manifests = [], {}
    for root in roots:
        with contextlib.suppress(OSError):  # whoever opens its extents reports a folder that fails
            files += manifest_files(root)
    for _, _, path in sorted(files):
        if path.suffix != ".tmp" and (manifest := _read(path)):
            manifests[path.stem] = manifest
    return manifests


def write(root: Path, identity: str, manifest: Manifest) -> None:
    make_folder(root, parents=True)
    path = root / MANIFEST_NAME.format(identity)
    temporary = Path(f"{path}.{os.urandom(8).hex()}.tmp")
    try:
        with open(open_extent(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1))
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def prune(root: Path, stored: Set[str]) -> None:
    """Removes all but the newest of the manifests whose namespaces are not `stored`."""
    files = [(path, _read(path)) for _, _, path in sorted(manifest_files(root))]
    unused = [path for path, found in files if not found or stored.isdisjoint(found.namespaces)]
    for path in unused[:-_UNUSED_KEPT]:
        path.unlink(missing_ok=True)


def _read(path: Path) -> Manifest | None:
    refusals = OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError
    with contextlib.suppress(*refusals), open(open_extent(path), "rb") as file:
        return msgspec.json.decode(file.read(_MAX_BYTES), type=Manifest)
    return None


def _brief(value: str | None) -> str:
    return "the default" if value is None else value[:8] if _DIGEST.fullmatch(value) else value
