"""Faults of etcd that hide themselves from a watch."""

import asyncio
import shutil
import time
from contextlib import aclosing
from functools import partial

import pytest

from queueledger.collector.restore_detector import RestoreDetector
from queueledger.collector.watch_loop import run_collector
from queueledger.domain.instants import FOREVER
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Cluster
from queueledger.kube.informer import version_of
from queueledger.kube.list_watch import (
    CaughtUp,
    Changes,
    ListEnded,
    Resumed,
    WatchSource,
    decode_object,
    follow,
)
from queueledger.kube.resources import CONFIG_MAPS, NAMESPACES, PODS
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import populate
from queueledger.settings import Settings
from tests.faults.faults import paused
from tests.support.objects import GPU, pod
from tests.support.queues import Part
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

_ALLOCATED = "holdings JOIN accounts ON id = account WHERE basis = 'allocated'"


class GatedCluster(Cluster):
    is_open = True

    async def open(self, *request, **options):
        if not self.is_open:
            raise ConnectionRefusedError
        return await super().open(*request, **options)


def back_up(etcd, server, folder):
    """Returns the function that restores the backup."""
    data, backup = folder / "etcd" / "data", folder / "backup"
    with paused(etcd.process):
        shutil.copytree(data, backup)

    async def restore():
        await server.kill()
        await etcd.kill()
        shutil.rmtree(data)
        backup.rename(data)
        await etcd.start()
        await server.start()

    return restore


async def write_filler(cluster):
    body = {"metadata": {"namespace": "default", "generateName": "filler-"}}
    return version_of(await cluster.create(CONFIG_MAPS, body))


async def test_a_pod_that_a_restore_removed_is_no_longer_charged(ledger, tmp_path):
    """The collector is away until the versions have passed their old height."""

    async def running():
        rows = await ledger.query(f"SELECT name FROM {_ALLOCATED} AND end_at = {FOREVER}")
        return sorted(name for (name,) in rows)

    async def watermark():
        return (await ledger.query("SELECT min(through) FROM marks"))[0][0] or 0

    async def passes(moment):
        return await watermark() > moment

    async with (
        Etcd(tmp_path / "etcd") as etcd,
        ApiServer(tmp_path / "kube-apiserver", etcd) as server,
        Cluster.connect(server.kubeconfig) as cluster,
    ):
        await populate(cluster)
        settings, witness = Settings(watch_seconds=3), RestoreDetector(cluster, "default")
        collector = Part(partial(run_collector, cluster, ledger.log, settings, witness=witness))
        await cluster.create(PODS, pod("default", "saved", {GPU: "1"}))
        await collector.start()
        await eventually(running, ["saved"])
        restore = back_up(etcd, server, tmp_path)
        for _ in range(200):  # More than a starting API server writes.
            await write_filler(cluster)
        await cluster.create(PODS, pod("default", "lost", {GPU: "1"}))
        await eventually(partial(passes, time.time() + 1))
        assert await running() == ["lost", "saved"]
        await collector.stop()
        height, lost_at = await write_filler(cluster), time.time()

        await restore()
        while await write_filler(cluster) < height:
            pass
        # So that the cache of pods passes that height too.
        await cluster.create(PODS, pod("default", "new", {GPU: "1"}))
        await collector.start()
        try:
            await eventually(partial(passes, time.time()))
        finally:
            await collector.stop()
    assert await running() == ["new", "saved"]
    [(end,)] = await ledger.query(f"SELECT end_at FROM {_ALLOCATED} AND name = 'lost'")
    assert end <= lost_at


async def test_a_watch_that_resumes_on_a_stalled_etcd_is_not_caught_up(etcd, new_api_server):
    async with (
        new_api_server(crds=(), flags=["--watch-cache-sizes=pods#0"]) as server,
        Cluster.connect(server.kubeconfig) as cluster,
    ):
        seen = await cluster.create(PODS, pod("default", "seen", {}))
        await cluster.create(PODS, pod("default", "missed", {}))
        source = WatchSource(PODS, decode_object)
        stream = follow(cluster, source, seconds=1, version=str(version_of(seen)))
        async with aclosing(stream):
            assert isinstance(await anext(stream), Resumed)
            with paused(etcd.process):
                news = asyncio.ensure_future(anext(stream))
                await asyncio.sleep(2)
            assert isinstance(await news, Changes)


async def test_informers_notice_a_restore_by_themselves(tmp_path):
    """No collector runs, and they cannot reconnect until versions have passed their old height."""

    async def create(name):
        return version_of(await cluster.create(NAMESPACES, {"metadata": {"name": name}}))

    def cached():
        return {"saved", "lost", "new"} & {name for _, name in cache.namespaces.objects}

    async with (
        Etcd(tmp_path / "etcd") as etcd,
        ApiServer(tmp_path / "kube-apiserver", etcd) as server,
        Cluster.connect(server.kubeconfig) as cluster,
        GatedCluster.connect(server.kubeconfig) as gated,
        ClusterCache.open(gated, Settings()) as cache,
    ):
        await create("saved")
        restore = back_up(etcd, server, tmp_path)
        for _ in range(200):  # More than a starting API server writes.
            await write_filler(cluster)
        height = await create("lost")
        await eventually(cached, {"saved", "lost"})
        gated.is_open = False
        await restore()
        while await write_filler(cluster) < height:
            pass
        await create("new")
        gated.is_open = True
        await eventually(cached, {"saved", "new"})


async def test_a_quiet_watch_is_verified_by_a_bookmark_while_other_kinds_change(cluster):
    source = WatchSource(PODS, decode_object, is_namespaced=True)
    reached, verified = 0, []
    async with aclosing(follow(cluster, source, seconds=5, verify=True)) as stream:
        while len(verified) < 2:
            match await anext(stream):
                case Changes(_, version) | ListEnded(version):
                    reached = int(version)
                case CaughtUp(_, newest):
                    verified.append(reached >= newest > 0)
                    await write_filler(cluster)
    assert verified == [True, True]
