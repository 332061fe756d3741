"""The log's format: CloudEvents 1.0 in JSON, with a versioned type."""

import zlib
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from queueledger.domain.accounting.facts import Data, Fact, Name, Short, Time
from queueledger.domain.accounting.records import Record
from queueledger.domain.errors import InputError

Serial = Annotated[int, Meta(ge=0, le=2**63 - 1)]

RULES = 3
"""The accounting rules of today's collector. Those of version 0.1 are 1, and of 0.2 are 2."""


class Authorship(Data):
    """The evidence from which `history` names an author. The fold does not read it."""

    changed_by: str = ""
    deleted_by: str = ""
    generation: int = 0
    listed: bool = False
    """Whether a list showed this version, so that any number of writes may have led to it."""


class Observation(Data):
    """An object as it was seen."""

    uid: Short
    name: Name
    created: Time
    fact: Fact
    namespace: Short = ""
    """For a Namespace, its own name."""
    listing: Serial = 0
    """Numbers the list that the watch began from. It orders versions across an etcd restore."""
    resource_version: Annotated[str, Meta(max_length=40)] = "0"
    removed: bool = False
    since: Time | None = None
    """Set when seen late: the change happened at some time between this and the event's."""
    manager: str = ""
    """The latest entry in `managedFields`. A client picks that name, so it is never an author."""
    problems: list[str] = []
    """The fields that were left out of the fact, and why."""
    rules: Serial = 1
    """An event is always folded by the rules it was recorded under, so its bill never changes."""
    authorship: Authorship | None = None
    unverified_since: Time | None = None
    """Replaces `since`, although later heartbeats were written: their watches may have stalled."""


class Listing(Data):
    """The UIDs of a kind alive in this partition, within the range (`after`, `through`]."""

    kind: Short
    listing: Serial
    alive: list[str]
    since: Time | None = None
    """When the kind was last complete, or 0 if never. None if nothing can have been missed."""
    after: str = ""
    through: str | None = None
    rules: Serial = 1
    unverified_since: Time | None = None
    """Replaces `since` for an object that is missing, whose deletion may have been in a stall."""


class Heartbeat(Data):
    """This partition holds every change in the cluster up to `through`."""

    through: Time
    retired: bool = False


class Gap(Data):
    """Changes to a kind between these times were lost or seen late."""

    kind: Short
    start: Time
    end: Time
    replayed: bool = False
    """Whether every change still arrived, so that no object can have come and gone unseen."""


class Unreadable(Data):
    """An object that could not be turned into a fact."""

    cause: str


class _Event(msgspec.Struct, tag_field="type", omit_defaults=True, kw_only=True, gc=False):
    specversion: Literal["1.0"]
    id: str
    source: Short
    """The cluster's name."""
    time: Annotated[datetime, Meta(tz=True)]
    """When it was observed."""
    epoch: Annotated[str, Meta(max_length=18)] = ""
    """Grows with each leader election. Text, since CloudEvents' integers have 32 bits."""
    traceparent: str = ""


class ObjectEvent(_Event, tag="io.queueledger.object.v1"):
    data: Observation


class ListingEvent(_Event, tag="io.queueledger.listing.v1"):
    data: Listing


class HeartbeatEvent(_Event, tag="io.queueledger.heartbeat.v1"):
    data: Heartbeat


class GapEvent(_Event, tag="io.queueledger.gap.v1"):
    data: Gap


class UnreadableEvent(_Event, tag="io.queueledger.unreadable.v1"):
    data: Unreadable


Event = ObjectEvent | ListingEvent | HeartbeatEvent | GapEvent | UnreadableEvent

_TYPES: dict[type, type[Event]] = {
    Observation: ObjectEvent,
    Listing: ListingEvent,
    Heartbeat: HeartbeatEvent,
    Gap: GapEvent,
    Unreadable: UnreadableEvent,
}
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Event).decode


class Message(NamedTuple):
    """An encoded event on its way to the log."""

    partition: int
    key: bytes
    payload: bytes


class Entry(NamedTuple):
    """An encoded event in one partition of the log."""

    offset: int
    recorded_ms: int
    payload: bytes


def write_event(
    data: Observation | Listing | Heartbeat | Gap | Unreadable,
    *,
    id: str,
    cluster: str,
    time: datetime,
    epoch: str = "",
    traceparent: str = "",
) -> bytes:
    event = _TYPES[type(data)](
        specversion="1.0",
        id=id,
        source=cluster,
        time=time,
        epoch=epoch,
        traceparent=traceparent,
        data=data,  # type: ignore[arg-type]  # _TYPES pairs each event with its data
    )
    return _encode(event)


def read_event(payload: bytes) -> Event:
    # PostgreSQL cannot store NUL in text. An escaped backslash before "u0000" is no NUL.
    if b"\\" in payload and b"\\u0000" in payload.replace(b"\\\\", b""):
        raise InputError("the event holds a NUL character")
    try:
        event: Event = _decode(payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"not an event that this version can read: {error}") from None
    return event


@lru_cache(maxsize=65536)
def route(cluster: str, namespace: str, partitions: int) -> tuple[int, bytes]:
    """The partition and key of a namespace's events; "" stands for all cluster-scoped objects."""
    key = f"{cluster}/{namespace}".encode()
    return zlib.crc32(key) % partitions, key


def subject_of(seen: Observation | Record) -> str:
    """What `history` looks an object up by."""
    return f"{seen.fact.kind}/{seen.namespace}/{seen.name}"
