"""Records: what the fold remembers of one object.

A record depends on its own object's events alone. Holdings are derived from records afterwards,
which is why the order between kinds cannot matter.
"""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.facts import (
    Data,
    Fact,
    NamespaceFact,
    PodFact,
    ResourceSliceFact,
)
from queueledger.domain.accounting.holdings import Holding
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.quantities import Resources

type Timeline[V] = list[tuple[Instant, V]]
"""Values in order of time, each in force until the next."""

ARCHIVE = "Archive"
"""The kind of a record that holds the early past of a PodGroup that changes very often."""
CLAIM_USE = "ClaimUse"
"""The kind of a record that says when one pod used a ResourceClaim, under that claim's name."""
RESERVATION = "Reservation"
"""The kind of a record that says which devices of a ResourceClaim were reserved for one pod."""

RecordKey = tuple[str, str]
"""A record's cluster and UID."""
Span = tuple[Instant, Instant]


class Level(msgspec.Struct, array_like=True, gc=False):
    """What a holder holds, from some time on."""

    resources: Resources
    queue: str = ""
    """A PodGroup's queue, or the parent under which a NamespaceQueue has its grant."""
    estimated: bool = False
    """Whether the level before this one ended in a gap."""


class Supply(Data):
    """What a Node or a ResourceSlice offers to pods, from some time on."""

    resources: Resources = {}
    node_class: str = ""
    is_unavailable: bool = False
    contended: list[str] = []
    """The resources of which the pods of this time may hold more than there is."""
    pool: str = ""
    """A ResourceSlice's, like `generation`."""
    generation: int = 0


class Tenancy(msgspec.Struct, array_like=True, gc=False):
    tenant: str
    labels: dict[str, str]


class Record(Data):
    cluster: str
    uid: str
    kind: str
    namespace: str
    name: str
    created: Instant
    fact: Fact
    """The last fact seen."""
    rules: int = 1
    """The accounting rules of its first event."""
    listing: int = -1
    version: int = -1
    seen: Instant = 0
    """The time of its latest event; none of its own times is later."""
    confirmed: Instant = 0
    """The time of its latest event that was not late."""
    until: Instant = FOREVER
    """When we learnt that it was removed."""
    removed: Instant | None = None
    """When it was removed: in a gap, the earliest that this can have been."""

    levels: Timeline[Level] = []
    queues: Timeline[str] = []
    tenancies: Timeline[Tenancy] = []
    unsure: list[Span] = []
    """Parts of a gap in which its tenant or queue changed, at a time that is not known."""
    relabels: Timeline[dict[str, str]] = []
    """Its labels, once they have changed."""
    node_classes: Timeline[str] = []
    supplies: Timeline[Supply] = []
    spans: list[Span] = []
    """In a ClaimUse, when the pod held the claim."""
    reserved: dict[str, Instant] = {}
    """A claim's consumers, each with the earliest time at which it can have become one."""

    # The first values seen, since a tenant can edit these.
    group: str = ""
    group_named: Instant = 0
    """When a pod first named its PodGroup, if that was after its binding."""
    job: str = ""
    workload: str = ""
    user: str = ""
    shares: dict[str, str] = {}
    quota_offset: Resources = {}
    node_class: str = ""
    node: str = ""
    """A pod's, from rules 3."""
    unclassed_node: str = ""
    """A pod's node, if that had no class when the pod was bound."""
    labels: dict[str, str] = {}
    deadline: Instant | None = None
    """A pod's grace deadline, or `FOREVER` if that was implausible."""

    # A pod's own times, and the fallback for its end.
    scheduled: Instant | None = None
    stamped: Instant = 0
    """Its binding by the cluster's clock, if that was ahead of the collector's."""
    finished: Instant | None = None
    over: Instant | None = None
    over_is_estimated: bool = False
    disruption: str = ""
    """The reason for which a pod is about to be ended."""
    end_reason: str = ""

    archives: int = 0
    holdings: list[Holding] = []
    """As last derived, to tell what a new derivation changes."""

    @property
    def key(self) -> RecordKey:
        return self.cluster, self.uid

    @property
    def link(self) -> str:
        """The name by which related records select this one."""
        if self.kind == PodFact.kind:
            return self.group
        if isinstance(self.fact, ResourceSliceFact):
            return self.fact.node
        return "" if isinstance(self.fact, NamespaceFact) else self.name

    @property
    def node_link(self) -> str:
        """The Node that a pod's holdings depend on, if any."""
        return self.node or self.unclassed_node


class RecordSelector(NamedTuple):
    """The records of a kind in a namespace, with this link if given, not removed before `since`.

    Pods can be selected across namespaces too: with no namespace, `link` is their `node_link`.
    """

    cluster: str
    namespace: str
    kind: str
    link: str | None
    since: Instant


_encode = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode

_time = itemgetter(0)


def encode_record(record: Record) -> bytes:
    """What version 0.1 stored must come out the same, or `audit verify` would call it altered."""
    if record.holdings and not (record.workload or record.holdings[0].workload):
        short = [msgspec.structs.astuple(holding)[:6] for holding in record.holdings]
        record = msgspec.structs.replace(record, holdings=short)
    return _encode(record)


def put[V](timeline: Timeline[V], at: Instant, value: V) -> None:
    """Let `value` hold from `at`, or from the last change if clocks disagree."""
    if timeline and timeline[-1][0] >= at:
        at = timeline.pop()[0]
    if not timeline or timeline[-1][1] != value:
        timeline.append((at, value))


def value_at[V](timeline: Timeline[V], at: Instant) -> V:
    """The value in force at `at`; the first one reaches back for ever."""
    return timeline[max(bisect_right(timeline, at, key=_time) - 1, 0)][1]


def without(spans: list[Span], holes: Iterable[Span]) -> list[Span]:
    for first, last in holes:
        parts = (((start, min(end, first)), (max(start, last), end)) for start, end in spans)
        spans = [span for pair in parts for span in pair if span[0] < span[1]]
    return spans


def changes_within[V](timeline: Timeline[V], start: Instant, end: Instant) -> list[Instant]:
    if len(timeline) < 2:
        return []
    first = max(bisect_right(timeline, start, key=_time), 1)
    return [at for at, _ in timeline[first : bisect_right(timeline, end - 1, key=_time)]]
