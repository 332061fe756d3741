"""Summing expired holdings into buckets, and adding such sums to the rollups."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from queueledger.domain.accounting.holdings import Account, Holding
from queueledger.domain.batches import batches
from queueledger.domain.instants import HOUR, Instant
from queueledger.opening.format import Line, TotalsLine
from queueledger.store.database import Database, commit_without_flush
from queueledger.store.holdings import save_steps
from queueledger.store.opening_rows import Sum, add_edge_sums

_BATCH_BUCKETS = 10_000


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


def _sums(lines: Iterable[Line]) -> Iterator[Sum]:
    for line in lines:
        if type(line) is TotalsLine:
            for start, step, moment in line.buckets:
                yield Sum(line.account, start, line.resource, step, moment + step * start)


def _by_hour(sums: Iterable[Sum]) -> list[Sum]:
    merged: dict[tuple[Account, Instant, str], tuple[int, int]] = {}
    for account, at, resource, step, moment in sums:
        earlier = merged.get(key := (account, at - at % HOUR, resource), (0, 0))
        merged[key] = earlier[0] + step, earlier[1] + moment
    return [Sum(*key, *both) for key, both in merged.items()]


async def add_totals(database: Database, lines: Iterable[Line]) -> None:
    """To the rollups of an hour and more, which are then as they were with the holdings."""
    for batch in batches(_sums(lines), lambda _: 1, _BATCH_BUCKETS):
        async with database.writing() as driver:
            await commit_without_flush(driver)
            await save_steps(driver, _by_hour(batch))


async def add_edges(database: Database, lines: Iterable[Line], edges: Collection[Instant]) -> None:
    """In the hours that have an edge, sums take the place of the holdings that a query reads."""
    hours = {at - at % HOUR for at in edges}
    if not hours:
        return
    wanted = (each for each in _sums(lines) if each.at - each.at % HOUR in hours)
    for batch in batches(wanted, lambda _: 1, _BATCH_BUCKETS):
        async with database.writing() as driver:
            await commit_without_flush(driver)
            await add_edge_sums(driver, batch)
