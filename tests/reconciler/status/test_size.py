"""A status fits etcd whatever a tenant does, on a real API server."""

import asyncio
from fractions import Fraction

from queueledger.domain.quantities import NANO
from queueledger.domain.units import WELL_KNOWN
from queueledger.kube.cache import ClusterCache
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.reconciler.status import figures
from queueledger.reconciler.status.figures import (
    LedgerFigures,
    MonthToDate,
    NamespaceFigures,
    QueueUsage,
)
from queueledger.reconciler.status.namespace_usage import NamespaceUsageWriter
from tests.support.objects import GPU
from tests.support.queues import refusal
from tests.support.story import at


def figures_of(queues, names):
    amounts = {GPU: NANO} | {f"{'x' * 250}.io/{number:063}": NANO for number in range(names)}
    held = {f"queue-{number}": amounts for number in range(queues)}
    used = {queue: QueueUsage(amounts, amounts, Fraction(0)) for queue in held}
    return NamespaceFigures(held, MonthToDate(at(0), at(1), used, None, WELL_KNOWN))


async def write_usage(site, namespace, shown):
    """Returns whether the writer is done, or else would try again."""
    async with ClusterCache.open(site.admin, site.settings) as cache:
        writer = NamespaceUsageWriter(cache, LedgerFigures({namespace: shown}))
        listing = asyncio.create_task(writer._usages.run())
        for informer in (cache.namespaces, writer._usages):
            await informer.synced.wait()
        listing.cancel()
        return await writer._reconcile(namespace)


async def test_queues_that_do_not_fit_are_counted_and_stay_in_the_totals(site):
    for queues, names in (2000, 0), (100, 32), (3, 5000):
        team = (await site.tenant()).name
        assert await write_usage(site, team, figures_of(queues, names))
        status = (await site.admin.get(NAMESPACE_USAGES, "current", team))["status"]
        assert len(status["queues"]) + status["omittedQueues"] == queues
        assert status["allocated"][GPU] == str(queues)


async def test_a_write_that_can_never_succeed_is_not_retried(site, monkeypatch, caplog):
    monkeypatch.setattr(figures, "MAX_RESOURCES", 10**6)
    for names in 1800, 4000:  # Too large for etcd, and for the API server.
        team = (await site.tenant()).name
        assert await write_usage(site, team, figures_of(1, names))
        assert f"cannot write the NamespaceUsage of {team}" in caplog.text


async def test_a_limit_with_a_name_longer_than_any_resource_is_refused(site):
    team, parent = await site.tenant(), await site.parent()
    message = await refusal(team.create("long", parent, capability={"x" * 100_000: "1"}))
    assert "a name has at most 317 characters" in message and len(message) < 1000
