"""Turns one kind's watch events into log events. It does no I/O and reads no clock."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from queueledger.collector.kinds import Item, Undecodable, WatchedKind, WatchedKinds
from queueledger.collector.metadata import Metadata, clean
from queueledger.collector.nodes import capacity_start, copy_of, copy_uid, units_of
from queueledger.collector.outbox import Outbox
from queueledger.collector.unverified_watches import (
    UnverifiedWatch,
    UnverifiedWatches,
    beyond,
    with_watch,
)
from queueledger.domain.accounting.events import RULES, Gap, Listing, Observation, Unreadable
from queueledger.domain.accounting.facts import Fact, NodeFact
from queueledger.domain.instants import Instant, instant_of
from queueledger.kube.list_watch import (
    CaughtUp,
    Changes,
    ListBegan,
    ListEnded,
    ListPage,
    Resumed,
    WatchEvent,
)
from queueledger.kube.resources import NAMESPACES, NODES

LISTING_UIDS = 5000

_encode = msgspec.json.Encoder().encode


class WatchPosition(msgspec.Struct):
    """The position of one watch, as saved in the checkpoint."""

    version: str | None = None
    listing: int = 0
    through: Instant = 0
    """Every change up to this time is in the outbox or the log."""
    absent: bool = False
    """Whether the kind was not served at that time."""
    scope: str = ""
    """The `WatchedKind.scope` of the last complete list."""
    unverified: UnverifiedWatches = ()
    """The latest watches, if `through` is right only provided that they did not stall."""


class _Delay(NamedTuple):
    """How late a change may have been seen."""

    since: Instant
    unverified_since: Instant | None = None
    is_replayed: bool = False
    """Whether a watch delivered it. A list's gap is recorded at its end."""


class Tracker:
    def __init__(
        self,
        kind: WatchedKind,
        kinds: WatchedKinds,
        outbox: Outbox,
        position: WatchPosition,
        seconds: int,
    ) -> None:
        self.kind = kind
        self.position = position
        self._kinds = kinds
        self._outbox = outbox
        # The API server's own cache may be this far behind what it has acknowledged.
        self._margin = min(seconds, 2)
        # After a longer silence, an event may have waited in a buffer, so it counts as late.
        self._max_silence = seconds + 8
        self._current_at = 0.0
        self._missed_through = 0
        self._gaps: dict[tuple[int, bool], Gap] = {}
        self._facts: dict[str, int] = {}
        """For each object, a hash of the last fact that was emitted."""
        self._listed: dict[int, list[str]] = {}
        self._listed_at = datetime.fromtimestamp(0, UTC)
        """Every page shows this moment. If the list is not finished, its gap ends no later."""
        self._is_replaying = True
        """Whether the log may hold later facts than these, from the last leader."""
        self.was_away = True
        """Whether this is a new leader, or one that has paused since it last caught up."""

    @property
    def must_list(self) -> bool:
        """Whether there may be objects, or fields of them, that have never been recorded."""
        return self.position.scope != self.kind.scope

    def handle(self, event: WatchEvent[Item], now: float) -> None:
        time = datetime.fromtimestamp(now, UTC)
        position = self.position
        match event:
            case Changes(changes, version):
                for item, removed in changes:
                    self._change(item, removed, now, time)
                position.version = version
                self._pass(int(version))
            case CaughtUp(at, newest):
                if (reached := int(position.version or 0)) < newest:
                    watch = UnverifiedWatch(reached, newest, position.through)
                    position.unverified = with_watch(position.unverified, watch)
                self._caught_up(at)
            case Resumed(version, asked_at):
                self._missed_through, self._current_at = int(version), asked_at
            case ListBegan(after_outage, continues_watch):
                # A CRD may have appeared at any time in the outage, with objects.
                position.absent &= not after_outage
                if not continues_watch:
                    # Saved at once: resuming the old watch after part of it would lose changes.
                    position.version = None
                position.listing = max(position.listing + 1, int(now * 1000))
                self._listed, self._listed_at = defaultdict(list), time
                if self._is_replaying:
                    self._facts.clear()
                self._kinds.forget_all(self.kind)
            case ListPage(items):
                for item in filter(self._kinds.accounts_for, items):
                    partition = self._outbox.partition_of(self._namespace(item.metadata))
                    self._listed[partition].append(item.metadata.uid)
                    if item.metadata.deletion_timestamp:
                        # Even if it is unchanged, its deadline may have passed in the gap.
                        self._facts.pop(item.metadata.uid, None)
                    self._observe_listed(item)
            case ListEnded(version, began_at):
                self._end_listing(now, time, served=version is not None)
                if position.version and version:
                    self._pass(int(version))  # What a stalled watch held back is yet to come.
                else:
                    position.unverified, self._missed_through = (), 0
                position.version = version
                position.absent, position.scope = version is None, self.kind.scope
                self._caught_up(began_at)

    def observe_again(self, items: Iterable[Item], now: float) -> None:
        """Emit the facts that differ although their objects have not changed."""
        for item in filter(self._kinds.accounts_for, items):
            # The watch will deliver a later version, in its turn.
            if int(item.metadata.resource_version) <= int(self.position.version or 0):
                self._observe(item, False, datetime.fromtimestamp(now, UTC), None)

    def _caught_up(self, at: float) -> None:
        self._is_replaying = self.was_away = False
        self._current_at = max(self._current_at, at)
        self.position.through = max(self.position.through, int(at) - self._margin)

    def _pass(self, version: int) -> None:
        if self.position.unverified:
            self.position.unverified = beyond(self.position.unverified, version)

    def _namespace(self, metadata: Metadata) -> str:
        return metadata.name if self.kind.source.resource is NAMESPACES else metadata.namespace

    def _change(self, item: Item, removed: bool, now: float, time: datetime) -> None:
        if not self._kinds.accounts_for(item):
            return
        version = int(item.metadata.resource_version)
        self._pass(version - 1)
        # Any unverified watch that is left should have delivered this change.
        stalled_at = self._unverified_since()
        is_late = (
            version <= self._missed_through
            or now - self._current_at > self._max_silence
            or (stalled_at is not None and now - stalled_at > self._max_silence)
            or self.must_list
        )
        delay = _Delay(self.position.through, stalled_at, is_replayed=True) if is_late else None
        self._observe(item, removed, time, delay)
        if removed:
            self._kinds.forget(self.kind, item.metadata)

    def _observe_listed(self, item: Item) -> None:
        unverified, delay = self.position.unverified, _Delay(self.position.through)
        if unverified and int(item.metadata.resource_version) > unverified[0].reached:
            delay = _Delay(self.position.through, unverified[0].through)
        self._observe(item, False, self._listed_at, delay)

    def _unverified_since(self) -> Instant | None:
        return self.position.unverified[0].through if self.position.unverified else None

    def _note_gap(self, namespace: str, time: datetime, delay: _Delay) -> None:
        """Ahead of the late change in its partition, so that it is never seen without its gap."""
        key, now = (self._outbox.partition_of(namespace), delay.is_replayed), instant_of(time)
        # The last leader's clock may have been ahead of ours.
        start = min(delay.unverified_since or delay.since, now)
        last = self._gaps.get(key)
        if not last or now >= last.end or start < last.start:
            kind = self.kind.copied_as or self.kind.name
            self._gaps[key] = gap = Gap(kind, start, now + 1, delay.is_replayed)
            self._outbox.put(gap, namespace, time)

    def _observe(self, item: Item, removed: bool, time: datetime, delay: _Delay | None) -> None:
        """Emit the object's fact if it has changed."""
        metadata = item.metadata
        namespace = self._namespace(metadata)
        problems: list[str] = []
        fact = self._fact_of(item, problems)
        is_listed = delay is not None and not delay.is_replayed
        authorship = self._kinds.authors.of(
            self.kind.source.resource, metadata, removed=removed, listed=is_listed
        )
        # `history` credits a write to `changed_by` only if that differs from the last event's.
        fingerprint = hash((_encode(fact), authorship and authorship.changed_by, *problems))
        if removed:
            self._facts.pop(metadata.uid, None)
        elif self._facts.get(metadata.uid) == fingerprint:
            return
        else:
            self._facts[metadata.uid] = fingerprint
        # A list that continues the watch may never end, and the next one's gap would begin later.
        if delay and (delay.is_replayed or delay.unverified_since or self.position.version):
            self._note_gap(namespace, time, delay)
        if isinstance(fact, Unreadable):
            self._outbox.put(fact, namespace, time)
            return
        observation = Observation(
            uid=metadata.uid,
            name=metadata.name,
            created=instant_of(metadata.creation_timestamp),
            fact=fact,
            namespace=namespace,
            listing=self.position.listing,
            resource_version=metadata.resource_version,
            removed=removed,
            since=delay.since if delay else None,
            unverified_since=delay.unverified_since if delay else None,
            manager=metadata.last_manager(),
            problems=problems,
            rules=RULES,
            authorship=authorship,
        )
        if self.kind.copied_as != self.kind.name:
            self._outbox.put(observation, namespace, time)
        if self.kind.copied_as:
            for partition in range(self._outbox.partitions):
                self._outbox.put_in(partition, copy_of(observation, partition), time)
        if type(fact) is NodeFact:
            for unit in units_of(observation, fact):
                self._outbox.put(unit, "", time)

    def _fact_of(self, item: Item, problems: list[str]) -> Fact | Unreadable:
        if isinstance(item, Undecodable):
            cause = item.cause
        else:
            try:
                return self.kind.fact(item, problems)
            except (AttributeError, TypeError, KeyError) as error:
                cause = f"a field has an unexpected type ({error})"
        title = f"{self.kind.name} {item.metadata.namespace}/{item.metadata.name}"
        return Unreadable(clean(f"{title}: {cause}", 2000))

    def _end_listing(self, now: float, time: datetime, *, served: bool) -> None:
        position = self.position
        # A CRD that appeared while the collector was away may have had objects ever since.
        is_prompt = not self.was_away and now - position.through <= self._max_silence + self._margin
        since = None if position.absent and (is_prompt or not served) else position.through
        uids = [uid for listed in self._listed.values() for uid in listed]
        for partition in range(self._outbox.partitions):
            kinds = {self.kind.name: self._listed.get(partition, [])}
            if self.kind.copied_as:
                kinds[self.kind.copied_as] = [copy_uid(uid, partition) for uid in uids]
            for kind, listed in kinds.items():
                for after, through, alive in _ranges(sorted(listed)):
                    listing = Listing(kind, position.listing, alive, since, after, through, RULES)
                    listing.unverified_since = self._unverified_since()
                    self._outbox.put_in(partition, listing, time)
            if self.must_list and self.kind.source.resource is NODES:
                start = capacity_start(instant_of(self._listed_at), partition)
                self._outbox.put_in(partition, start, time)
        self._facts = {uid: self._facts[uid] for uid in uids}
        self._listed = {}


def _ranges(uids: list[str]) -> Iterable[tuple[str, str | None, list[str]]]:
    """Split sorted UIDs into parts. Each names its range, so it can be folded on its own."""
    after = ""
    while len(uids) > LISTING_UIDS:
        part, uids = uids[:LISTING_UIDS], uids[LISTING_UIDS:]
        yield after, part[-1], part
        after = part[-1]
    yield after, None, uids
