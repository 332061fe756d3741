"""Pod events per CPU-second: the collector, publishing to Kafka, against `Watch` alone."""

import argparse
import asyncio
import time
from contextlib import asynccontextmanager

import uvloop
from kubernetes_asyncio import client, watch
from tabulate import tabulate

from benchmarks.common import scratch
from benchmarks.recording import record_life, replaying
from queueledger.collector.watch_loop import run_collector
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.kube.client import Cluster
from queueledger.sandbox.sandbox import Sandbox
from queueledger.settings import Settings
from queueledger.supervision import first_of


class CountingLog:
    """Kafka, and a signal once it has acknowledged a number of pods' events."""

    def __init__(self, log, wanted):
        self.partitions, self.done = log.partitions, asyncio.Event()
        self._log, self._wanted = log, wanted

    @asynccontextmanager
    async def term(self, cluster):
        async with self._log.term(cluster) as self._term:
            self.checkpoint = self._term.checkpoint
            yield self

    async def publish(self, messages, checkpoint):
        await self._term.publish(messages, checkpoint)
        self._wanted -= sum(b'"fact":{"kind":"Pod",' in message.payload for message in messages)
        if self._wanted <= 0:
            self.done.set()


async def ours(kubeconfig, events, bootstrap):
    log = CountingLog(KafkaLog(Topic(bootstrap, "benchmark", 4)), events)
    async with Cluster.connect(kubeconfig) as cluster:
        started = time.process_time()
        await first_of(log.done.wait(), run_collector(cluster, log, Settings(watch_seconds=60)))
        return events / (time.process_time() - started)


async def stock_watch(kubeconfig, events):
    async with (
        Cluster.connect(kubeconfig) as cluster,
        client.ApiClient(cluster.configuration) as api,
        watch.Watch() as stock,
    ):
        pods = client.CoreV1Api(api).list_pod_for_all_namespaces
        started, seen = time.process_time(), 0
        async for _ in stock.stream(pods, resource_version="1", timeout_seconds=600):
            if (seen := seen + 1) == events:
                break
        return seen / (time.process_time() - started)


async def main(pods):
    with scratch() as folder:
        async with Sandbox(folder, kafka=True) as sandbox:
            lines = await record_life(sandbox.cluster)
            events = pods * len(lines)
            async with replaying(folder, lines, watched=pods) as kubeconfig:
                peer = await stock_watch(kubeconfig, events)
                rate = await ours(kubeconfig, events, sandbox.kafka.bootstrap)
    print(f"{events:,} pod events of {sum(map(len, lines)) // len(lines):,} bytes each")
    rows = [("kubernetes-asyncio's Watch alone", peer, 1), ("collector", rate, rate / peer)]
    print(tabulate(rows, ["", "events per CPU-second", "ratio"], floatfmt=("", ",.0f", ".1f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=20_000)
    uvloop.run(main(parser.parse_args().pods))
