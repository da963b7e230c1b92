"""A request's state, the answers that a lookup can give it, and the table of all requests."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from strata_vllm.cache.engine import HashedRequest
from strata_vllm.cache.extent import Span
from strata_vllm.cache.index import Match
from strata_vllm.protocol import BASE_MODEL


class RequestState(Enum):
    """docs/architecture.md has the diagram."""

    # Not yet seen by the cache. It stays so while the engine is paused.
    NEW = auto()
    # Waits for the workers' next report, which may change what it can hit.
    POLLING = auto()
    # In vLLM's queue, without GPU blocks.
    WAITING = auto()
    # Holds GPU blocks, which a background load is filling or has filled.
    LOADING = auto()
    PREFILLING = auto()
    DECODING = auto()
    FINISHED = auto()


NEW, POLLING, WAITING, LOADING, PREFILLING, DECODING, FINISHED = RequestState

_NEXT_STATES = {
    NEW: {POLLING, WAITING, FINISHED},
    POLLING: {WAITING, FINISHED},
    WAITING: {LOADING, PREFILLING, FINISHED},
    LOADING: {PREFILLING, WAITING, FINISHED},
    PREFILLING: {DECODING, WAITING, FINISHED},
    DECODING: {WAITING, FINISHED},
}


class Offer(NamedTuple):
    """vLLM may admit the request. Strata would then load `match`, beyond the GPU's own hit."""

    local_tokens: int
    match: Match
    layerwise: bool = False
    fork_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.match.tokens - self.local_tokens


@dataclass(slots=True)
class WaitForPoll:
    """The request is in the state POLLING."""


@dataclass(slots=True)
class WaitForWeights:
    """The weights may have changed, so even a hit on the GPU may be stale."""


@dataclass(slots=True)
class WaitForLoad:
    """Another request is loading some of the same blocks."""

    leader: Request


@dataclass(slots=True)
class WaitForPrefill:
    """Another request is about to compute the first `shared_tokens`."""

    leader: Request
    shared_tokens: int


@dataclass(slots=True)
class WaitForCache:
    """A save, a write or a prefetch of some of its blocks is in flight."""


@dataclass(slots=True)
class WaitForRoom:
    """Background loads already hold their share of the GPU's blocks."""

    local_tokens: int
    blocks: int
    disk_bytes: int
    # The last span that needs the disk.
    last_read: Span | None


Wait = WaitForPoll | WaitForWeights | WaitForLoad | WaitForPrefill | WaitForCache | WaitForRoom


@dataclass(slots=True, eq=False, kw_only=True)
class Request(HashedRequest):
    id: str
    lora_id: int = BASE_MODEL
    # False under vLLM's `skip_reading_external_kv`. Its lookup may then neither hit nor wait.
    may_load: bool = True
    # Whether a helper may compute the head of its load from disk.
    may_split: bool = False
    # Only this many leading tokens are stored.
    max_save_tokens: int = 1 << 62

    # Only `RequestTable` changes it.
    state: RequestState = NEW
    # Each rank's weight revision when `weights_digest` was taken.
    revisions: tuple[int, ...] = ()
    # It came to an idle engine, so any erasure that its poll reports is older than it.
    woke_engine: bool = False
    # How much of its prompt was stored when it arrived.
    stored_tokens: int = 0

    # Why its last lookup was put off, since when it has waited, and for which poll.
    wait: Wait | None = None
    waiting_since: float | None = None
    awaited_poll: int = 0
    # It has waited for another request's load or prefill.
    coalesced: bool = False

    # Tokens that were on the GPU at its admission, and that are computed or scheduled.
    local_tokens: int = 0
    computed_tokens: int = 0
    # Another prompt leaves this one here, so a hybrid model keeps its window or state here too.
    fork_tokens: int = 0
    # By cache group, the first block that has not been considered for saving.
    next_to_save: dict[int, int] = field(default_factory=dict)
    saved_at: float = 0.0

    @property
    def is_running(self) -> bool:
        return self.state is PREFILLING or self.state is DECODING

    @property
    def has_blocks(self) -> bool:
        return self.is_running or self.state is LOADING


class RequestTable:
    """The unfinished requests by state, each state in the order that they entered it."""

    def __init__(self) -> None:
        self._by_state: dict[RequestState, dict[Request, None]] = {s: {} for s in _NEXT_STATES}

    def __getitem__(self, state: RequestState) -> Collection[Request]:
        return self._by_state[state]

    def __len__(self) -> int:
        return sum(map(len, self._by_state.values()))

    def __iter__(self) -> Iterator[Request]:
        return self.of(*self._by_state)

    def of(self, *states: RequestState) -> Iterator[Request]:
        return chain.from_iterable(self._by_state[state] for state in states)

    def add(self, request: Request) -> None:
        self._by_state[NEW][request] = None

    def move(self, request: Request, state: RequestState) -> None:
        assert state in _NEXT_STATES[request.state], f"{request.state} cannot become {state}"
        del self._by_state[request.state][request]
        request.state = state
        if state is not FINISHED:
            self._by_state[state][request] = None
