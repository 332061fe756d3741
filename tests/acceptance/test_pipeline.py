"""The whole path as users run it: API server, Kafka, PostgreSQL, the CLI and the cluster."""

import asyncio
import time

import pytest

from queueledger.domain.instants import DAY, HOUR, instant_text
from queueledger.kube.resources import (
    NAMESPACE_QUEUES,
    NAMESPACE_USAGES,
    NODES,
    POD_GROUPS,
    PODS,
    QUEUES,
)
from tests.support.objects import (
    GPU,
    create_group,
    create_namespace,
    pod,
    pod_status,
    remove_namespace,
    run_pod,
    set_pod_status,
    tenant_token,
    token_of,
    unique,
)
from tests.support.service import Service
from tests.support.story import at
from tests.support.waiting import eventually
from tests.support.writes import writes, writes_nothing

MARCH = {"month": "2026-03"}


@pytest.fixture(scope="module")
async def service(server, cluster, kafka, tmp_path_factory):
    async with Service(
        server,
        tmp_path_factory.mktemp("service"),
        roles=["collector", "projector", "reconciler", "api"],
        kafka_bootstrap=kafka.bootstrap,
        kafka_topic=unique("pipeline"),
    ) as started:
        yield started


@pytest.fixture
async def namespace(cluster):
    return await create_namespace(cluster, unique("ns"))


async def usage(service, namespace, by="namespace", **params):
    report = await service.get("usage", namespace=namespace, by=by, **(params or MARCH))
    return {row[by.replace("-", "_")]: row["usage"] for row in report["rows"]}


async def status_of(cluster, resource, name, namespace):
    return ((await cluster.get(resource, name, namespace)) or {}).get("status", {})


async def test_a_job_comes_out_as_exact_usage_in_the_cli_and_the_api(service, cluster):
    namespace = await create_namespace(cluster, unique("ns"), tenant="vision")
    node = {"metadata": {"name": "h100", "labels": {"nvidia.com/gpu.product": "NVIDIA-H100"}}}
    await cluster.create(NODES, node)
    await create_group(cluster, namespace, "train", "research")
    requests = {"cpu": "2", "memory": "1.5Gi", GPU: "1"}
    await run_pod(cluster, namespace, "worker", requests, at(0), at(1), group="train", node="h100")
    await service.caught_up()

    expected = {"cpu": "7200", "memory": str(3 * 2**29 * 3600), GPU: "3600"}
    printed = await service.cli_json("usage", "--month=2026-03", f"--namespace={namespace}")
    assert [(row["tenant"], row["usage"]) for row in printed["rows"]] == [("vision", expected)]
    assert printed["gaps"] == []
    assert await usage(service, namespace, "queue") == {"research": expected}
    assert await usage(service, namespace, "node-class") == {"NVIDIA-H100": expected}


async def test_vgpus_crash_loops_and_other_schedulers(service, cluster, namespace):
    vgpu = {"vgpu-number": "1", "vgpu-memory": "1024", "vgpu-cores": "10"}
    for number in range(3):
        shares = {f"volcano.sh/{name}": amount for name, amount in vgpu.items()}
        await run_pod(cluster, namespace, f"shared-{number}", shares, at(0), at(0) + 1)
    await run_pod(cluster, namespace, "other", {GPU: "8"}, at(0), at(1), schedulerName="another")

    await run_pod(cluster, namespace, "crashing", {GPU: "1"}, at(0))
    crashed = pod_status(at(0), at(0.1), "Failed") | {"phase": "Running"}
    await set_pod_status(cluster, namespace, "crashing", crashed)
    await set_pod_status(cluster, namespace, "crashing", pod_status(at(0), at(1), "Failed"))
    await service.caught_up()
    assert (await usage(service, namespace))[namespace] == {
        "volcano.sh/vgpu-number": "3",
        "volcano.sh/vgpu-memory": "3072",
        "volcano.sh/vgpu-cores": "30",
        GPU: str(9 * 3600),
    }


async def test_only_an_honest_grace_period_ends_a_holding(service, cluster, namespace):
    start = int(time.time()) - HOUR
    for name, grace in (("stuck", 1), ("cheat", 10**10)):
        await run_pod(cluster, namespace, name, {GPU: "1"}, start)
        await cluster.delete(PODS, name, namespace, gracePeriodSeconds=grace)
    deadline = (await cluster.get(PODS, "stuck", namespace))["metadata"]["deletionTimestamp"]
    await asyncio.sleep(2)
    end = int(time.time()) + 1
    await service.caught_up()
    window = {"from_": instant_text(start), "to": instant_text(end)}
    seconds = {
        name.rpartition("/")[2]: int(used[GPU])
        for name, used in (await usage(service, namespace, "pod", **window)).items()
    }
    assert seconds["cheat"] == end - start
    assert instant_text(start + seconds["stuck"]) == deadline
    await cluster.delete(PODS, "cheat", namespace, gracePeriodSeconds=0)


async def test_a_bad_quantity_is_shown_and_costs_only_itself(service, cluster, namespace):
    before = (await service.get("status"))["quarantined"]
    await cluster.create(
        QUEUES, {"metadata": {"name": unique("huge")}, "spec": {"capability": {"memory": "1E"}}}
    )
    await create_group(cluster, namespace, "odd", "research", minResources={"cpu": "-1"})
    await run_pod(cluster, namespace, "pod", {GPU: "1"}, at(0), at(1), group="odd")
    await service.caught_up()
    assert (await service.get("status"))["quarantined"] == before + 1
    assert "spec.minResources[cpu]: '-1' is negative" in service.log.read_text()
    assert await usage(service, namespace, "queue") == {"research": {GPU: "3600"}}


async def test_there_is_no_data_without_a_token_and_a_role(service, cluster):
    for token, status in (("", 401), ("guess", 401), (await token_of(cluster, unique("x")), 403)):
        response = await service.request("GET", "/api/v1/usage", token=token)
        assert response.status_code == status
        assert response.json().keys() - {"advice", "refusal"} == {"detail"}
    code, _, error = await service.cli("usage", token="guess", check=False)
    assert code == 1
    assert "does not accept this token" in error


async def test_a_tenant_cannot_read_others_or_what_an_earlier_namespace_left(service, cluster):
    name, other = unique("ns"), await create_namespace(cluster, unique("other"))
    await run_pod(cluster, other, "pod", {GPU: "5"}, at(0), at(1))
    await create_namespace(cluster, name, tenant="a")
    await run_pod(cluster, name, "pod", {GPU: "10"}, at(0), at(1))
    await asyncio.sleep(1)
    await remove_namespace(cluster, name)
    await create_namespace(cluster, name, tenant="b")
    await run_pod(cluster, name, "pod", {GPU: "3"}, at(2), at(3))
    token = await tenant_token(cluster, name)
    await service.caught_up()

    assert await usage(service, name, "tenant") == {"a": {GPU: "36000"}, "b": {GPU: "10800"}}
    own = await service.get("usage", token=token, **MARCH)
    assert [(row["tenant"], row["usage"]) for row in own["rows"]] == [("b", {GPU: "10800"})]


async def test_numbers_reach_the_cluster_settle_and_are_repaired(
    service, server, cluster, namespace
):
    for name, parent in (("team", "cluster/default"), ("train", "team")):
        queue = {"metadata": {"namespace": namespace, "name": name}, "spec": {"parent": parent}}
        await cluster.create(NAMESPACE_QUEUES, queue)
    mirror = f"nq.{namespace}.train"
    for name, phase in (("a", "Running"), ("b", "Running"), ("c", "Pending")):
        await create_group(cluster, namespace, name, mirror, phase)
    await create_group(cluster, namespace, "ordinary", "default", "Inqueue")
    start = int(time.time()) - 40 * DAY
    await run_pod(cluster, namespace, "pod", {GPU: "4", "memory": "16Gi"}, start, group="a")

    async def numbers(name="train"):
        status = await status_of(cluster, NAMESPACE_QUEUES, name, namespace)
        return [status.get(key) for key in ("pending", "inqueue", "running", "allocated")]

    async def current():
        status = await status_of(cluster, NAMESPACE_USAGES, "current", namespace)
        return [(q["name"], q["inqueue"], q["running"]) for q in status.get("queues", ())]

    held = {GPU: "4", "memory": "16Gi"}
    await eventually(numbers, [1, 0, 2, held])
    await eventually(lambda: numbers("team"), [1, 0, 2, held])
    await eventually(current, [("default", 1, 0), (f"{namespace}/train", 0, 2)])

    await cluster.delete(PODS, "pod", namespace, gracePeriodSeconds=0)
    await eventually(numbers, [1, 0, 2, {}])
    await service.caught_up()
    [row] = (await service.get("usage", namespace=namespace))["rows"]

    async def hours_are_final():
        shown = (await status_of(cluster, NAMESPACE_QUEUES, "train", namespace)).get("usage")
        return shown and abs(float(shown["hours"][GPU]) - int(row["usage"][GPU]) / HOUR) <= 0.005

    await eventually(hours_are_final)
    await eventually(lambda: writes_nothing(service))
    before = await writes(server)
    await service.stop()
    await service.start()
    assert await writes_nothing(service)
    assert await writes(server) == before

    edit = {"status": {"running": 99, "allocated": {"cpu": "1"}}}
    await cluster.patch(NAMESPACE_QUEUES, "train", edit, namespace=namespace, subresource="status")
    await cluster.delete(NAMESPACE_USAGES, "current", namespace)
    await eventually(numbers, [1, 0, 2, {}])
    await eventually(current, [("default", 1, 0), (f"{namespace}/train", 0, 2)])


async def test_what_happens_while_the_service_is_down_is_caught_up(service, cluster, namespace):
    await service.stop()
    await run_pod(cluster, namespace, "brief", {GPU: "2"}, at(0), at(1))
    await cluster.delete(PODS, "brief", namespace)
    await service.start()
    await service.caught_up()
    assert await usage(service, namespace) == {namespace: {GPU: "7200"}}


async def test_lost_watch_history_ends_the_vanished_pod_and_reports_the_gap(
    service, server, cluster, namespace
):
    start = int(time.time()) - 30 * DAY
    for name in ("steady", "vanished"):
        await run_pod(cluster, namespace, name, {GPU: "1"}, start)
    await service.caught_up()
    await service.stop()
    stopped = int(time.time())
    await cluster.delete(PODS, "vanished", namespace, gracePeriodSeconds=0)
    await cluster.create(PODS, pod(namespace, "new", {}, node=""))
    await create_group(cluster, namespace, "new")
    await cluster.delete(POD_GROUPS, "new", namespace)
    await server.kill()
    await server.start()
    await service.start()
    end = int(time.time())
    await service.caught_up()

    window = {"from": instant_text(start), "to": instant_text(end)}
    report = await service.get("usage", namespace=namespace, by="pod", **window)
    rows = {row["pod"].rpartition("/")[2]: row for row in report["rows"]}
    assert int(rows["steady"]["usage"][GPU]) == end - start
    assert not rows["steady"].get("estimated")
    ended = start + int(rows["vanished"]["usage"][GPU])
    assert rows["vanished"]["estimated"] == rows["vanished"]["usage"]
    assert ended <= stopped
    assert any(gap["from"] <= instant_text(ended) < gap["to"] for gap in report["gaps"])
    assert report["loss_unknown"]
