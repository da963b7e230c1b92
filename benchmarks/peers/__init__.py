"""The other connectors' packages and shims, which only their own servers see."""

import os
from pathlib import Path

HERE = Path(__file__).parent
DEFAULT_FOLDER = HERE.parents[1] / ".tools" / "peers"


def python_path(*packages: Path) -> dict[str, str]:
    """The environment in which a server finds the shims and `packages`."""
    folders = [HERE / "shims", *packages, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)}
