"""The records by which an erasure reaches every server on a folder. See docs/format.md."""

import math
import struct
from typing import NamedTuple

import xxhash

# They share the lock file's one sector, so that a full drive still has room for them.
MAX_RECORDS = 64
_FIELDS = struct.Struct("<Q8s16sd?")
_RECORD = struct.Struct(f"<{_FIELDS.size}s7s")


class Erased(Exception):
    """What was being written has been erased meanwhile."""


class Erasure(NamedTuple):
    # Rises with each record of a folder.
    number: int
    # Random, and shared by a server's ranks, so that they write only one record.
    token: bytes
    # Empty for every namespace.
    namespace: str = ""
    # Only what was last used before this time.
    before: float = math.inf
    # Whether its files are gone. Until then none that it covers may be published.
    done: bool = False

    def covers(self, namespace: str, used_at: float = -math.inf) -> bool:
        return self.namespace in ("", namespace) and used_at < self.before


def encode(erasures: list[Erasure]) -> bytes:
    fields = (_FIELDS.pack(e.number, e.token, bytes.fromhex(e.namespace), *e[3:]) for e in erasures)
    return b"".join(_RECORD.pack(own, _checksum(own)) for own in fields)


def decode(data: bytes) -> list[Erasure]:
    """Leaves out damaged records, which could otherwise erase what nobody asked for."""
    erasures = []
    whole = min(len(data) // _RECORD.size, MAX_RECORDS) * _RECORD.size
    for fields, checksum in _RECORD.iter_unpack(data[:whole]):
        if checksum == _checksum(fields):
            number, token, namespace, before, done = _FIELDS.unpack(fields)
            name = namespace.hex() if any(namespace) else ""
            erasures.append(Erasure(number, token, name, before, done))
    return erasures


def _checksum(fields: bytes) -> bytes:
    return xxhash.xxh3_64_digest(fields)[:7]
