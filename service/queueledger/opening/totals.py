"""Summing expired holdings into buckets, and adding such sums to the rollups."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from queueledger.domain.accounting.holdings import Account, Holding
from queueledger.domain.accounting.rollups import Steps
from queueledger.domain.batches import batches
from queueledger.domain.instants import HOUR, Instant
from queueledger.opening.format import Line, TotalsLine
from queueledger.store.database import Database, Driver, commit_without_flush
from queueledger.store.rollup_rows import add_edge_steps, add_steps

_BATCH_BUCKETS = 10_000


class _Sum(NamedTuple):
    account: Account
    at: Instant
    resource: str
    step: int
    moment: int


class Totals:
    """Takes holdings that have an end."""

    def __init__(self, edges: Collection[Instant]) -> None:
        self.size = 0
        """How many buckets it holds."""
        self._edges = sorted({0, *edges})
        self._sums: dict[tuple[Account, str], dict[Instant, list[int]]] = defaultdict(dict)

    def add(self, holding: Holding, sign: int) -> None:
        for at, direction in ((holding.start, sign), (holding.end, -sign)):
            start = max(at - at % HOUR, self._edges[bisect_right(self._edges, at) - 1])
            for resource, amount in holding.resources.items():
                buckets = self._sums[holding.account, resource]
                self.size += start not in buckets
                sums = buckets.setdefault(start, [0, 0])
                sums[0] += direction * amount
                sums[1] += direction * amount * (at - start)

    def take(self) -> list[TotalsLine]:
        """And begin again. Sums add up, so an account may have any number of lines."""
        sums, self._sums, self.size = self._sums, defaultdict(dict), 0
        return [
            TotalsLine(account, resource, kept)
            for (account, resource), buckets in sums.items()
            if (kept := [(at, s, m) for at, (s, m) in sorted(buckets.items()) if s or m])
        ]


def _sums(lines: Iterable[Line]) -> Iterator[_Sum]:
    for line in lines:
        if type(line) is TotalsLine:
            for start, step, moment in line.buckets:
                yield _Sum(line.account, start, line.resource, step, moment + step * start)


async def add_totals(database: Database, lines: Iterable[Line]) -> None:
    """To the rollups of an hour and more, which are then as they were with the holdings."""
    hourly = (each._replace(at=each.at - each.at % HOUR) for each in _sums(lines))
    await _save(database, hourly, add_steps)


async def add_edges(database: Database, lines: Iterable[Line], edges: Collection[Instant]) -> None:
    """In the hours that have an edge, sums take the place of the holdings that a query reads."""
    if hours := {at - at % HOUR for at in edges}:
        wanted = (each for each in _sums(lines) if each.at - each.at % HOUR in hours)
        await _save(database, wanted, add_edge_steps)


async def _save(
    database: Database, sums: Iterable[_Sum], add: Callable[[Driver, Steps], Awaitable[None]]
) -> None:
    for batch in batches(sums, lambda _: 1, _BATCH_BUCKETS):
        steps = Steps()
        for each in batch:
            steps.add_sums(*each)
        async with database.writing() as driver:
            await commit_without_flush(driver)
            await add(driver, steps)
