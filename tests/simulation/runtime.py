"""Threads that take turns as a seeded generator says, on a clock that costs no time."""

import contextlib
from collections import deque
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from strata_vllm.storage import folder
from strata_vllm.worker import (
    catalog,
    disk,
    dram_copier,
    drive,
    reads,
    scatter,
    stats,
    threads,
    transfer,
    worker,
    writes,
)

_THREADED = catalog, dram_copier, drive, folder, reads, scatter, stats, threads, transfer, writes


class Runtime:
    """The caller is the engine's thread. The worker's threads run only while it waits."""

    def __init__(self, rng):
        self.rng, self.now = rng, 1.8e9
        self._main = getcurrent()
        self._wake_at = {}

    def spawn(self, target, *args):
        self._wake_at[greenlet(lambda: target(*args), self._main)] = self.now

    def sleep(self, seconds):
        me = getcurrent()
        self._wake_at[me] = self.now + seconds
        if me is not self._main:
            self._main.switch()
            return
        while True:
            self.now = max(self.now, min(self._wake_at.values()))
            assert self.now < float("inf"), "every thread waits for another"
            thread = self.rng.choice([t for t, at in self._wake_at.items() if at <= self.now])
            del self._wake_at[thread]
            if thread is me:
                return
            thread.switch()

    def wake(self, thread):
        if thread in self._wake_at:
            self._wake_at[thread] = self.now

    def kill_threads(self):
        while self._wake_at:
            self._wake_at.popitem()[0].throw()

    def install(self, patch):
        def clock():
            return self.now

        time = SimpleNamespace(monotonic=clock, perf_counter=clock, sleep=self.sleep)
        time.time_ns = lambda: int(self.now * 1e9)
        threading = SimpleNamespace(
            Lock=contextlib.nullcontext,
            RLock=contextlib.nullcontext,
            Condition=lambda lock=None: Condition(self),
            Event=lambda: Flag(self),
            Thread=lambda target, args=(), **_: SimpleNamespace(
                start=lambda: self.spawn(target, *args)
            ),
        )
        for module in (*_THREADED, disk, worker):
            patch.setattr(module, "time", time, raising=False)
            patch.setattr(module, "threading", threading, raising=False)
        patch.setattr(threads, "_run_as_batch", lambda: None)  # these threads are the test's own


class Condition(contextlib.nullcontext):
    def __init__(self, runtime):
        super().__init__()
        self._runtime, self._waiters = runtime, deque()

    def wait(self, timeout=float("inf")):
        self._waiters.append(me := getcurrent())
        self._runtime.sleep(timeout)
        if me in self._waiters:
            self._waiters.remove(me)

    def wait_for(self, predicate, timeout=None):
        deadline = self._runtime.now + (float("inf") if timeout is None else timeout)
        while not predicate() and self._runtime.now < deadline:
            Condition.wait(self, deadline - self._runtime.now)
        return bool(predicate())

    def notify(self):
        if self._waiters:
            self._runtime.wake(self._waiters.popleft())

    def notify_all(self):
        while self._waiters:
            self.notify()


class Flag(Condition):
    raised = False

    def set(self):
        self.raised = True
        self.notify_all()

    def clear(self):
        self.raised = False

    def wait(self, timeout):
        return self.wait_for(lambda: self.raised, timeout)
