"""An hour's activity is recorded in shards, each of which covers some of the namespaces.

So there are few events however many namespaces there are, and a tenant's query reads only a part.
"""

import zlib
from typing import NamedTuple, Self

from queueledger.domain.instants import Instant

SHARDS = 16
"""Stored names depend on it, so it must never change."""


class Shard(NamedTuple):
    start: Instant
    end: Instant
    number: int

    @property
    def name(self) -> str:
        return f"{name_prefix(self.start)}-{name_prefix(self.end)}{name_suffix(self.number)}"

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(*map(int, name.split("-")))


def shard_of(namespace: str) -> int:
    return zlib.crc32(namespace.encode()) % SHARDS


def name_prefix(start: Instant) -> str:
    """Padded, so that names sort by time."""
    return f"{start:012}"


def name_suffix(number: int) -> str:
    return f"-{number:02}"
