"""Where on the log each object of a kind first appeared."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from queueledger.domain.accounting.events import ObjectEvent, Observation, read_event
from queueledger.domain.accounting.facts import CutPoint
from queueledger.store.database import Connection, driver_of

_OF_KIND = """
SELECT partition, events.sequence, payload FROM events JOIN partitions USING (partition)
WHERE subject >= $1 AND subject < $2 AND events.sequence <= partitions.sequence
"""


class Arrival(NamedTuple):
    partition: int
    sequence: int
    cluster: str
    seen: Observation

    def is_after(self, cut: Sequence[CutPoint]) -> bool:
        return all(self.sequence > at.sequence for at in cut if at.partition == self.partition)


async def arrivals_of(connection: Connection, kind: str) -> list[Arrival]:
    """For a kind with few events. In the log's order."""
    rows = await (await driver_of(connection)).fetch(_OF_KIND, f"{kind}/", f"{kind}0")
    first: dict[tuple[str, str], Arrival] = {}
    for partition, sequence, payload in sorted(map(tuple, rows)):
        with suppress(ValueError):  # The fold has quarantined it.
            if type(event := read_event(payload)) is ObjectEvent:
                arrival = Arrival(partition, sequence, event.source, event.data)
                first.setdefault((event.source, event.data.uid), arrival)
    return list(first.values())
