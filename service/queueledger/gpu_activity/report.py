"""Recorded activity, summed by the dimensions and periods of a usage query."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from queueledger.domain.accounting.facts import AccountActivity, GpuActivityFact
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.activity.hourly_sums import OTHER_JOBS, workload_of
from queueledger.domain.activity.resources import gpus_among
from queueledger.domain.activity.shards import shard_of
from queueledger.domain.activity.split import Sampled, Split, split
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.store.activity_queries import ACCOUNT_KEY, activity_records, selected_accounts
from queueledger.store.database import Connection
from queueledger.store.expiry import require_detail
from queueledger.store.queue_parents import ClusterTrees
from queueledger.store.usage_figures import figures
from queueledger.store.usage_queries import UsageQuery
from queueledger.supervision import in_thread

MAX_GROUPS = 250_000
WASTE_BY = ("cluster", "tenant", "namespace", "job")

_JOB_KEY = ("job", "workload")
_KEY = (*ACCOUNT_KEY, *_JOB_KEY)
_NAMESPACE, _QUEUE = map(_KEY.index, ("namespace", "queue"))

Names = tuple[str, ...]
_Accounts = Collection[Names]


def unsampled(query: UsageQuery) -> list[str]:
    """The query's dimensions and filters that sums for each job cannot answer."""
    filters = {n: v for n, v in query.filters.items() if (n, v) != ("basis", [Basis.ALLOCATED])}
    return [name for name in (*query.by, *filters) if name not in _KEY]


class ActivityReport:
    """With `trees`, the sums of a queue include the queues below it."""

    def __init__(
        self, query: UsageQuery, accounts: _Accounts, trees: ClusterTrees | None = None
    ) -> None:
        self._query, self._accounts, self._trees = query, accounts, trees
        self._by = [_KEY.index(name) for name in query.by]
        self._job_filters = [
            (at, set(query.filters[name]))
            for at, name in enumerate(_KEY)
            if name in _JOB_KEY and name in query.filters
        ]
        self._reads_jobs = any(name in _JOB_KEY for name in (*query.by, *query.filters))
        # By resource first, since there are few of those and may be very many groups.
        self._sums: dict[str, dict[tuple[int, Names], list[int]]] = defaultdict(dict)
        self._total: dict[str, list[int]] = defaultdict(lambda: [0, 0])

    @classmethod
    async def load(
        cls, connection: Connection, query: UsageQuery, trees: ClusterTrees | None = None
    ) -> Self:
        accounts = await selected_accounts(connection, query)
        report = cls(query, accounts, trees)
        await report.read(connection, _shards_of(accounts))
        return report

    async def read(self, connection: Connection, shards: Collection[int]) -> None:
        if cuts := self._query.boundaries:
            async for batch in activity_records(connection, cuts[0], cuts[-1], shards):
                await in_thread(partial(self._add_records, batch))

    def row(self, period: int, names: Names, allocated: Resources) -> Split:
        found = ((name, self._sums.get(name, {}).get((period, names))) for name in allocated)
        return split(allocated, {name: Sampled(*sums) for name, sums in found if sums})

    def total(self, allocated: Resources) -> Split:
        return split(allocated, {name: Sampled(*sums) for name, sums in self._total.items()})

    def idlest(self, count: int) -> list[tuple[int, Names, dict[str, Sampled]]]:
        """The groups with the most idle seconds. For a query with one period."""

        def groups() -> Iterator[tuple[int, Names, dict[str, Sampled]]]:
            for group in set[tuple[int, Names]]().union(*self._sums.values()):
                own = {n: Sampled(*sums[group]) for n, sums in self._sums.items() if group in sums}
                idle = sum(each.seconds - each.used for each in own.values())
                if idle and OTHER_JOBS not in group[1]:
                    yield -idle, group[1], own

        return heapq.nsmallest(count, groups())

    def _add_records(self, encoded: Iterable[bytes]) -> None:
        cuts = self._query.boundaries
        for record in map(decode_record, encoded):
            fact = record.fact
            assert isinstance(fact, GpuActivityFact)
            following = bisect_right(cuts, fact.start)
            # An hour's sums do not say which part of it was idle, so a part stays unknown.
            if 0 < following < len(cuts) and fact.end <= cuts[following]:
                for each in fact.accounts:
                    self._add_account(record.cluster, each, following - 1)
            if sum(map(len, self._sums.values())) > MAX_GROUPS:
                raise InputError(
                    f"that would sum GPU activity for more than {MAX_GROUPS:,} rows; take a "
                    "shorter window or add a filter, or use --no-sampled for usage alone"
                )

    def _add_account(self, cluster: str, each: AccountActivity, period: int) -> None:
        key = cluster, each.tenant, each.namespace, each.namespace_uid, each.queue, each.node_class
        if key not in self._accounts:
            return
        if not self._reads_jobs:
            self._add(key, each.resource, period, sum(each.sampled), sum(each.used))
            return
        for job, workload, sampled, used in zip(
            each.jobs, each.workloads, each.sampled, each.used, strict=True
        ):
            full = (*key, job, workload_of(job, workload))
            if not self._job_filters or all(full[at] in ok for at, ok in self._job_filters):
                self._add(full, each.resource, period, sampled, used)

    def _add(self, key: Names, resource: str, period: int, sampled: int, used: int) -> None:
        total, groups = self._total[resource], self._sums[resource]
        total[0] += sampled
        total[1] += used
        for each in self._with_ancestors(key, self._trees) if self._trees else (key,):
            sums = groups.setdefault((period, tuple([each[at] for at in self._by])), [0, 0])
            sums[0] += sampled
            sums[1] += used

    def _with_ancestors(self, key: Names, trees: ClusterTrees) -> Iterator[Names]:
        for queue in trees.path(key[0], key[_QUEUE]):
            if self._query.selects_queue(key[0], queue):
                yield (*key[:_QUEUE], queue, *key[_QUEUE + 1 :])


def _shards_of(accounts: _Accounts) -> Collection[int]:
    return {shard_of(key[_NAMESPACE]) for key in accounts}


async def allocated_gpus(
    connection: Connection, query: UsageQuery, horizon: Instant
) -> dict[Names, Resources]:
    """By the values of `by`. For a query with one period."""
    found: dict[Names, Resources] = defaultdict(dict)
    async for batch in figures(connection, query, horizon):
        for names, resource, _, amount in batch:
            if gpus_among({resource: amount}):
                found[names][resource] = amount
    return found


async def most_wasteful(
    connection: Connection, query: UsageQuery, horizon: Instant, count: int
) -> Sequence[tuple[Names, Resources, Split]]:
    """The jobs with the most idle GPU time, each with what it was allocated. `by` is `WASTE_BY`."""
    for start in query.boundaries[:1]:
        await require_detail(connection, start)
    accounts, top = await selected_accounts(connection, query), []
    # No job is in two shards, so only one shard's jobs need to be in memory.
    for shard in _shards_of(accounts):
        report = ActivityReport(query, accounts)
        await report.read(connection, [shard])
        top += await in_thread(partial(report.idlest, count))
    if not (top := heapq.nsmallest(count, top)):
        return []
    only = {name: list({names[at] for _, names, _ in top}) for at, name in enumerate(WASTE_BY)}
    narrowed = replace(query, filters={**query.filters, **only})
    allocated = await allocated_gpus(connection, narrowed, horizon)
    return [
        (names, allocated[names], split(allocated[names], activity))
        for _, names, activity in top
        if names in allocated
    ]
