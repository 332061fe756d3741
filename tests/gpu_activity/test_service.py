"""GPU activity in a service that has every role, with Kafka and a real pod."""

import time

import httpx
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from queueledger.domain.instants import HOUR, instant_text
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.kube.client import Cluster
from tests.gpu_activity.support import Answers
from tests.support.objects import GPU, create_namespace, run_pod
from tests.support.service import Service
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_a_failing_prometheus_holds_nothing_up_and_the_ledger_verifies(
    new_api_server, database_url, kafka, topic, tmp_path
):
    start = int(time.time()) // HOUR * HOUR - 3 * HOUR
    window = {"from": instant_text(start), "to": instant_text(start + 2 * HOUR)}
    port, token = free_port(), tmp_path / "token"
    token.write_text("scraper")
    settings = {"database_url": database_url, "metrics_port": port, "metrics_token_file": token}
    settings |= {"kafka_bootstrap": kafka.bootstrap, "kafka_topic": topic}

    async def sampled():
        return (await service.get("usage", **window))["total"].get("sampled")

    async def gauge():
        async with httpx.AsyncClient(headers={"Authorization": "Bearer scraper"}) as http:
            text = (await http.get(f"http://{LOOPBACK}:{port}/metrics")).text
        return {
            sample.labels["state"]: sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == "queueledger_gpu_activity"
        }

    async with new_api_server() as server, Answers().serving() as answers:
        answers.activity = {("vision", "train"): 0.25}
        answers.failure = lambda instant: web.Response(status=503, text="starting")
        async with Cluster.connect(server.kubeconfig) as cluster:
            await create_namespace(cluster, "vision")
            await run_pod(cluster, "vision", "train", {GPU: "1"}, start)
        async with Service(server, tmp_path, prometheus_url=answers.url, **settings) as service:
            await eventually(lambda: "it answered 503" in service.log.read_text())
            await service.caught_up()
            assert await service.answers("/readyz")
            assert await sampled() == {"used": {}, "idle": {}, "unknown": {GPU: "7200"}}

            answers.failure = lambda instant: None
            filled = {"used": {GPU: "1800"}, "idle": {GPU: "5400"}, "unknown": {GPU: "0"}}
            await eventually(sampled, filled)
            await eventually(gauge, {"used": 0.25, "idle": 0.75, "unknown": 0})
            assert 'state="idle"' not in (await service.request("GET", "/metrics")).text
            assert "PASS" in (await service.cli("audit", "verify"))[1]
            assert "GpuActivity" in (await service.cli("history", "gpuactivity"))[1]
