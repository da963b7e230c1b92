"""Lets a server import `server_extensions`."""

import os
from pathlib import Path

_PATHS = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]

EXTENSIONS = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}
TRAINER = "--worker-extension-cls", "server_extensions.Trainer"
