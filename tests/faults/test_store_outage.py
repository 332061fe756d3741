"""Churn while the log is down and the API server drops its history: no pod may be lost."""

import asyncio
import json
from contextlib import AsyncExitStack

import httpx
import pytest

from queueledger.collector.restore_detector import RestoreDetector
from queueledger.embedded.postgres import Postgres
from queueledger.kube.client import Cluster
from queueledger.kube.resources import PODS
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import populate
from queueledger.sandbox.kafka import Kafka
from tests.support.churn import Churn
from tests.support.objects import create_namespace, unique
from tests.support.service import Service
from tests.support.waiting import eventually

QUICK = {"every": 0.5, "held": 1}
_EVENTS_OF_A_POD = 3


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    """It has its own etcd to compact. Without their cache, the history of pods ends there."""
    folder = tmp_path_factory.mktemp("outage")
    async with (
        Etcd(folder / "etcd", durable=False) as etcd,
        ApiServer(folder / "api", etcd, flags=["--watch-cache-sizes=pods#0"]) as server,
    ):
        yield server


@pytest.fixture(scope="module")
async def admin(server):
    async with Cluster.connect(server.kubeconfig) as cluster:
        await populate(cluster)
        yield cluster


async def started(held, server, folder, store):
    """The service, and the server that is its log."""
    log = database = await held.enter_async_context(Postgres(folder / "postgres", durable=False))
    settings = {"database_url": database.url, "roles": ["collector", "projector", "api"]}
    if store == "kafka":
        log = await held.enter_async_context(Kafka(folder / "kafka"))
        settings["kafka_bootstrap"] = log.bootstrap
    service = await held.enter_async_context(Service(server, folder, **settings))
    await service.caught_up()
    return service, log


async def backlog_of(service):
    """The events that wait, once /readyz says that the collector cannot write them."""
    ready = await service.request("GET", "/readyz")
    return ready.json().get("backlog_events", 0) if ready.status_code == 503 else 0


async def drop_history(service, admin, churn):
    """Compact etcd past some whole pods, but as in a real cluster, not past a current watch."""

    async def version():
        pods = await admin.request("GET", PODS.path(churn.namespace))
        return pods["metadata"]["resourceVersion"]

    async def has_read_past():
        return await backlog_of(service) > unread

    before = await version()
    await churn.turn_over(2)
    revision = await version()
    # Whatever it had yet to read then, and a heartbeat for each partition.
    unread = _EVENTS_OF_A_POD * churn.created + 4
    unread += await eventually(lambda: backlog_of(service))
    await eventually(has_read_past, seconds=300)
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        url = f"{service.api_server.etcd.url}/v3/kv/compaction"
        (await http.post(url, json={"revision": revision})).raise_for_status()
    watch = {"watch": "true", "resourceVersion": before}
    async with await admin.open("GET", PODS.path(), params=watch) as response:
        assert json.loads(await response.content.readline())["object"]["code"] == 410


@pytest.mark.parametrize("store", ["postgres", pytest.param("kafka", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("pace", "seconds"),
    [pytest.param(QUICK, 0, id="brief"), pytest.param({}, 600, id="long", marks=pytest.mark.slow)],
)
async def test_no_pod_is_lost_while_the_log_is_down(server, admin, tmp_path, store, pace, seconds):
    async with AsyncExitStack() as held:
        service, log = await started(held, server, tmp_path, store)
        async with Churn(admin, await create_namespace(admin, unique("churn")), **pace) as churn:
            await churn.turn_over()
            await log.stop()
            await asyncio.gather(drop_history(service, admin, churn), asyncio.sleep(seconds))
            metrics = (await service.request("GET", "/metrics")).text
            assert all(f"queueledger_backlog_{name}" in metrics for name in ("bytes", "used"))
            await log.start()
        await eventually(lambda: service.answers("/readyz"))
        await churn.require_billed(service.get)
        assert not (await service.get("usage"))["loss_unknown"]


@pytest.mark.slow
async def test_nor_when_the_database_and_the_leader_go_together(server, admin, tmp_path):
    async def has_copy():
        await witness.read()
        return witness.checkpoint

    async with AsyncExitStack() as held:
        service, database = await started(held, server, tmp_path, "postgres")
        witness = RestoreDetector(admin, service.env["QUEUELEDGER_NAMESPACE"])
        await eventually(has_copy)
        async with Churn(admin, await create_namespace(admin, unique("churn")), **QUICK) as churn:
            await churn.turn_over()
            await database.stop()
            await service.stop()
            await churn.turn_over()
            await service.start("/healthz")
            await drop_history(service, admin, churn)
            await database.start()
        await eventually(lambda: service.answers("/readyz"))
        await churn.require_billed(service.get)
        usage = await service.get("usage")
        assert (bool(usage["gaps"]), usage["loss_unknown"]) == (True, False)
