"""Two clusters that feed one topic and one ledger."""

import time
from contextlib import AsyncExitStack
from functools import partial

import pytest

from queueledger.cli.retire import _retire
from queueledger.collector.watch_loop import run_collector
from queueledger.doctor.runner import Doctor
from queueledger.domain.errors import FatalError, InputError, NotFoundError
from queueledger.domain.instants import FOREVER, HOUR
from queueledger.kube.client import Cluster
from queueledger.projector.kafka_consumer import run_projector
from queueledger.runtime.stores import Stores
from queueledger.settings import Settings
from queueledger.store.completeness import complete_through, watermarks
from tests.support.objects import GPU, create_namespace, run_pod, unique
from tests.support.queues import Part
from tests.support.waiting import eventually


async def test_each_has_its_own_watermark_and_one_can_be_retired(
    api_server, cluster, new_api_server, kafka, topic, database_url, monkeypatch
):
    shared = {"database_url": database_url, "kafka_bootstrap": kafka.bootstrap}
    settings = partial(Settings, **shared, kafka_topic=topic, watch_seconds=1)
    main = settings(cluster_name="east", kubeconfig=api_server.kubeconfig)
    async with AsyncExitStack() as held:
        server = await held.enter_async_context(new_api_server())
        west = await held.enter_async_context(Cluster.connect(server.kubeconfig))
        stores = await held.enter_async_context(Stores.open(main))
        await stores.prepare()
        namespace = await create_namespace(west, unique("ns"))
        await run_pod(west, namespace, "pod", {GPU: "1"}, int(time.time()) - HOUR)
        parts = {
            "projector": Part(partial(run_projector, stores.topic, stores.database)),
            "east": Part(partial(run_collector, cluster, stores.log, main)),
            "west": Part(partial(run_collector, west, stores.log, settings(cluster_name="west"))),
        }
        for part in parts.values():
            await part.start()
            held.push_async_callback(part.stop)

        async def read(query):
            async with stores.database.snapshot() as connection:
                return await query(connection)

        async def passes(instant, *clusters):
            marks = await read(watermarks)
            return all(name in marks and (marks[name].through or 0) > instant for name in clusters)

        async def end_of_pod():
            query = "SELECT max(end_at) FROM holdings JOIN accounts ON id = account"
            query += f" WHERE namespace = '{namespace}'"
            return (await read(lambda connection: connection.exec_driver_sql(query))).scalar()

        await eventually(partial(passes, time.time() + 1, "east", "west"))
        with pytest.raises(InputError, match="stop its collector"):
            await _retire("west", main)
        with pytest.raises(NotFoundError):
            await _retire("wset", main)

        await parts["west"].stop()
        with pytest.raises(FatalError, match="another cluster is recorded as west"):
            await run_collector(cluster, stores.log, settings(cluster_name="west"))
        await eventually(partial(passes, time.time(), "east"))
        last_heard = (await read(watermarks))["west"].through
        assert await read(complete_through) == last_heard

        monkeypatch.setattr(Settings, "behind_seconds", 0)
        examination = Doctor(main)
        await examination.run()
        assert any("clusters retire west" in each.fix for _, each in examination.findings)
        await _retire("west", main)
        await eventually(end_of_pod, last_heard)

        async def moves_on():
            return await read(complete_through) > last_heard

        await eventually(moves_on)
        assert (await read(watermarks))["west"].retired

        await parts["west"].start()
        await eventually(end_of_pod, FOREVER)
        await eventually(partial(passes, time.time(), "west"))
        assert not (await read(watermarks))["west"].retired
