"""What loading and recomputing cost, from rates measured while serving."""

from strata_vllm.cache.extent import Span, disk_bytes
from strata_vllm.protocol import Direction, StepTime, TransferTime

# Until a copy has been timed: a PCIe 4 link.
_ASSUMED_LINK_BYTES_PER_S = 25e9
# Until a prefill has been timed, it counts as slow, so that only a very slow load is given up.
_ASSUMED_TOKENS_PER_S = 5000
_ASSUMED_LEAST_PREFILL_S = 2.0
# Smaller steps show the fixed cost of a step, larger ones the cost of a token.
_LARGE_STEP_TOKENS = 256
# A disk that is judged too slow gets no more reads to measure, so the judgement has to expire.
_SLOW_DISK_S = 30.0
# A read is given up once it has taken this much longer than twice the recompute.
_GRACE_S = 10.0


class Rate:
    """A moving average. A sample's weight halves per `memory` added and per 4 s measured."""

    def __init__(self, memory: float, least: float) -> None:
        self._memory, self._least = memory, least
        self._amount = self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        keep = 0.5 ** (amount / self._memory + seconds / 4)
        self._amount = self._amount * keep + amount
        self._seconds = self._seconds * keep + seconds

    def reset(self) -> None:
        self._amount = self._seconds = 0.0

    def seconds_for(self, amount: float) -> float | None:
        """None while too little has been seen to tell a rate from a latency."""
        if self._amount < self._least and self._seconds < 0.5:
            return None
        return amount * self._seconds / max(self._amount, 1e-9)


class CostModel:
    def __init__(self) -> None:
        self._link = Rate(memory=1 << 30, least=16 << 20)
        self._disk = Rate(memory=1 << 30, least=16 << 20)
        self._prefill = Rate(memory=1 << 16, least=_LARGE_STEP_TOKENS)
        self._small_steps = Rate(memory=4, least=1)
        self._disk_read_at = 0.0

    def add_transfer(self, transfer: TransferTime, now: float) -> None:
        if transfer.direction is Direction.DRAM_READ:
            self._link.add(transfer.size, transfer.seconds)
        elif transfer.direction is Direction.DISK_READ:
            if now - self._disk_read_at > _SLOW_DISK_S:
                self._disk.reset()
            self._disk.add(transfer.size, transfer.seconds)
            self._disk_read_at = now

    def add_step(self, step: StepTime) -> None:
        if step.tokens >= _LARGE_STEP_TOKENS:
            self._prefill.add(step.tokens, step.seconds)
        else:
            self._small_steps.add(1, step.seconds)

    def recompute_seconds(self, tokens: int) -> float:
        measured = self._prefill.seconds_for(tokens)
        assumed = max(_ASSUMED_LEAST_PREFILL_S, tokens / _ASSUMED_TOKENS_PER_S)
        return assumed if measured is None else measured

    def read_timeout_s(self, tokens: int) -> float:
        return _GRACE_S + 2 * self.recompute_seconds(tokens)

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

    def disk_is_slower(self, spans: list[Span], tokens: int, now: float) -> bool:
        """Whether reading the spans takes longer than computing `tokens`."""
        if now - self._disk_read_at > _SLOW_DISK_S:
            return False
        return (self._disk.seconds_for(disk_bytes(spans)) or 0) > self.recompute_seconds(tokens)
