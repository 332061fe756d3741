"""`capacity`, `queues` and `why` as users run them, on a real cluster."""

import csv
import io
import re
import time
from fractions import Fraction

import httpx
import pytest

from queueledger.api.capacity import CapacityPage
from queueledger.domain.instants import instant_text
from queueledger.kube.resources import NODES, RESOURCE_SLICES
from queueledger.runtime.capacity_metrics import capacity_readings
from queueledger.sandbox.initial_objects import gpu_node
from queueledger.telemetry import metrics
from tests.support.money import card, rate, served_ledger
from tests.support.objects import (
    DEVICE,
    GPU,
    create_group,
    create_namespace,
    run_pod,
    tenant_token,
)
from tests.support.service import Service
from tests.support.story import Ledger, Story, at
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def cluster(admin):
    await create_namespace(admin, "vision")
    return admin


def march():
    """Two Nodes for ten hours, from the second hour of March. The price doubles after five."""
    story = Story()
    card(story, "first", rate(GPU, "2"), rate(GPU, "4", nodeClass="H100"), rate("*", "9"))
    card(story, "second", rate(GPU, "4"), rate(GPU, "8", nodeClass="H100"), valid_from=at(6))
    story.node(at(1), "node-1", node_class="H100", allocatable={GPU: "8", "cpu": "10"})
    story.node(at(1), "node-2", 4, "L4")
    story.capacity_known(at(1))
    story.ran(at(1), at(11), "vision", "train", 6, node_class="H100")
    story.node(at(10), "node-2", 4, "L4", cordoned=True)
    story.heartbeat(at(11))
    return story


async def test_a_month_with_its_cost_in_every_format(postgres, server, cluster, tmp_path):
    async with served_ledger(postgres, server, tmp_path) as (ledger, service):
        await ledger.tell(march())
        command = "capacity", "--month", "2026-03", "--by", "node-class"
        _, table, notes = await service.cli(*command)
        assert [" ".join(line.split()) for line in table.splitlines()] == [
            "NODE-CLASS RESOURCE CAPACITY ALLOCATED IDLE UNAVAILABLE IDLE % IDLE COST (USD)",
            "H100 GPU-hours 80.00 60.00 20.00 0.00 25% 120.00",
            "H100 CPU-hours 100.00 0.00 100.00 0.00 100% -",
            "L4 GPU-hours 40.00 0.00 36.00 4.00 90% 104.00",
            "TOTAL GPU-hours 120.00 60.00 56.00 4.00 47% 224.00",
            "TOTAL CPU-hours 100.00 0.00 100.00 0.00 100% -",
        ]
        assert "known since 2026-03-01 01:00:00; earlier time is in no figure" in notes

        _, text, _ = await service.cli(*command, "--node-class", "L4", "-o", "csv")
        [row] = csv.DictReader(io.StringIO(text))
        assert (row["idle"], row["idle_cost"]) == ("36.000000", "104.00")
        params = {"month": "2026-03", "by": "node-class", "node-class": "L4", "output": "csv"}
        response = await service.request("GET", "/api/v1/capacity", params=params)
        assert response.text.splitlines() == text.splitlines()

        page = await service.get("capacity", month="2026-03", step="hour", resource=GPU)
        CapacityPage.model_validate(page)
        assert [row["idle_cost"] for row in page["rows"]] == ["16.00"] * 5 + ["32.00"] * 4 + [
            "16.00"
        ]
        assert (await service.get("capacity", month="2026-02"))["rows"] == []
        assert (await service.get("capacity", month="2026-04"))["rows"] == []

        for params, cause in (
            ({"by": "tenant"}, "not cluster or"),
            ({"resource": "gpu"}, "such as"),
        ):
            response = await service.request("GET", "/api/v1/capacity", params=params)
            assert response.status_code == 400 and cause in response.text
        token = await tenant_token(cluster, "vision")
        assert (await service.request("GET", "/api/v1/capacity", token=token)).status_code == 403

        async with ledger.database.snapshot() as connection:
            readings = await capacity_readings(connection, "test")
        labels = {"cluster": "test", "node_class": "H100", "resource": GPU}
        assert (2, labels) in readings[metrics.CAPACITY_FIGURES["idle"]]
        assert (16, labels | {"currency": "USD"}) in readings[metrics.IDLE_COST]


async def test_nodes_are_recorded_but_not_their_heartbeats(server, cluster, database_url, tmp_path):
    for name, product in (("node-1", "H100"), ("node-2", "L4"), ("node-3", "L4")):
        await cluster.create(NODES, gpu_node(name, product))
    spec = {"driver": "fpga.example.com", "nodeName": "node-1", "devices": [{"name": "a"}]}
    spec["pool"] = {"name": "node-1", "generation": 1, "resourceSliceCount": 1}
    await cluster.create(RESOURCE_SLICES, {"metadata": {"name": "fpgas"}, "spec": spec})
    await run_pod(cluster, "vision", "train", {GPU: "8"}, int(time.time()), node="node-1")
    await create_group(cluster, "vision", "tune", minResources={GPU: "2"})
    fpga = DEVICE.replace("gpu.nvidia", "fpga.example")
    roles = ["collector", "projector", "api"]
    async with (
        Service(server, tmp_path, roles=roles, database_url=database_url) as service,
        Ledger.open(database_url) as ledger,
    ):

        async def beat(seconds, status="True"):
            ready = {"type": "Ready", "status": status, "lastHeartbeatTime": instant_text(seconds)}
            body = {"status": {"conditions": [ready]}}
            await cluster.patch(NODES, "node-3", body, subresource="status")

        async def events():
            await service.caught_up()
            return await ledger.query("SELECT count(*) FROM events WHERE subject LIKE 'Node%'")

        await beat(at(0))
        before = await events()
        for hour in range(1, 20):
            await beat(at(hour))
        assert await events() == before
        await beat(at(20), "Unknown")
        assert await events() > before

        async def now():
            through = (await service.get("status"))["complete_through"]
            start = instant_text(int(time.time()) - 60)
            rows = (await service.get("capacity", from_=start, to=through))["rows"]
            return {name: Fraction(rows[0]["unavailable"][name]) > 0 for name in (GPU, fpga)}

        await eventually(now, {GPU: True, fpga: False})
        _, table, _ = await service.cli("queues")
        assert [" ".join(line.split()) for line in table.splitlines()[-4:]] == [
            "NODE-CLASS RESOURCE FREE UNAVAILABLE CAPACITY",
            f"H100 {fpga} 1 0 1",
            f"H100 {GPU} 0 0 8",
            f"L4 {GPU} 8 8 16",
        ]
        root = (await service.get("queues"))["rows"][0]
        assert (root["headroom"], root["free"]) == ({}, {GPU: "8", fpga: "1"})

        token = await tenant_token(cluster, "vision")
        _, table, _ = await service.cli("why", "tune", token=token)
        assert [" ".join(line.split()) for line in table.splitlines()[-3:]] == [
            "NODE-CLASS RESOURCE FREE",
            f"H100 {GPU} 0",
            f"L4 {GPU} 2",
        ]
        assert {row["capacity"] for row in (await service.get("queues", token=token))["free"]} == {
            None
        }

        async with httpx.AsyncClient(base_url=f"{service.url}/console", timeout=60) as console:
            await console.post("session", headers={"Authorization": f"Bearer {token}"})
            for path in "why?podgroup=tune", "jobs/vision/tune", "queues":
                page = (await console.get(path)).text
                assert re.search(
                    r"Free for you on the Nodes now:.* 0 GPU on H100, . GPU on L4", page
                )
