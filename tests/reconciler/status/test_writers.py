"""The writers of status follow the PodGroups, on a real API server."""

import asyncio
from itertools import pairwise

from queueledger.kube.cache import ClusterCache
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.reconciler.status import namespace_usage
from queueledger.reconciler.status.figures import LedgerFigures
from queueledger.reconciler.status.namespace_usage import NamespaceUsageWriter
from tests.support.objects import create_group, create_namespace, unique
from tests.support.waiting import eventually


async def test_a_parents_counts_follow_its_children(site):
    team = await site.tenant()
    await team.ready("top", await site.parent())

    async def pending():
        return (await team.get("top"))["status"].get("pending")

    for count, name in enumerate(["first", "second"], 1):
        await team.ready(name, "top")
        await create_group(team.client, team.name, name, f"namespace/{name}", "Pending")
        await eventually(pending, count)


async def test_namespace_usages_are_written_in_batches_and_a_failed_one_again(site, monkeypatch):
    names = [await create_namespace(site.admin, unique("batched")) for _ in range(5)]
    for name in names:
        await create_group(site.admin, name, "job", "default", "Running")
    sent_at, apply = [], site.admin.apply

    async def fails_once(*arguments, **options):
        sent_at.append(asyncio.get_running_loop().time())
        if len(sent_at) == 1:
            raise ConnectionResetError
        return await apply(*arguments, **options)

    async def running():
        usages = [await site.admin.get(NAMESPACE_USAGES, "current", name) for name in names]
        return [usage and usage["status"]["running"] for usage in usages]

    monkeypatch.setattr(site.admin, "apply", fails_once)
    monkeypatch.setattr(namespace_usage, "_BATCH", 2)
    settings = site.settings.model_copy(update={"watch_seconds": 1})
    async with ClusterCache.open(site.admin, settings) as cache:
        writing = asyncio.create_task(
            NamespaceUsageWriter(cache, LedgerFigures()).run(lambda: None)
        )
        await eventually(running, [1] * len(names))
        writing.cancel()
        await asyncio.wait([writing])
    assert sum(after - before > 0.15 for before, after in pairwise(sent_at)) >= 1
