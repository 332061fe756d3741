"""A real job trace, replayed as PodGroups and Pods, on the Kafka path and the embedded default.

The trace is a slice of HeliosData (CC BY 4.0; Hu et al., SC '21).
"""

import asyncio
import csv

import pytest

from queueledger.kube.client import Cluster
from queueledger.kube.resources import POD_GROUPS
from tests.support.objects import GPU, create_group, create_namespace, run_pod
from tests.support.service import Service

SEPTEMBER = 1_598_918_400
GPU_SECONDS = {"vcvGl": "393195346", "vcvlY": "32748767"}


async def replay(cluster, jobs):
    for job in jobs:
        namespace, name = job["tenant"].lower(), f"job-{job['job_id']}"
        start = SEPTEMBER + int(job["submit_time"]) // 10**6
        end = start + int(float(job["duration_s"]))
        pods = int(job["num_nodes"])
        each, spare = divmod(int(job["num_chips"]), pods)
        await create_group(cluster, namespace, name, minMember=pods)
        for number in range(pods):
            requests = {GPU: str(each + (number < spare))}
            await run_pod(cluster, namespace, f"{name}-{number}", requests, start, end, group=name)
        await cluster.delete(POD_GROUPS, name, namespace)


async def gpu_seconds(service, by="tenant"):
    await service.caught_up()
    report = await service.cli_json("usage", "--from=2020-09-01", "--to=2021-01-01", f"--by={by}")
    return {row[by]: row["usage"][GPU] for row in report["rows"]}


@pytest.mark.slow
async def test_the_trace_comes_out_exactly(
    shared_data, new_api_server, kafka, topic, database_url, tmp_path
):
    with (shared_data / "traces" / "helios_venus_2vc_sept.csv").open() as file:
        jobs = iter(list(csv.DictReader(line for line in file if not line.startswith("#"))))
    roles = ["collector", "projector", "api"]
    stores = {"database_url": database_url, "kafka_bootstrap": kafka.bootstrap}
    async with (
        new_api_server() as server,
        Cluster.connect(server.kubeconfig) as cluster,
        Service(server, tmp_path, roles=roles, kafka_topic=topic, **stores) as full,
        Service(server, tmp_path) as embedded,
    ):
        for tenant in GPU_SECONDS:
            await create_namespace(cluster, tenant.lower(), tenant)
        await asyncio.gather(*(replay(cluster, jobs) for _ in range(8)))

        assert await gpu_seconds(full) == GPU_SECONDS
        assert await gpu_seconds(full, "queue") == {"default": "425944113"}
        assert await gpu_seconds(embedded) == GPU_SECONDS
        await embedded.stop()
        await server.kill()
        await server.start()
        await embedded.start()
        assert await gpu_seconds(embedded) == GPU_SECONDS
