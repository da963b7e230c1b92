"""Several replays of one trace, each on a core of its own."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.config import Settings
from strata_vllm.simulator.machine import Machine
from strata_vllm.simulator.replay import Replay, Result
from strata_vllm.simulator.trace import Trace

Case = tuple[Machine, type[LruPolicy]]

# In a worker: the trace, and the finished requests of every case.
_shared: tuple[Trace, Any]


def sweep(trace: Trace, cases: list[Case], advance: Callable[[int], None]) -> list[Result]:
    """Calls `advance` with the number of requests replayed since its last call."""
    context = multiprocessing.get_context("fork")  # so that the trace is not copied
    finished, shown = context.RawArray("q", len(cases)), 0
    workers = min(len(cases), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, context, _share, (trace, finished)) as pool:
        futures = [pool.submit(_replay, number, *case) for number, case in enumerate(cases)]
        while wait(futures, timeout=0.2).not_done:
            advance((total := sum(finished)) - shown)
            shown = total
        return [future.result() for future in futures]


def _share(trace: Trace, finished: Any) -> None:
    global _shared
    _shared = trace, finished
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    gc.freeze()


def _replay(number: int, machine: Machine, placement: type[LruPolicy]) -> Result:
    trace, finished = _shared
    replay = Replay(trace, machine, placement, Settings())
    return replay.run(lambda count: finished.__setitem__(number, count))
