"""Which queue lay below which at each time, so that moving a queue does not move its past.

A queue's record has only its last parent, so the earlier ones are read from its events.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.accounting.events import ObjectEvent, read_event
from queueledger.domain.accounting.facts import NamespaceQueueFact, QueueFact
from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.accounting.records import Timeline, changes_within, put, value_at
from queueledger.domain.instants import instant_of
from queueledger.domain.pricing.budgets import Window
from queueledger.store.database import Driver, driver_of
from queueledger.store.events import events_at, positions

MAX_STAYS = 32
"""Below one queue in one window. The next lasts to its end, so moving often lowers nothing."""

Stays = tuple[Window, ...]

_PAGE = 500
_ABOUT_QUEUES = f"""
SELECT sequence FROM events WHERE partition = $1 AND sequence > $2 AND (
    subject >= '{QueueFact.kind}/' AND subject < '{QueueFact.kind}0'
    OR subject >= '{NamespaceQueueFact.kind}/' AND subject < '{NamespaceQueueFact.kind}0'
)
"""


class Ancestry:
    """Of one cluster. Keep it between snapshots, and it reads each event once."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._forget()

    def _forget(self) -> None:
        self._read: dict[int, tuple[int, bytes]] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        self._parents: dict[str, Timeline[str]] = defaultdict(list)
        self._asked: dict[str, str] = {}

    async def follow(self, connection: AsyncConnection) -> None:
        driver = await driver_of(connection)
        if not await self._is_same_log(driver):
            self._forget()
        for partition, end in (await positions(driver)).items():
            after, _ = self._read.get(partition, (0, GENESIS))
            new = sorted(row[0] for row in await driver.fetch(_ABOUT_QUEUES, partition, after))
            for first in range(0, len(new), _PAGE):
                for row in sorted(await events_at(driver, partition, new[first : first + _PAGE])):
                    with suppress(ValueError):  # The fold has quarantined it.
                        if type(event := read_event(row.payload)) is ObjectEvent:
                            self._note(event)
                    self._read[partition] = row.sequence, row.chain
            if end.sequence:
                self._read[partition] = end.sequence, end.head

    async def _is_same_log(self, driver: Driver) -> bool:
        """Not after a restore, or a rebuild from another source."""
        for partition, (sequence, head) in self._read.items():
            if [row.chain for row in await events_at(driver, partition, [sequence])] != [head]:
                return False
        return True

    def _note(self, event: ObjectEvent) -> None:
        seen, at = event.data, instant_of(event.time)
        queue = f"{seen.namespace}/{seen.name}".removeprefix("/")
        version = seen.listing, int(seen.resource_version)
        if event.source != self._cluster or version <= self._versions.get(queue, (-1, -1)):
            return
        self._versions[queue] = version
        match seen.fact:
            case NamespaceQueueFact(granted=None, parent=parent):
                self._asked[queue] = parent
            case NamespaceQueueFact(granted=grant) if grant and not seen.removed:
                put(self._parents[queue], at, grant.parent)
            case QueueFact(parent=parent) if not seen.removed:
                put(self._parents[queue], at, parent)

    def stays(self, queue: str, window: Window) -> dict[str, Stays]:
        """The queue and each ancestor, with the parts of the window in which it was one."""
        found: dict[str, list[Window]] = defaultdict(list)
        for above, stay in self._climb(queue, window):
            stays = found[above]
            if stays and stays[-1].end >= stay.start:
                stays[-1] = Window(stays[-1].start, max(stays[-1].end, stay.end))
            else:
                stays.append(stay if len(stays) < MAX_STAYS else Window(stay.start, window.end))
        return {above: tuple(stays) for above, stays in found.items()}

    def _climb(self, queue: str, window: Window) -> Iterator[tuple[str, Window]]:
        """Depth first, which gives each ancestor's stays in order of time."""
        unvisited = [([queue], window)]
        while unvisited:
            path, window = unvisited.pop()
            yield path[-1], window
            # The parent that it asks for counts only if it has never been granted one.
            parents = self._parents.get(path[-1]) or [(0, self._asked.get(path[-1], ""))]
            edges = [window.start, *changes_within(parents, *window), window.end]
            for start, end in reversed(list(pairwise(edges))):
                if (parent := value_at(parents, start)) and parent not in path:
                    unvisited.append(([*path, parent], Window(start, end)))
