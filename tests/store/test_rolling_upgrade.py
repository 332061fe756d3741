"""The service without Kafka, while a migration waits and the earlier version has the Lease."""

import asyncio

import pytest

from queueledger.kube.leader_election import Election
from queueledger.store.partitions import Feed, pause_writers, prepare_partitions
from tests.support.churn import Churn
from tests.support.objects import create_namespace
from tests.support.service import Service
from tests.support.story import PARTITIONS
from tests.support.waiting import eventually

_PENDING = """
SELECT count(*) FROM pending_batches, unnest(payloads) AS payload
WHERE position('"removed":true' IN payload) > 0
"""


@pytest.mark.slow
async def test_pods_are_recorded_through_a_migration_and_a_kill(
    released, server, admin, tmp_path, monkeypatch
):
    async def removals(beyond=0):
        async with released.writing() as driver:
            exists = await driver.fetchval("SELECT to_regclass('pending_batches') IS NOT NULL")
            return exists and max(await driver.fetchval(_PENDING) - beyond, 0)

    await prepare_partitions(released, PARTITIONS, Feed.DIRECT)
    monkeypatch.setattr("queueledger.kube.leader_election._version_suffix", lambda: "")
    earlier = Election(admin, "leases", "queueledger-collector", seconds=8, fenced=True)
    leading = asyncio.create_task(earlier.run(asyncio.Future))
    await eventually(lambda: earlier.leading)
    settings = {"database_url": released.address, "namespace": "leases", "lease_seconds": 8}
    service = Service(server, tmp_path, roles=["collector", "api"], **settings)
    try:
        async with released.session() as blocker:
            await blocker.execute("SET idle_in_transaction_session_timeout = 0; BEGIN")
            await pause_writers(blocker)
            await service.start("/healthz")
            namespace = await create_namespace(admin, "churn")
            async with Churn(admin, namespace, every=0.5, held=2) as churn:
                before = await eventually(removals)
                await service.kill()
                await churn.turn_over()
                await service.start("/healthz")
                await churn.turn_over(4)
                await eventually(lambda: removals(before))
                await blocker.execute("ROLLBACK")
                await eventually(lambda: service.answers("/readyz"))
                await churn.turn_over()
                leading.cancel()
                await eventually(lambda: "leading queueledger-collector" in service.log.read_text())
                await churn.turn_over()
        await churn.require_billed(service.get)
        assert not await removals()
        page = await service.get("usage")
        assert not page["loss_unknown"]
    finally:
        leading.cancel()
        await asyncio.wait([leading])
        await service.stop()
