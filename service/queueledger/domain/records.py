"""Records: what the fold remembers of one object.

A record depends on its own object's events alone. Holdings are derived from records afterwards,
which is why the order between kinds cannot matter.
"""

from bisect import bisect_right
from operator import itemgetter
from typing import NamedTuple, TypeVar

import msgspec

from queueledger.domain.facts import Data, Fact, NamespaceFact, PodFact
from queueledger.domain.holdings import Holding
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.quantities import Resources

V = TypeVar("V")
Timeline = list[tuple[Instant, V]]
"""Values in order of time, each in force until the next."""

ARCHIVE = "Archive"
"""The kind of a record that holds the early past of a PodGroup that changes very often."""


class Level(msgspec.Struct, array_like=True, gc=False):
    """What a holder holds, from some time on."""

    resources: Resources
    queue: str = ""
    """A PodGroup's queue, or the parent under which a NamespaceQueue has its grant."""
    estimated: bool = False
    """Whether the level before this one ended in a gap."""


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
    """The last one seen."""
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
    unsure: list[tuple[Instant, Instant]] = []
    """Stretches of a gap in which its tenant or queue changed, at a time that is not known."""

    # The first values seen, since a tenant can edit these.
    group: str = ""
    job: str = ""
    node_class: str = ""
    labels: dict[str, str] = {}
    deadline: Instant | None = None
    """`FOREVER` if it was not to be believed."""

    # A pod's own times, and the fallback for its end.
    scheduled: Instant | None = None
    finished: Instant | None = None
    over: Instant | None = None
    over_is_estimated: bool = False

    archives: int = 0
    holdings: list[Holding] = []
    """As last derived, to tell what a new derivation changes."""

    @property
    def key(self) -> tuple[str, str]:
        return self.cluster, self.uid

    @property
    def link(self) -> str:
        """What related records find this one by."""
        if isinstance(self.fact, PodFact):
            return self.group
        return "" if isinstance(self.fact, NamespaceFact) else self.name


class Selection(NamedTuple):
    """The records of a kind in a namespace, with this link if given, not removed before `since`."""

    cluster: str
    namespace: str
    kind: str
    link: str | None
    since: Instant


encode_record = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode

_time = itemgetter(0)


def put(timeline: Timeline[V], at: Instant, value: V) -> None:
    """Let `value` hold from `at`, or from the last change if clocks disagree."""
    if timeline and timeline[-1][0] >= at:
        at = timeline.pop()[0]
    if not timeline or timeline[-1][1] != value:
        timeline.append((at, value))


def value_at(timeline: Timeline[V], at: Instant) -> V:
    """The value in force at `at`; the first one reaches back for ever."""
    return timeline[max(bisect_right(timeline, at, key=_time) - 1, 0)][1]


def changes_within(timeline: Timeline[V], start: Instant, end: Instant) -> list[Instant]:
    if len(timeline) < 2:
        return []
    first = max(bisect_right(timeline, start, key=_time), 1)
    return [at for at, _ in timeline[first : bisect_right(timeline, end - 1, key=_time)]]
