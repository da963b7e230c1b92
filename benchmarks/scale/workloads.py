"""What fills the cache, and which requests then arrive when. Arrivals do not wait for answers."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import msgspec

from benchmarks.scale.host import MAX_TOKENS, Host, tokens_in
from benchmarks.serving.prompts import Request, text
from strata_vllm.simulator.trace import Record, read_lines

_DOCUMENT_TOKENS = 20_480
_QUESTION_TOKENS = 128
_ANSWER_TOKENS = 32
_TRACE_BLOCK_TOKENS = 512
_MOST_TRACE_ANSWER_TOKENS = 512


@dataclass(frozen=True)
class Workload:
    host: Host
    # Requests that arrive in this window are timed.
    seconds: float
    # Those that arrive before it are not, and bring the queues to their steady state.
    lead_in_s: ClassVar[float] = 15
    empties_gpu: ClassVar = False
    restarts: ClassVar = False

    def fill(self, seed: int) -> list[list[int]]:
        """The prompts that are computed beforehand, in order."""
        return []

    def requests(self, seed: int) -> list[Request]:
        """In order of arrival, which counts from the start of the lead-in."""
        raise NotImplementedError

    def server_key(self) -> object:
        """Workloads with the same key have the same fill, and follow each other on one server."""
        return self

    def _arrivals(self, per_second: float, rng: random.Random) -> list[float]:
        """A Poisson process, given its count: a run that drew fewer would have an easier load."""
        return [
            arrival_s
            for start, length in ((0, self.lead_in_s), (self.lead_in_s, self.seconds))
            for arrival_s in sorted(
                start + length * rng.random() for _ in range(round(per_second * length))
            )
        ]


@dataclass(frozen=True)
class Documents(Workload):
    per_second: float
    # The size of all documents together, as a multiple of DRAM.
    drams: float = 4

    def __str__(self) -> str:
        return f"{self.per_second:g} questions a second on {self._library_in_words()}"

    def fill(self, seed: int) -> list[list[int]]:
        count = max(1, tokens_in(self.drams * self.host.dram_gib) // _DOCUMENT_TOKENS)
        return [text(f"document {number}", _DOCUMENT_TOKENS) for number in range(count)]

    def requests(self, seed: int) -> list[Request]:
        rng, library = random.Random(f"{self} {seed}"), self.fill(seed)
        return [_ask(rng.choice(library), at, rng) for at in self._arrivals(self.per_second, rng)]

    def server_key(self) -> object:
        return self.host, self.drams

    def _library_in_words(self) -> str:
        count = len(self.fill(0))
        return f"{count} documents of {_DOCUMENT_TOKENS} tokens ({self.drams:g}x DRAM)"


@dataclass(frozen=True)
class Burst(Documents):
    """`per_second` counts bursts, each on another document."""

    questions: int = 16
    lead_in_s = 0
    empties_gpu = True

    def __str__(self) -> str:
        return (
            f"{self.questions} questions at once, every {1 / self.per_second:g} s, on one of "
            f"{self._library_in_words()} that the GPU does not hold"
        )

    def requests(self, seed: int) -> list[Request]:
        rng, library = random.Random(f"{self} {seed}"), self.fill(seed)
        count = min(len(library), max(1, round(self.seconds * self.per_second)))
        return [
            _ask(document, number / self.per_second, rng)
            for number, document in enumerate(rng.sample(library, count))
            for _ in range(self.questions)
        ]


@dataclass(frozen=True)
class Restart(Documents):
    lead_in_s = 0
    restarts = True

    def __str__(self) -> str:
        return f"{super().__str__()}, from the moment that every process has been restarted"


@dataclass(frozen=True)
class Unique(Workload):
    per_second: float
    tokens: int = 2048
    output_tokens: int = 128

    def __str__(self) -> str:
        return (
            f"{self.per_second:g} requests a second with nothing to reuse: {self.tokens} tokens "
            f"in and {self.output_tokens} out"
        )

    def requests(self, seed: int) -> list[Request]:
        return [
            Request(text(f"unique {at}", self.tokens), self.output_tokens, arrival_s=at)
            for at in self._arrivals(self.per_second, random.Random(seed))
        ]


class _Turn(Record):
    output_length: int = 1

    def prompt(self) -> list[int]:
        blocks = (text(f"block {block}", _TRACE_BLOCK_TOKENS) for block in self.hash_ids)
        longest = MAX_TOKENS - _MOST_TRACE_ANSWER_TOKENS
        return [token for block in blocks for token in block][: min(self.input_length, longest)]


@dataclass(frozen=True)
class Replay(Workload):
    """A window of a trace in Mooncake's format. Each seed has the next window."""

    speed: float
    path: Path | None
    # Late enough for the earlier requests to fill the default host's disk.
    start_s: float = 3000

    def __str__(self) -> str:
        name = self.path and self.path.name
        return f"{name} at {self.speed:g}x its speed, from second {self.start_s:g} on"

    def fill(self, seed: int) -> list[list[int]]:
        """The latest earlier prompts that fit the tiers, less those that a later turn continues."""
        room = tokens_in(self.host.dram_gib + self.host.disk_gib) // _TRACE_BLOCK_TOKENS
        prompts, seen = [], set()
        for _, turn in reversed([pair for pair in self._turns(seed) if pair[0] < 0]):
            # A later turn has all of this one's blocks but the last one or two.
            if len(seen) < room and len(set(turn.hash_ids) - seen) > 2:
                seen.update(turn.hash_ids)
                prompts.append(turn.prompt())
        return prompts[::-1]

    def requests(self, seed: int) -> list[Request]:
        return [
            Request(
                turn.prompt(),
                max(1, min(turn.output_length, _MOST_TRACE_ANSWER_TOKENS)),
                arrival_s=arrival_s,
            )
            for arrival_s, turn in self._turns(seed)
            if 0 <= arrival_s < self.lead_in_s + self.seconds
        ]

    def _turns(self, seed: int) -> Iterator[tuple[float, _Turn]]:
        turns = [msgspec.json.decode(line, type=_Turn) for _, line in read_lines(self.path)]
        turns.sort(key=lambda turn: turn.timestamp)
        for turn in turns:
            trace_s = (turn.timestamp - turns[0].timestamp) / 1e3 - self.start_s
            if turn.input_length:
                yield trace_s / self.speed - seed * self.seconds + self.lead_in_s, turn


def _ask(document: Sequence[int], arrival_s: float, rng: random.Random) -> Request:
    question = text(f"question {rng.random()}", _QUESTION_TOKENS)
    return Request([*document, *question], _ANSWER_TOKENS, arrival_s=arrival_s)


def catalog(host: Host, agent_trace: Path | None, chat_trace: Path | None) -> dict[str, Workload]:
    return {
        "documents-2": Documents(host, 75, per_second=2),
        "documents-4": Documents(host, 75, per_second=4),
        "burst": Burst(host, 40, per_second=0.5),
        "restart": Restart(host, 30, per_second=2),
        "slow-drive": Documents(replace(host, read_gb_s=2.0, write_gb_s=1.5), 75, per_second=1),
        "array": Documents(replace(host, read_gb_s=28.0, write_gb_s=16.0), 45, per_second=4),
        # The default DRAM holds hardly more than the GPU does.
        "dram-alone": Documents(
            replace(host, dram_gib=2 * host.dram_gib, disk_gib=0.0), 45, per_second=4, drams=0.8
        ),
        "unique": Unique(host, 45, per_second=6),
        "agent": Replay(host, 180, speed=0.5, path=agent_trace),
        "chat": Replay(host, 120, speed=0.3, path=chat_trace),
    }
