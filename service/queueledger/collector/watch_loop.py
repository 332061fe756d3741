"""The collector while it is the leader: a task for each watch, and one that publishes.

A watch's events and its position change together, with no await between, and the publisher takes
both at once. So a heartbeat or checkpoint never covers events that have not been written. Any
failure stops all tasks, and the next run resumes from the checkpoint.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from datetime import UTC, datetime

import msgspec

from queueledger.collector.change_tracker import Tracker, WatchPosition
from queueledger.collector.invented_names import InventedNames, NameState, offer_of
from queueledger.collector.kinds import WatchedKinds
from queueledger.collector.outbox import Outbox
from queueledger.collector.restore_detector import RestoreDetector
from queueledger.domain.accounting.events import Heartbeat
from queueledger.domain.errors import FatalError
from queueledger.domain.instants import instant_of
from queueledger.eventlog.interface import Log, Term
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.list_watch import CaughtUp, Changes, ListPage, follow
from queueledger.kube.resources import NAMESPACES
from queueledger.settings import Settings
from queueledger.supervision import together
from queueledger.telemetry.metrics import PUBLISHED
from queueledger.telemetry.tracing import continued

logger = logging.getLogger(__name__)

# A small batch costs the log and the ledger nearly as much as a large one, so under steady change
# they are spaced out, and further when the log is slow. A change after a pause goes at once.
_MIN_SPACING_SECONDS, _MAX_SPACING_SECONDS = 0.06, 0.25
_SPACING = 6
"""From one publication's start to the next, as a multiple of the time that it took."""
_FULL_BATCH = 500


class Checkpoint(msgspec.Struct):
    epoch: int = 0
    watches: dict[str, WatchPosition] = {}
    identity: str = ""
    """The UID of the cluster's kube-system namespace."""
    witnessed: int = 0
    """The resourceVersion of the restore detector's Lease."""
    names: NameState = msgspec.field(default_factory=NameState)


async def run_collector(
    cluster: Cluster,
    log: Log,
    settings: Settings,
    on_working: Callable[[], None] = lambda: None,
    *,
    witness: RestoreDetector | None = None,
) -> None:
    system = await cluster.get(NAMESPACES, "kube-system")
    async with log.term(settings.cluster_name) as term:
        collector = Collector(cluster, settings, log.partitions, term.checkpoint, time.time())
        if system:
            collector.identify(system["metadata"]["uid"], settings.cluster_name)
        if witness:
            await witness.read()
            collector.check_for_restore(witness)
        on_working()
        await together(
            collector.publish(term),
            collector.renew_detector_lease(),
            *(collector.follow(tracker) for tracker in collector.trackers.values()),
        )


class Collector:
    def __init__(
        self, cluster: Cluster, settings: Settings, partitions: int, saved: bytes | None, now: float
    ) -> None:
        checkpoint = msgspec.json.decode(saved or b"{}", type=Checkpoint)
        # The clock keeps epochs growing even when the checkpoint is lost.
        self._epoch = max(checkpoint.epoch + 1, int(now * 1000))
        self._identity = checkpoint.identity
        self._saved_lease_version = checkpoint.witnessed
        self._detector: RestoreDetector | None = None
        self._has_saved = asyncio.Event()
        self._cluster = cluster
        self._seconds = settings.watch_seconds
        self._through = 0
        self.outbox = Outbox(settings.cluster_name, partitions, self._epoch)
        self._names = InventedNames(checkpoint.names, self._record_offer)
        self._kinds = WatchedKinds(cluster, settings, self._names)
        # Version 0.1 saved the pods' position under "Pod" and the schedulers' names.
        watches = {name.split()[0]: each for name, each in checkpoint.watches.items()}
        self.trackers = {
            name: Tracker(
                kind,
                self._kinds,
                self.outbox,
                watches.get(name) or WatchPosition(),
                self._seconds,
            )
            for name, kind in self._kinds.kinds().items()
        }

    def _record_offer(self, resource: str) -> None:
        now = datetime.fromtimestamp(time.time(), UTC)
        self.outbox.put(offer_of(resource, instant_of(now)), "", now)

    def identify(self, identity: str, name: str) -> None:
        """Refuse a second cluster of this name: each one's lists would end the other's pods."""
        if self._identity not in ("", identity):
            raise FatalError(
                f"another cluster is recorded as {name}; give this one a QUEUELEDGER_CLUSTER_NAME "
                f"of its own, or if that one is gone run `queueledger clusters retire {name}`"
            )
        self._identity = identity

    def check_for_restore(self, detector: RestoreDetector) -> None:
        """After etcd is restored, the saved resourceVersions are invalid, so list again."""
        self._detector = detector
        if detector.version < self._saved_lease_version:
            for tracker in self.trackers.values():
                tracker.position.version = None

    async def renew_detector_lease(self) -> None:
        if self._detector:
            # Writing the Lease hides a restore, so first save the checkpoint that forces a list.
            await self._has_saved.wait()
            await self._detector.keep(self._seconds)

    def checkpoint(self) -> bytes:
        watches = {name: tracker.position for name, tracker in self.trackers.items()}
        lease_version = self._detector.version if self._detector else 0
        return msgspec.json.encode(
            Checkpoint(self._epoch, watches, self._identity, lease_version, self._names.state)
        )

    def emit_heartbeat(self, now: float) -> None:
        """Emit a heartbeat if every watch has moved far enough since the last."""
        through = min(tracker.position.through for tracker in self.trackers.values())
        # About every second watch, since heartbeats are kept for ever.
        if through - self._through >= 1.5 * self._seconds - 0.5:
            self._through = through
            for partition in range(self.outbox.partitions):
                self.outbox.put_in(partition, Heartbeat(through), datetime.fromtimestamp(now, UTC))
            self.outbox.save_checkpoint()

    async def follow(self, tracker: Tracker) -> None:
        version = tracker.position.version
        if version and tracker.must_list:
            # A list alone would lose whatever came and went while the collector was down.
            await self._follow(tracker, version, until_caught_up=True)
            version = None if tracker.must_list else tracker.position.version
        await self._follow(tracker, version)

    async def _follow(
        self, tracker: Tracker, version: str | None, *, until_caught_up: bool = False
    ) -> None:
        stream = follow(self._cluster, tracker.kind.source, seconds=self._seconds, version=version)
        async with aclosing(stream):
            async for event in stream:
                if isinstance(event, ListPage):
                    await self._kinds.look_up(tracker.kind, event.items)
                elif isinstance(event, Changes):
                    await self._kinds.look_up(tracker.kind, [item for item, _ in event.items])
                now = time.time()
                tracker.handle(event, now)
                self.emit_heartbeat(now)
                await self.outbox.room()
                if isinstance(event, CaughtUp):
                    await self._observe_stale(tracker)
                if until_caught_up and isinstance(event, CaughtUp):
                    return

    async def _observe_stale(self, tracker: Tracker) -> None:
        try:
            async for items in self._kinds.stale_items(tracker.kind):
                tracker.observe_again(items, time.time())
                await self.outbox.room()
        except CLUSTER_ERRORS as error:  # They stay stale, so the next watch tries again.
            logger.warning("cannot read each %s again: %r", tracker.kind.name, error)

    async def publish(self, term: Term) -> None:
        while True:
            messages, due = await self.outbox.take()
            began = time.time()
            with continued("publish", [self.outbox.trace.taken], events=len(messages)):
                # The first write saves the epoch, which the next leader must exceed.
                due = due or not self._has_saved.is_set()
                await term.publish(messages, self.checkpoint() if due else None)
            PUBLISHED.add(len(messages))
            self._has_saved.set()
            if len(messages) < _FULL_BATCH:
                took = max(time.time() - began, 0)
                spacing = min(max(_SPACING * took, _MIN_SPACING_SECONDS), _MAX_SPACING_SECONDS)
                await asyncio.sleep(spacing - took)
