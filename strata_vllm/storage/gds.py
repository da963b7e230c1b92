"""Transfers between a file and GPU memory through kvikio, and the proof that they are direct."""

import contextlib
import importlib.util
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from strata_vllm import logger
from strata_vllm.device.pages import Buffer
from strata_vllm.storage.extent import Damaged

# kvikio and cuFile each silently fall back to POSIX, unless these are set before they load.
_NO_FALLBACK = {"KVIKIO_COMPAT_MODE": "OFF", "CUFILE_ALLOW_COMPAT_MODE": "false"}
_PROBE_TIMEOUT_S = 60
_PROBE_BYTES = 1 << 20


class GdsRefused(Exception):
    """cuFile failed. That does not mean that the file is damaged."""


class GpuWindow:
    """GPU memory that the drive can reach. Every use needs its GPU to be the current one."""

    def __init__(self, size: int) -> None:
        from strata_vllm.device.driver import GpuMemory

        # An allocation of its own, since kvikio registers all of the one that it is shown.
        self.memory = _call(GpuMemory, size)
        self.buffer = Buffer(self.memory.address, range(size))
        self._registered = False
        try:
            _call(_kvikio().memory_register, self.memory)
            self._registered = True
        except GdsRefused as error:
            logger.warning("Strata: GDS goes through cuFile's own buffers: %s", error)

    def close(self) -> None:
        with contextlib.suppress(GdsRefused):
            if self._registered:
                _call(_kvikio().memory_deregister, self.memory)
            _call(self.memory.free)


class GdsFile:
    """Calls block, without the GIL, in the caller's thread. A `span` is a slice of the window.

    cuFile knows registered memory by its first address alone, and bounces whatever else it is
    given through its own buffers. So every call names the whole window, and an offset in it.
    """

    def __init__(self, path: Path, mode: str, window: GpuWindow) -> None:
        self._file, self._memory = _call(_kvikio().CuFile, path, mode), window.memory

    def read(self, span: range, offset: int) -> None:
        if _call(self._file.raw_read, self._memory, len(span), offset, span.start) != len(span):
            raise Damaged("wrong_size", "it was cut short")

    def write(self, span: range, offset: int) -> None:
        if _call(self._file.raw_write, self._memory, len(span), offset, span.start) != len(span):
            raise GdsRefused("a write was cut short")

    def close(self) -> None:
        _call(self._file.close)


def probe(folder: str, gpu: int | None) -> str | None:
    """Why GPUDirect Storage does not work in the folder, or None if it does.

    The trial runs in a child process, since cuFile can hang or abort where it is not set up.
    """
    if gpu is None:
        return "there is no GPU"
    if not importlib.util.find_spec("kvikio"):
        return "kvikio is not installed (install strata-vllm[gds])"
    try:
        # Made and removed here, since the child may not live to do it.
        with tempfile.NamedTemporaryFile(dir=folder, prefix="strata-probe-") as scratch:
            scratch.truncate(_PROBE_BYTES)
            return _run_trial(scratch.name, gpu)
    except OSError as error:
        return f"no trial file can be written: {error.strerror}"


def _run_trial(path: str, gpu: int) -> str | None:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, path, str(gpu)],
        env={"CUFILE_LOGFILE_PATH": os.devnull, **os.environ, **_NO_FALLBACK},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    try:
        _, errors = child.communicate(timeout=_PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"cuFile did not answer in {_PROBE_TIMEOUT_S} s"
    finally:
        child.kill()  # and no wait: a process that is stuck in a driver does not die
    if child.returncode < 0:
        return f"cuFile crashed with {signal.Signals(-child.returncode).name}"
    if child.returncode:
        return (errors.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
    return None


def _kvikio() -> Any:
    os.environ.update(_NO_FALLBACK)
    import kvikio

    return kvikio


def _call(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (RuntimeError, OSError) as error:
        raise GdsRefused(" ".join(str(error).split())) from None


def _round_trip(path: Path, gpu: int) -> None:
    """Writes the window's first half to the file, and reads it back into the second."""
    from kvikio import cufile_driver

    from strata_vllm.device import driver

    sent, received = os.urandom(_PROBE_BYTES), bytearray(_PROBE_BYTES)
    with driver.current(gpu):
        _call(cufile_driver.driver_open)
        if cufile_driver.get("allow_compat_mode"):
            raise GdsRefused("cuFile insists on its POSIX fallback: unset it in cufile.json")
        window = GpuWindow(2 * _PROBE_BYTES)
        address, span = window.buffer
        driver.call("cuMemcpyHtoD", address, sent, _PROBE_BYTES)
        driver.call("cuCtxSynchronize")  # the copy may still be on its way, and cuFile won't wait
        file = GdsFile(path, "r+", window)
        file.write(span[:_PROBE_BYTES], 0)
        file.read(span[_PROBE_BYTES:], 0)
        file.close()
        driver.call("cuMemcpyDtoH", received, address + _PROBE_BYTES, _PROBE_BYTES)
    if received != sent:
        raise GdsRefused("cuFile read back other bytes than it wrote")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Both ways out skip the exit handlers, where cuFile has crashed even after working well.
    try:
        _round_trip(Path(sys.argv[1]), int(sys.argv[2]))
    except Exception as error:
        print(*(str(error) or repr(error)).split(), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
