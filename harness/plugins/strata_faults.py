"""Imported by a server: Strata on a disk that misbehaves as the file STRATA_FAULT_FILE says."""

import errno
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from strata_vllm import connector
from strata_vllm.protocol import Plan
from strata_vllm.scheduler.split import Helper, Splitter
from strata_vllm.storage.posix import PosixFile

_CONTROL = Path(os.environ["STRATA_FAULT_FILE"])
_move, _plan_chunk = PosixFile._move, Splitter._plan_chunk
_drive = threading.Lock()


def _faulty_move(file: PosixFile, call: Callable[..., int], data: Any, offset: int) -> None:
    while (fault := _CONTROL.read_text()) == "hung":
        time.sleep(0.01)
    if fault.startswith("slow "):
        time.sleep(float(fault.split()[1]))
    if fault.startswith("rate "):
        with _drive:
            time.sleep(len(data) / float(fault.split()[1].rstrip(",")))
    if fault == "failing" or (fault == "full" and call is os.pwritev):
        code = errno.EIO if fault == "failing" else errno.ENOSPC
        raise OSError(code, os.strerror(code))
    _move(file, call, data, offset)


def _plan_fixed_head(splitter: Splitter, helper: Helper, readers: int) -> bool:
    if len(words := _CONTROL.read_text().partition(", split ")[2].split()) != 2:
        return _plan_chunk(splitter, helper, readers)
    head, helper.chunk_tokens = map(int, words)
    helper.goal_tokens = min(head, helper.max_tokens)
    return helper.computed_tokens < helper.goal_tokens


PosixFile._move, Splitter._plan_chunk = _faulty_move, _plan_fixed_head


class StrataConnector(connector.StrataConnector):
    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        if _CONTROL.read_text() == "long steps":
            time.sleep(0.2)
        super().handle_preemptions(kv_connector_metadata)
