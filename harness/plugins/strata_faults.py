"""Imported by a server: Strata on a disk that misbehaves as the file STRATA_FAULT_FILE says."""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from strata_vllm import connector
from strata_vllm.protocol import Plan
from strata_vllm.storage.posix import PosixFile

_CONTROL = Path(os.environ["STRATA_FAULT_FILE"])
_move = PosixFile._move


def _faulty_move(file: PosixFile, call: Callable[..., int], data: Any, offset: int) -> None:
    while (fault := _CONTROL.read_text()) == "hung":
        time.sleep(0.01)
    if fault.startswith("slow "):
        time.sleep(float(fault.split()[1]))
    if fault == "failing" or (fault == "full" and call is os.pwritev):
        code = errno.EIO if fault == "failing" else errno.ENOSPC
        raise OSError(code, os.strerror(code))
    _move(file, call, data, offset)


PosixFile._move = _faulty_move


class StrataConnector(connector.StrataConnector):
    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        if _CONTROL.read_text() == "long steps":
            time.sleep(0.2)
        super().handle_preemptions(kv_connector_metadata)
