"""What each queue of a cluster used recently, and how long its jobs waited."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import JSON, BigInteger, cast, exists, func, select

from queueledger.domain.accounting.decay import Decay
from queueledger.domain.accounting.facts import NamespaceQueueFact, PodGroupFact, QueueFact
from queueledger.domain.accounting.holdings import Basis, Origin, TenantScope
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.fair_share import Activity, Place
from queueledger.domain.queues.pending_order import NOT_STARTED
from queueledger.domain.queues.references import NO_QUEUE, QueueRef
from queueledger.store.account_groups import AccountGroups
from queueledger.store.account_queries import accounts_of
from queueledger.store.completeness import watermarks
from queueledger.store.database import Connection
from queueledger.store.expiry import detail_since
from queueledger.store.interval_queries import more_starts_than
from queueledger.store.invented_names import overfull_namespaces, summing_for
from queueledger.store.job_waits import each_wait
from queueledger.store.queue_parents import load_trees
from queueledger.store.recording_start import recording_since
from queueledger.store.result_size import expect
from queueledger.store.rollup_sums import weighted_sums
from queueledger.store.tables import IS_LIVE, accounts, among, records
from queueledger.store.usage_queries import UsageQuery, first_start

MAX_STARTS = 10_000
"""Waits are read pod by pod, so their window is halved until no more pods than this start in it."""


class RecentActivity(NamedTuple):
    activity: Activity
    used_since: Instant
    started_since: Instant
    through: Instant


async def recent_activity(
    connection: Connection,
    cluster: str,
    half_life: int,
    scopes: Sequence[TenantScope] | None = None,
) -> RecentActivity | None:
    """Up to the cluster's watermark. None until it has one."""
    mark = (await watermarks(connection)).get(cluster)
    if mark is None or mark.through is None:
        return None
    through, since = mark.through, await _known_since(connection, cluster)
    decay = Decay.until(through, half_life, since)
    filters: dict[str, list[str]] = {"cluster": [cluster], "basis": [Basis.ALLOCATED]}
    query = UsageQuery(decay.boundaries, ("namespace", "queue"), filters, scopes)
    used = await _used(connection, query, decay)

    seconds = max(min(half_life, through - await detail_since(connection)), 1)
    while True:
        query = replace(query, boundaries=[through - seconds, through])
        if seconds == 1 or not await more_starts_than(connection, query, MAX_STARTS):
            break
        seconds //= 2
    started = {
        (namespace, queue): waits for namespace, queue, waits in await each_wait(connection, query)
    }
    heirs = await _heirs(connection, cluster, {*used, *started})
    activity = Activity(used, started, heirs)
    return RecentActivity(activity, decay.boundaries[0], through - seconds, through)


async def not_started(connection: Connection, cluster: str, now: Instant) -> dict[Place, list[int]]:
    """How long each PodGroup that has yet to start has waited."""
    place = records.c.namespace, records.c.queue
    record = cast(func.convert_from(records.c.record, "UTF8"), JSON)
    created = cast(record["created"].as_string(), BigInteger)
    statement = (
        select(*place, func.array_agg(func.greatest(now - created, 0)))
        .where(IS_LIVE, records.c.kind == PodGroupFact.kind, records.c.cluster == cluster)
        .where(among(records.c.phase, NOT_STARTED))
        .group_by(*place)
    )
    return {
        (namespace, queue): list(waits)
        for namespace, queue, waits in await connection.execute(statement)
    }


async def _known_since(connection: Connection, cluster: str) -> Instant:
    """Counting the time before recording began as idle would put every queue under its share."""
    since = await recording_since(connection, [cluster]) or 0
    imported = exists().where(accounts.c.cluster == cluster, accounts.c.origin == Origin.IMPORTED)
    if await connection.scalar(select(imported)):
        return min(await first_start(connection) or since, since)
    return since


async def _used(connection: Connection, query: UsageQuery, decay: Decay) -> dict[Place, Resources]:
    numbers: dict[Place, int] = {}
    members = {
        account.id: numbers.setdefault((account.namespace, account.queue), len(numbers))
        for account in await accounts_of(connection, query)
    }
    if not members:
        return {}
    await expect(rows=len(numbers) * len(decay.factors))
    summing = await summing_for(connection, await overfull_namespaces(connection, None, None))
    places = list(numbers)
    groups = AccountGroups(places, members)
    used: dict[Place, Resources] = {}
    async for batch in weighted_sums(connection, decay.ranges(), decay.factors, groups, summing):
        for number, sums in batch:
            if means := {name: decay.mean(sums[name]) for name in sorted(sums) if sums[name]}:
                used[places[number]] = means
    return used


async def _heirs(connection: Connection, cluster: str, places: set[Place]) -> dict[Place, str]:
    kinds = among(records.c.kind, (QueueFact.kind, NamespaceQueueFact.kind))
    names = select(*records.c["namespace", "link"]).where(
        IS_LIVE, kinds, records.c.cluster == cluster
    )
    live = {str(QueueRef(*row)) for row in await connection.execute(names)}
    gone = {
        (namespace, queue)
        for namespace, queue in places
        # A workload can name another namespace's queue, but never counts against it.
        if queue not in live and queue != NO_QUEUE and queue.rpartition("/")[0] in ("", namespace)
    }
    if not gone:
        return {}
    trees = await load_trees(connection, {namespace for namespace, _ in gone})
    return {
        place: next((name for name in trees.path(cluster, place[1]) if name in live), "")
        for place in gone
    }
