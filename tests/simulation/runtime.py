"""Threads that take turns as a seeded generator says, on a clock that costs no time."""

import math
import os
import random
import sys
from collections import deque
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

_THREADED_PACKAGES = "strata_vllm.worker.", "strata_vllm.storage."


class Thread(greenlet):
    """One that Strata has started. It belongs to the process of whoever started it."""

    killed = False


def enter_process(process):
    getcurrent().process = process


class Runtime:
    """A thread runs until it waits. The test's own thread then picks the next."""

    def __init__(self, rng):
        self.rng, self.now = rng, 1.8e9
        self._main = getcurrent()
        # When each thread wakes, and those that wait with no timeout.
        self._wake_at, self._blocked = {}, {}

    def together(self, calls):
        """Runs each call on a thread of its own, and returns when all have."""
        if len(calls) == 1:
            calls[0]()
            return
        running, changed = list(calls), Condition(self)

        def run(call):
            call()
            running.remove(call)
            changed.notify()

        for call in calls:
            self._wake_at[greenlet(lambda call=call: run(call), self._main)] = self.now
        with changed:
            changed.wait_for(lambda: not running)

    def sleep(self, seconds):
        me = getcurrent()
        if getattr(me, "killed", False):
            raise GreenletExit
        if seconds == math.inf:
            self._blocked[me] = None
        else:
            self._wake_at[me] = self.now + seconds
        if me is not self._main:
            self._main.switch()
            return
        while True:
            assert self._wake_at, "every thread waits for another"
            self.now = max(self.now, min(self._wake_at.values()))
            thread = self.rng.choice([t for t, at in self._wake_at.items() if at <= self.now])
            del self._wake_at[thread]
            if thread is me:
                return
            thread.switch()

    def wake(self, thread):
        if thread in self._wake_at or thread in self._blocked:
            self._blocked.pop(thread, None)
            self._wake_at[thread] = self.now

    def kill(self, process=None):
        """Ends the threads of one process, or all but the test's own."""
        doomed = [
            thread
            for thread in (*self._wake_at, *self._blocked)
            if process is None or (isinstance(thread, Thread) and thread.process is process)
        ]
        for thread in doomed:
            self._wake_at.pop(thread, None)
            self._blocked.pop(thread, None)
        for thread in doomed:
            if thread is not self._main:
                thread.killed, thread.parent = True, getcurrent()
                thread.throw()

    def install(self, patch):
        def clock():
            return self.now

        time = SimpleNamespace(monotonic=clock, perf_counter=clock, time=clock, sleep=self.sleep)
        time.time_ns = lambda: int(self.now * 1e9)
        threading = SimpleNamespace(
            Lock=lambda: Lock(self),
            RLock=lambda: Lock(self),
            Condition=lambda lock=None: Condition(self, lock),
            Event=lambda: Event(self),
            Thread=lambda target, args=(), **_: SimpleNamespace(
                start=lambda: self._start(target, args)
            ),
        )
        for name in [name for name in sys.modules if name.startswith(_THREADED_PACKAGES)]:
            patch.setattr(sys.modules[name], "time", time, raising=False)
            patch.setattr(sys.modules[name], "threading", threading, raising=False)
        patch.setattr(os, "sched_setscheduler", lambda *_: None)  # it would act on the test
        patch.setattr(os, "urandom", random.Random(self.rng.random()).randbytes)

    def _start(self, target, args):
        thread = Thread(lambda: target(*args), self._main)
        thread.process = getcurrent().process
        self._wake_at[thread] = self.now


class Lock:
    """Reentrant. It matters only if its holder waits, as it does for a slow disk."""

    def __init__(self, runtime):
        self._runtime, self._holder, self._depth, self._waiters = runtime, None, 0, []

    def __enter__(self):
        me = getcurrent()
        while self._depth and self._holder is not me:
            self._waiters.append(me)
            self._runtime.sleep(math.inf)
        self._holder = me
        self._depth += 1

    def __exit__(self, *_):
        if self._holder is getcurrent():  # not so for a thread that is killed in a wait
            self._depth -= 1
            if not self._depth:
                self._holder = None
                while self._waiters:
                    self._runtime.wake(self._waiters.pop())


class Condition:
    def __init__(self, runtime, lock=None):
        self._runtime, self._lock, self._waiters = runtime, lock or Lock(runtime), deque()

    def __enter__(self):
        self._lock.__enter__()

    def __exit__(self, *_):
        self._lock.__exit__()

    def wait(self, timeout=None):
        self._waiters.append(me := getcurrent())
        self._lock.__exit__()
        self._runtime.sleep(math.inf if timeout is None else timeout)
        if timed_out := me in self._waiters:
            self._waiters.remove(me)
        self._lock.__enter__()
        return not timed_out

    def wait_for(self, predicate, timeout=None):
        deadline = self._runtime.now + (math.inf if timeout is None else timeout)
        while not predicate() and self._runtime.now < deadline:
            self.wait(deadline - self._runtime.now)
        return bool(predicate())

    def notify(self):
        if self._waiters:
            self._runtime.wake(self._waiters.popleft())

    def notify_all(self):
        while self._waiters:
            self.notify()


class Event:
    def __init__(self, runtime):
        self._changed, self._is_set = Condition(runtime), False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._changed.notify_all()

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        with self._changed:
            return self._changed.wait_for(self.is_set, timeout)
