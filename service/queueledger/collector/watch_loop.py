"""The collector while it is the leader: a task for each watch, and one that publishes.

A watch's events and its position reach the outbox together, with no await between, and the log
takes the outbox in order. So a heartbeat or checkpoint never covers events that have not been
written. The watches go on while the log is down, and the outbox outlives their failures.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from copy import deepcopy
from datetime import UTC, datetime

import msgspec

from queueledger.collector.change_tracker import Tracker
from queueledger.collector.checkpoint import BacklogStart, Checkpoint, copy_for_lease
from queueledger.collector.invented_names import InventedNames, offer_of
from queueledger.collector.kinds import Item, WatchedKinds
from queueledger.collector.outbox import Outbox
from queueledger.collector.publisher import DivergedError, Publisher
from queueledger.collector.restore_detector import RestoreDetector, WitnessError
from queueledger.domain.accounting.events import Heartbeat
from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.errors import FatalError
from queueledger.domain.instants import instant_of
from queueledger.eventlog.interface import Log, Term
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.list_watch import (
    CaughtUp,
    Changes,
    ListBegan,
    ListEnded,
    ListPage,
    Resumed,
    WatchEvent,
    follow,
)
from queueledger.kube.resources import NAMESPACES
from queueledger.settings import Settings
from queueledger.supervision import describe, report, together

logger = logging.getLogger(__name__)

_FIRST_TERM_SECONDS = 3
_RESTART_SECONDS = 1


async def run_collector(
    cluster: Cluster,
    log: Log,
    settings: Settings,
    on_working: Callable[[], None] = lambda: None,
    *,
    witness: RestoreDetector | None = None,
    may_lead: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """`may_lead` returns once no rival can be the leader, since a term fences every other."""
    # A start without the log is a guess. After a wrong one, a slow log must be waited for.
    for seconds in (_FIRST_TERM_SECONDS, None):
        if may_lead:
            await may_lead()
        try:
            await _collect(cluster, log, settings, on_working, witness, seconds)
        except DivergedError as error:
            if seconds is None:
                raise
            logger.warning("collector starts again: %s", error)
            report("log", describe(error))


async def _collect(
    cluster: Cluster,
    log: Log,
    settings: Settings,
    on_working: Callable[[], None],
    witness: RestoreDetector | None,
    first_term_seconds: float | None,
) -> None:
    system = await cluster.get(NAMESPACES, "kube-system")
    identity = system["metadata"]["uid"] if system else ""
    async with aclosing(Publisher(log, settings.cluster_name)) as publisher:
        term = await publisher.first_term(first_term_seconds)
        if witness:
            await witness.read()
        saved = _starting_point(term, witness, identity, settings.cluster_name)
        collector = Collector(cluster, settings, log.partitions, saved, witness)
        on_working()
        try:
            await together(publisher.run(collector.outbox, collector.can_follow), collector.run())
        except asyncio.CancelledError:
            await publisher.flush(collector.outbox, collector.can_follow)
            raise


def _starting_point(
    term: Term | None, witness: RestoreDetector | None, identity: str, name: str
) -> Checkpoint:
    """Without the log, the copy of the checkpoint that Kubernetes has."""
    source = term or witness
    saved = Checkpoint.read(source.checkpoint if source else None)
    if identity and saved.identity not in ("", identity):
        if not term:
            return Checkpoint(identity=identity)
        # Each cluster's lists would end the other's pods.
        raise FatalError(
            f"another cluster is recorded as {name}; give this one a QUEUELEDGER_CLUSTER_NAME "
            f"of its own, or if that one is gone run `queueledger clusters retire {name}`"
        )
    saved.identity = identity or saved.identity
    return saved


class Collector:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        partitions: int,
        saved: Checkpoint,
        detector: RestoreDetector | None = None,
    ) -> None:
        self._cluster, self._settings = cluster, settings
        self._seconds = settings.watch_seconds
        self._identity = saved.identity
        self._detector = detector
        self._through = 0
        self.outbox = Outbox(settings.cluster_name, partitions, saved.next_epoch(time.time()))
        self._track_from(saved)
        self._start = BacklogStart(Checkpoint.read(self._checkpoint()))
        self._saved = saved

    async def run(self) -> None:
        while True:
            try:
                await together(self._keep_detector(), *map(self._follow, self.trackers.values()))
            except (*CLUSTER_ERRORS, WitnessError) as error:
                await self._restart(error)

    async def can_follow(self, checkpoint: bytes | None) -> bool:
        """Whether the outbox's first batch may be written to a log that has this checkpoint."""
        stored = Checkpoint.read(checkpoint)
        stored.identity = stored.identity or self._identity
        if stored == self._saved:
            return True
        version = stored.position(PodFact.kind).version
        if version and not self._start.checkpoint.position(PodFact.kind).version:
            # The backlog begins with a list, so it lacks the pods that came and went before that.
            return not await self._has_history(version) and self._start.follows(stored)
        return self._start.follows(stored)

    def _track_from(self, saved: Checkpoint) -> None:
        if self._detector:
            self._detector.begin(self.outbox.epoch)
        self._names = InventedNames(deepcopy(saved.names), self._record_offer)
        self._kinds = WatchedKinds(self._cluster, self._settings, self._names)
        self.trackers: dict[str, Tracker] = {}
        for name, kind in self._kinds.kinds().items():
            position = msgspec.structs.replace(saved.position(name))
            if self._detector and self._detector.version < saved.witnessed:
                position.version = None  # etcd has been restored, so the version is invalid.
            self.trackers[name] = Tracker(kind, self._kinds, self.outbox, position, self._seconds)
        self.outbox.set_checkpoint(self._checkpoint())

    async def _restart(self, error: Exception) -> None:
        """Begin the watches again from the end of the outbox, as a new leader would."""
        logger.warning("collector restarts its watches: %s", describe(error))
        report("watches", describe(error))
        reached = Checkpoint.read(self._checkpoint())
        while True:
            await asyncio.sleep(_RESTART_SECONDS)
            try:
                if self._detector:
                    await self._detector.read()
            except CLUSTER_ERRORS:
                continue
            return self._track_from(reached)

    async def _keep_detector(self) -> None:
        if self._detector:
            # Writing the Lease hides a restore, so first save the checkpoint that forces a list.
            await self.outbox.checkpoint_saved()
            await self._detector.keep(self._seconds, self._written_checkpoint)

    async def _may_resume(self) -> bool:
        if self._detector:
            await self._detector.verify()
        return True

    def _written_checkpoint(self) -> bytes:
        return copy_for_lease(batch.checkpoint) if (batch := self.outbox.last_written) else b""

    def _checkpoint(self) -> bytes:
        watches = {name: tracker.position for name, tracker in self.trackers.items()}
        lease_version = self._detector.version if self._detector else 0
        checkpoint = Checkpoint(
            self.outbox.epoch, watches, self._identity, lease_version, self._names.saved()
        )
        return msgspec.json.encode(checkpoint)

    def _record_offer(self, resource: str) -> None:
        now = datetime.fromtimestamp(time.time(), UTC)
        self.outbox.put(offer_of(resource, instant_of(now)), "", now)

    def _emit_heartbeat(self, now: float) -> None:
        """Emit a heartbeat if every watch has moved far enough since the last."""
        through = min(tracker.position.through for tracker in self.trackers.values())
        # About every second watch, since heartbeats are kept for ever.
        if through - self._through >= 1.5 * self._seconds - 0.5:
            self._through = through
            for partition in range(self.outbox.partitions):
                self.outbox.put_in(partition, Heartbeat(through), datetime.fromtimestamp(now, UTC))
            report("watches", None)

    async def _has_history(self, version: str) -> bool:
        """Whether the API server can still replay the pods' changes since this version."""
        source = self.trackers[PodFact.kind].kind.source
        async with aclosing(follow(self._cluster, source, seconds=1, version=version)) as stream:
            while isinstance(event := await anext(stream), Resumed):
                pass
        return not isinstance(event, ListBegan)

    async def _follow(self, tracker: Tracker) -> None:
        list_at = None
        while True:
            list_at = await self._read(tracker, list_at)

    async def _read(self, tracker: Tracker, list_at: CaughtUp | None) -> CaughtUp | None:
        """Read until the watch has caught up with a kind that must be listed, and return that.

        A list of any later moment would skip the changes in between. It also returns after a
        pause, since only a new watch can tell which changes are then seen late.
        """
        has_paused = False
        stream = follow(
            self._cluster,
            tracker.kind.source,
            seconds=self._seconds,
            version=tracker.position.version,
            may_resume=self._may_resume,
            verify=True,
            list_at=list_at,
        )
        async with aclosing(stream):
            async for event in stream:
                await self._handle(tracker, event)
                if self.outbox.is_full:
                    has_paused = tracker.was_away = True
                    await self.outbox.room()
                if isinstance(event, ListBegan | ListPage) or not tracker.position.version:
                    continue
                if has_paused:
                    break
                if isinstance(event, CaughtUp) and tracker.must_list:
                    return event
        return None

    async def _handle(self, tracker: Tracker, event: WatchEvent[Item]) -> None:
        if isinstance(event, ListPage):
            await self._kinds.look_up(tracker.kind, event.items)
        elif isinstance(event, Changes):
            await self._kinds.look_up(tracker.kind, [item for item, _ in event.items])
        now = time.time()
        tracker.handle(event, now)
        if isinstance(event, ListBegan | ListEnded):
            self._start.note_list(tracker.kind.name, tracker.position)
        self.outbox.set_checkpoint(self._checkpoint())
        self._emit_heartbeat(now)
        if isinstance(event, CaughtUp):
            await self._observe_stale(tracker)

    async def _observe_stale(self, tracker: Tracker) -> None:
        try:
            async for items in self._kinds.stale_items(tracker.kind):
                tracker.observe_again(items, time.time())
        except CLUSTER_ERRORS as error:  # They stay stale, so the next watch tries again.
            logger.warning("cannot read each %s again: %r", tracker.kind.name, error)
