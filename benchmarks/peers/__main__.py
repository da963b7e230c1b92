"""Installs LMCache into a folder of its own: python -m benchmarks.peers [FOLDER]

The folder lies over this environment, so every system runs on the very same vLLM and torch.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.peers import DEFAULT_FOLDER, HERE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=DEFAULT_FOLDER)
    parser.add_argument("--uv", default=shutil.which("uv"), help="uv's path; without uv, pip runs")
    options = parser.parse_args()
    if options.uv:
        command = [options.uv, "pip", "install", "--python", sys.executable]
    else:
        command = [sys.executable, "-m", "pip", "install"]
    command += ["--upgrade", "--no-deps", "--target", options.folder]
    sys.exit(subprocess.run([*command, "-r", HERE / "requirements.txt"]).returncode)


if __name__ == "__main__":
    main()
