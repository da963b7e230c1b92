"""What loading and recomputing cost, from rates measured while serving."""

from collections.abc import Callable

from strata_vllm.protocol import Report
from strata_vllm.scheduler.index import Span

# Until a copy has been timed: a PCIe 4 link.
_ASSUMED_LINK_BYTES_PER_S = 25e9
# Smaller steps show the fixed cost of a step, larger ones the cost of a token.
_LARGE_STEP_TOKENS = 256
# A verdict against the disk stops the reads that could overturn it, so it has to expire.
_DISK_VERDICT_S = 30.0


class Rate:
    """Amount per second over about the last `memory` of the amount."""

    def __init__(self, memory: float, least: float) -> None:
        self._memory, self._least = memory, least
        self._amount = self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        keep = 0.5 ** (amount / self._memory + seconds / 4)
        self._amount = self._amount * keep + amount
        self._seconds = self._seconds * keep + seconds

    def forget(self) -> None:
        self._amount = self._seconds = 0.0

    def seconds_for(self, amount: float) -> float | None:
        """None while too little has been seen to tell a rate from a latency."""
        if not self._amount or (self._amount < self._least and self._seconds < 0.5):
            return None
        return amount * self._seconds / self._amount


class Costs:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._link = Rate(memory=1 << 30, least=16 << 20)
        self._disk = Rate(memory=1 << 30, least=16 << 20)
        self._prefill = Rate(memory=1 << 16, least=_LARGE_STEP_TOKENS)
        self._small_steps = Rate(memory=4, least=1)
        self._disk_seen_at = 0.0

    def observe(self, report: Report) -> None:
        for route, rate in (("dram_read", self._link), ("disk_read", self._disk)):
            if seconds := report.counts.get(("seconds", route)):
                rate.add(report.counts.get(("bytes", route), 0), seconds)
        if ("seconds", "disk_read") in report.counts:
            self._disk_seen_at = self._clock()
        for tokens, seconds in report.steps:
            if tokens >= _LARGE_STEP_TOKENS:
                self._prefill.add(tokens, seconds)
            else:
                self._small_steps.add(1, seconds)

    def recompute_seconds(self, tokens: int) -> float | None:
        return self._prefill.seconds_for(tokens)

    def step_seconds(self, tokens: int) -> float:
        return max(self._prefill.seconds_for(tokens) or 0, self._small_steps.seconds_for(1) or 0)

    def load_seconds(self, spans: list[Span]) -> float | None:
        """None if they need the disk and its rate is unknown."""
        total = sum((span.stop - span.first) * span.extent.group.block_bytes for span in spans)
        link = self._link.seconds_for(total) or total / _ASSUMED_LINK_BYTES_PER_S
        if not (from_disk := disk_bytes(spans)):
            return link
        disk = self._disk.seconds_for(from_disk)
        return None if disk is None else max(link, disk)

    def disk_is_slower(self, spans: list[Span], tokens: int) -> bool:
        """Whether reading the spans takes longer than computing `tokens`."""
        reading = self._disk.seconds_for(disk_bytes(spans))
        computing = self.recompute_seconds(tokens)
        if reading is None or computing is None or reading <= computing:
            return False
        if self._clock() - self._disk_seen_at > _DISK_VERDICT_S:
            self._disk.forget()
            return False
        return True


def disk_bytes(spans: list[Span]) -> int:
    return sum(span.disk_blocks * span.extent.group.block_bytes for span in spans)
