"""What loading and recomputing cost, from rates measured while serving."""

from collections.abc import Iterable

from strata_vllm.cache.extent import Span, disk_bytes
from strata_vllm.protocol import Direction, StepSize, StepTime, TransferTime
from strata_vllm.scheduler.request import Request

# Until a copy has been timed: a PCIe 4 link.
_ASSUMED_LINK_BYTES_PER_S = 25e9
# Until a prefill has been timed, it counts as slow, so that only a very slow load is given up.
_ASSUMED_TOKENS_PER_S = 5000
_ASSUMED_LEAST_PREFILL_S = 2.0
# Smaller steps show the fixed cost of a step, larger ones the cost of a token.
LARGE_STEP_TOKENS = 256
# Until steps at several positions have been timed, attention is taken to double a token's cost at
# this position, as it does for an 8B model.
_ASSUMED_DOUBLING_TOKENS = 32768
_ASSUMPTION_WEIGHT = 0.03
# A step's weight in the fit halves after this many later ones.
_HALF_LIFE_STEPS = 32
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


class PrefillCost:
    """Fits a step's time to its tokens and its attention, by least squares of the relative error.

    A step that is held up, as by a compilation, then has little weight.
    """

    def __init__(self) -> None:
        # Both are 0 until a step has been timed.
        self.token_s = self.pair_s = 0.0
        # The sums of the normal equations.
        self._sums = [0.0] * 5

    def add(self, step: StepTime) -> None:
        seconds = max(step.seconds, 1e-9)
        x, y = step.size.tokens / seconds, step.size.pairs / _ASSUMED_DOUBLING_TOKENS / seconds
        # Pulls the two coefficients together, which decides only if all steps look alike.
        prior = (_ASSUMPTION_WEIGHT * (x + y)) ** 2
        terms = x * x + prior, x * y - prior, y * y + prior, x, y
        keep = 0.5 ** (1 / _HALF_LIFE_STEPS)
        self._sums = [keep * total + term for total, term in zip(self._sums, terms, strict=True)]
        xx, xy, yy, x1, y1 = self._sums
        determinant = xx * yy - xy * xy
        dense, attention = (yy * x1 - xy * y1) / determinant, (xx * y1 - xy * x1) / determinant
        if min(dense, attention) <= 0:
            dense, attention = x1 / xx, 0.0
        self.token_s, self.pair_s = dense, attention / _ASSUMED_DOUBLING_TOKENS

    def seconds(self, size: StepSize) -> float:
        return size.tokens * self.token_s + size.pairs * self.pair_s


class CostModel:
    def __init__(self) -> None:
        self._link = Rate(memory=1 << 30, least=16 << 20)
        self._disk = Rate(memory=1 << 30, least=16 << 20)
        self._prefill = PrefillCost()
        self.timed_prefills = 0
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
        if step.size.tokens >= LARGE_STEP_TOKENS:
            self._prefill.add(step)
            self.timed_prefills += 1
        else:
            self._small_steps.add(1, step.seconds)

    # The GPU

    def recompute_seconds(self, start: int, stop: int) -> float:
        """For a prompt's tokens from `start` to `stop`."""
        if not self.timed_prefills:
            return max(_ASSUMED_LEAST_PREFILL_S, (stop - start) / _ASSUMED_TOKENS_PER_S)
        return self._prefill.seconds(StepSize.of([(start, max(start, stop))]))

    def backlog_seconds(self, prefills: Iterable[Request]) -> float:
        """What the GPU has yet to compute of these prompts."""
        left = ((r.computed_tokens, max(r.computed_tokens, r.prompt_tokens)) for r in prefills)
        return self._prefill.seconds(StepSize.of(left))

    def dense_seconds(self, tokens: int) -> float:
        """The part of a prefill that is not attention."""
        return tokens * self._prefill.token_s

    def decode_step_seconds(self) -> float:
        return self._small_steps.seconds_for(1) or 0

    def tokens_in_decode_step(self) -> int:
        """How many tokens the GPU computes in the time that the smallest step takes anyway."""
        if not (self.timed_prefills and (seconds := self.decode_step_seconds())):
            return LARGE_STEP_TOKENS
        return int(seconds / self._prefill.token_s)

    def step_seconds(self, size: StepSize) -> float:
        return max(self._prefill.seconds(size), self.decode_step_seconds())

    # The link and the drives

    def disk_seconds(self, size: int) -> float | None:
        """None if the disk's rate is unknown."""
        return self._disk.seconds_for(size)

    def recent_disk_seconds(self, size: int, now: float) -> float:
        """0 if the disk has not been timed lately, so that one which was slow is tried again."""
        return (now - self._disk_read_at <= _SLOW_DISK_S and self.disk_seconds(size)) or 0

    def load_seconds(self, spans: list[Span]) -> float | None:
        """None if they need the disk and its rate is unknown."""
        total = sum((span.stop - span.first) * span.extent.group.block_bytes for span in spans)
        link = self._link.seconds_for(total) or total / _ASSUMED_LINK_BYTES_PER_S
        if not (from_disk := disk_bytes(spans)):
            return link
        disk = self.disk_seconds(from_disk)
        return None if disk is None else max(link, disk)

    def read_timeout_s(self, start: int, stop: int) -> float:
        return _GRACE_S + 2 * self.recompute_seconds(start, stop)
