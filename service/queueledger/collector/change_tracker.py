"""One kind's news, turned into events. No I/O: the caller brings the news and the time."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from queueledger.collector.kinds import Item, Undecodable, WatchedKind, WatchedKinds
from queueledger.collector.metadata import Metadata, clean
from queueledger.collector.nodes import class_of, units_of
from queueledger.collector.outbox import Outbox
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
from queueledger.kube.resources import NAMESPACES

LISTING_UIDS = 5000

_encode = msgspec.json.Encoder().encode


class WatchPosition(msgspec.Struct):
    """How far a watch has come. This is what a checkpoint saves."""

    version: str | None = None
    listing: int = 0
    through: Instant = 0
    """Every change up to this time has been put out."""
    absent: bool = False
    """Whether the kind was not served at that time."""
    scope: str = ""
    """The kind's, at the last complete list."""


class Tracker:
    def __init__(
        self,
        kind: WatchedKind,
        catalogue: WatchedKinds,
        outbox: Outbox,
        progress: WatchPosition,
        seconds: int,
    ) -> None:
        self.kind = kind
        self.progress = progress
        self._catalogue = catalogue
        self._outbox = outbox
        # The API server's own cache may be this far behind what it has acknowledged.
        self._margin = min(seconds, 2)
        # Longer than this without a sign of life, and what arrives may have waited in a buffer.
        self._patience = seconds + 8
        self._current_at = 0.0
        self._missed_through = 0
        self._gap_end = 0
        self._facts: dict[str, int] = {}
        """For each object, a hash of the last fact put out."""
        self._listed: dict[int, list[str]] = {}

    @property
    def must_list(self) -> bool:
        """Whether there may be objects, or fields of them, that have never been recorded."""
        return self.progress.scope != self.kind.scope

    def take(self, news: WatchEvent[Item], now: float) -> None:
        time = datetime.fromtimestamp(now, UTC)
        progress = self.progress
        match news:
            case Changes(changes, version):
                for item, removed in changes:
                    self._change(item, removed, now, time)
                progress.version = version
            case CaughtUp(at):
                self._caught_up(at)
            case Resumed(version, asked_at):
                self._missed_through, self._current_at = int(version), asked_at
            case ListBegan():
                # Saved at once: resuming the old watch after part of a list would lose changes.
                progress.version = None
                progress.listing = max(progress.listing + 1, int(now * 1000))
                self._listed = defaultdict(list)
                self._catalogue.forget_all(self.kind)
                self._outbox.save_checkpoint()
            case ListPage(items):
                for item in filter(self._catalogue.accounts_for, items):
                    partition = self._outbox.partition_of(self._namespace(item.metadata))
                    self._listed[partition].append(item.metadata.uid)
                    self._observe(item, False, time, progress.through)
            case ListEnded(version, began_at):
                self._end_listing(now, time, served=version is not None)
                progress.version, self._missed_through = version, 0
                progress.absent, progress.scope = version is None, self.kind.scope
                self._caught_up(began_at)
                self._outbox.save_checkpoint()

    def _caught_up(self, at: float) -> None:
        self._current_at = max(self._current_at, at)
        self.progress.through = max(self.progress.through, int(at) - self._margin)

    def _namespace(self, metadata: Metadata) -> str:
        return metadata.name if self.kind.source.resource is NAMESPACES else metadata.namespace

    def _change(self, item: Item, removed: bool, now: float, time: datetime) -> None:
        if not self._catalogue.accounts_for(item):
            return
        late = (
            int(item.metadata.resource_version) <= self._missed_through
            or now - self._current_at > self._patience
            or self.must_list
        )
        since = self.progress.through if late else None
        if self._observe(item, removed, time, since) and late and int(now) >= self._gap_end:
            self._gap_end = int(now) + 1
            self._outbox.put(Gap(self.kind.name, self.progress.through, self._gap_end), "", time)
        if removed:
            self._catalogue.forget(self.kind, item.metadata)

    def _observe(self, item: Item, removed: bool, time: datetime, since: Instant | None) -> bool:
        """Put the object out unless its fact is as it was, and say whether it went."""
        metadata = item.metadata
        namespace = self._namespace(metadata)
        problems: list[str] = []
        fact = self._fact_of(item, problems)
        fingerprint = hash((_encode(fact), *problems))
        if removed:
            self._facts.pop(metadata.uid, None)
        elif self._facts.get(metadata.uid) == fingerprint:
            return False
        else:
            self._facts[metadata.uid] = fingerprint
        if isinstance(fact, Unreadable):
            self._outbox.put(fact, namespace, time)
            return True
        observation = Observation(
            uid=metadata.uid,
            name=metadata.name,
            created=instant_of(metadata.creation_timestamp),
            fact=fact,
            namespace=namespace,
            listing=self.progress.listing,
            resource_version=metadata.resource_version,
            removed=removed,
            since=since,
            manager=metadata.last_manager(),
            problems=problems,
            rules=RULES,
        )
        self._outbox.put(observation, namespace, time)
        if type(fact) is NodeFact:
            for partition in range(self._outbox.partitions):
                self._outbox.put_in(partition, class_of(observation, fact, partition), time)
            for unit in units_of(observation, fact):
                self._outbox.put(unit, "", time)
        return True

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
        progress = self.progress
        # A CRD that appeared while we were away may have had objects ever since.
        is_prompt = now - progress.through <= self._patience + self._margin
        since = None if progress.absent and (is_prompt or not served) else progress.through
        for partition in range(self._outbox.partitions):
            for after, through, alive in _ranges(sorted(self._listed.get(partition, ()))):
                listing = Listing(
                    self.kind.name, progress.listing, alive, since, after, through, RULES
                )
                self._outbox.put_in(partition, listing, time)
        uids = (uid for listed in self._listed.values() for uid in listed)
        self._facts = {uid: self._facts[uid] for uid in uids}
        self._listed = {}


def _ranges(uids: list[str]) -> Iterable[tuple[str, str | None, list[str]]]:
    """Sorted UIDs in parts that each say which range they cover, so that each stands alone."""
    after = ""
    while len(uids) > LISTING_UIDS:
        part, uids = uids[:LISTING_UIDS], uids[LISTING_UIDS:]
        yield after, part[-1], part
        after = part[-1]
    yield after, None, uids
