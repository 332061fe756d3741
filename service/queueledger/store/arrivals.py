"""Where on the log each object of a kind first appeared."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from queueledger.domain.accounting.events import ObjectEvent, Observation, read_event
from queueledger.domain.accounting.facts import CutPoint
from queueledger.store.database import Connection, driver_of
from queueledger.store.subject_events import Selection, selected_events


class Arrival(NamedTuple):
    partition: int
    sequence: int
    cluster: str
    seen: Observation

    def is_after(self, cut: Sequence[CutPoint]) -> bool:
        return all(self.sequence > at.sequence for at in cut if at.partition == self.partition)


async def arrivals_of(connection: Connection, kind: str) -> list[Arrival]:
    """For a kind with few events. In the log's order."""
    first: dict[tuple[str, str], Arrival] = {}
    async for page in selected_events(await driver_of(connection), Selection.under(kind)):
        for row in page:
            with suppress(ValueError):  # The fold has quarantined it.
                if type(event := read_event(row.payload)) is ObjectEvent:
                    arrival = Arrival(row.partition, row.sequence, event.source, event.data)
                    first.setdefault((event.source, event.data.uid), arrival)
    return list(first.values())
