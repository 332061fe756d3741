"""The service without Kafka, while a migration waits and the earlier version has the Lease."""

import asyncio

import pytest

from queueledger.collector.restore_detector import (
    NAME,
    RestoreDetector,
    RestoreObserver,
    WitnessError,
)
from queueledger.kube.leader_election import Election
from queueledger.kube.resources import LEASES
from tests.store.conftest import upgrade_to
from tests.support.churn import Churn
from tests.support.objects import create_namespace
from tests.support.service import Service
from tests.support.waiting import eventually

_PENDING = """
SELECT count(*) FROM pending_batches, unnest(payloads) AS payload
WHERE position('"removed":true' IN payload) > 0
"""


@pytest.mark.slow
@pytest.mark.parametrize(("schema", "keeps_lease"), [("0001", False), ("0003", True)])
async def test_pods_are_recorded_through_a_migration_and_a_kill(
    first_release, server, admin, tmp_path, monkeypatch, schema, keeps_lease
):
    async def removals(beyond=0):
        async with first_release.writing() as driver:
            exists = await driver.fetchval("SELECT to_regclass('pending_batches') IS NOT NULL")
            return exists and max(await driver.fetchval(_PENDING) - beyond, 0)

    await upgrade_to(first_release, schema)
    leases, namespace = f"leases-{schema}", await create_namespace(admin, f"churn-{schema}")
    monkeypatch.setattr("queueledger.kube.leader_election._version_suffix", lambda: "")
    earlier = Election(admin, leases, "queueledger-collector", seconds=8, fenced=True)
    leading = asyncio.create_task(earlier.run(asyncio.Future))
    await eventually(lambda: earlier.leading)
    settings = {"database_url": first_release.address, "namespace": leases, "lease_seconds": 8}
    service = Service(server, tmp_path, roles=["collector", "api"], **settings)
    try:
        async with first_release.session() as blocker:
            await blocker.execute("SET idle_in_transaction_session_timeout = 0; BEGIN")
            await blocker.execute("SELECT FROM holdings")
            await service.start("/healthz")
            async with Churn(admin, namespace, every=0.5, held=2) as churn:
                before = await eventually(removals)
                assert earlier.leading == keeps_lease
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


@pytest.mark.slow
async def test_a_collector_beside_the_leader_notices_a_restore_and_writes_no_lease(admin):
    namespace = await create_namespace(admin, "witnessed")
    leader, observer = RestoreDetector(admin, namespace), RestoreObserver(admin, namespace)
    leader.begin(1)
    observer.begin(0)
    renewing = asyncio.create_task(leader.keep(0.05, lambda: b"leader"))
    observing = asyncio.create_task(observer.keep(0.05, lambda: b"observer"))
    await eventually(lambda: observer.version > 10**6 + 2)
    renewing.cancel()
    await asyncio.wait([renewing])
    assert observer.checkpoint == b"leader"
    await admin.delete(LEASES, NAME, namespace)
    with pytest.raises(WitnessError, match="etcd was restored"):
        await observing
