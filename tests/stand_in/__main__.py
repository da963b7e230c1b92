"""Builds the stand-in driver if it has changed, and runs a command on it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "driver"
HEADERS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
BUILDS = Path(__file__).parents[2] / "build/stand-in"


def compiler(*arguments, **options):
    command = ["g++", "-std=c++17", "-O1", "-Wall", "-fPIC", "-isystem", HEADERS, *arguments]
    return subprocess.check_output(command, text=True, **options)


def missing_functions():
    """kvikio and Triton look up many that they never call. Each says so if it is called."""
    declarations = compiler("-E", "-x", "c++", "-", input="#include <cufile.h>")
    names = set(re.findall(r"\b(?:CUresult|CUfileError_t|void|long)\s+(cu[A-Z]\w*)", declarations))
    stub = 'extern "C" [[gnu::weak]] long {0}() {{ puts("stand-in GPU: no {0}"); return 801; }}'
    return "\n".join(["#include <cstdio>", *map(stub.format, sorted(names))])


def build(folder):
    (folder / "missing.cpp").write_text(missing_functions())
    sources = [*sorted(SOURCES.glob("*.cpp")), "missing.cpp"]
    link = ["-shared", "-pthread", "-Wl,-Bsymbolic", "-Wl,-soname,libcuda.so.1"]
    compiler(*sources, *link, "-o", "libcuda.so.1", "-ldl", cwd=folder)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to("libcuda.so.1")
    # Only a loaded library of this name keeps torch and kvikio from loading NVIDIA's.
    link = ["-shared", "-Wl,-soname,libcufile.so.0", "-Wl,--no-as-needed", "-L.", "-lcuda"]
    compiler(*link, "-o", "libcufile.so.0", cwd=folder)


def built():
    files = [*sorted(SOURCES.iterdir()), Path(__file__), HEADERS / "cuda.h"]
    folder = BUILDS / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
    if not folder.exists():
        shutil.rmtree(BUILDS, ignore_errors=True)
        BUILDS.mkdir(parents=True)
        build(unfinished := Path(tempfile.mkdtemp(dir=BUILDS)))
        unfinished.rename(folder)
    return folder


def main():
    if not shutil.which("g++"):
        sys.exit("The CUDA tests need g++ to build their stand-in driver: `apt install g++`.")
    folder = built()
    environment = {
        "STRATA_STAND_IN": "1",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "LD_LIBRARY_PATH": str(folder),
        "LD_PRELOAD": "libcuda.so.1:libcufile.so.0",
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(BUILDS.with_name("stand-in-triton")),
    }
    inherited = {name: value for name, value in os.environ.items() if name != "STRATA_CPU_ENGINE"}
    os.execvpe(sys.argv[1], sys.argv[1:], inherited | environment)


main()
