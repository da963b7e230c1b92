"""A device whose streams run work as late as their events allow, so a missing wait shows."""

from collections import deque

from strata_vllm.device import host
from strata_vllm.device.cpu import CpuDevice


class LateEvent:
    def __init__(self, stream):
        self._stream, self._after = stream, stream.queued
        self._at = stream.runtime.now

    def query(self):
        return self._stream.ran >= self._after

    def complete(self):
        while not self.query():
            self._stream.ran += 1
            self._stream.work.popleft()()

    def synchronize(self):
        self._stream.dawdle()
        self.complete()

    def elapsed_time(self, end):
        return (end._at - self._at) * 1e3


class LateStream:
    def __init__(self, runtime):
        self.runtime, self.work = runtime, deque()
        self.queued = self.ran = 0

    def enqueue(self, call):
        self.work.append(call)
        self.queued += 1

    def dawdle(self):
        self.runtime.sleep(self.runtime.rng.choice((0, 0, 0.001, 0.02)))

    def copy(self, pages, to_gpu, layerwise=False):
        self.enqueue(lambda: host.copy_pages(pages))

    def record(self):
        return LateEvent(self)

    def checksum(self, pages):
        self.record().synchronize()
        return host.copy_pages(pages)


class LateDevice(CpuDevice):
    def __init__(self, runtime):
        self.compute = LateStream(runtime)
        # A GPU's pages from disk cross the link and are summed in place, and a CPU's do not.
        self.is_gpu = runtime.rng.random() < 0.7

    def pin(self, address, size):
        return True

    def stream(self):
        return LateStream(self.compute.runtime)

    def mark(self, timing=False):
        return self.compute.record()

    def wait(self, event):
        self.compute.enqueue(event.complete)
