"""Whatever a pod holds is on the bill, under default settings, through a real API server."""

import asyncio
import time
from datetime import datetime

import pytest

from queueledger.domain.instants import DAY, HOUR, instant_of, instant_text
from queueledger.kube.client import Cluster
from queueledger.kube.resources import (
    NAMESPACES,
    NODES,
    POD_GROUPS,
    PODS,
    QUEUES,
    RATE_CARDS,
    RESOURCE_CLAIMS,
    Resource,
)
from tests.support.money import card_spec, rate
from tests.support.objects import (
    DEVICE,
    GPU,
    claiming,
    create_claim,
    create_group,
    create_namespace,
    create_node,
    devices,
    owned_by,
    pod,
    pod_status,
    reserve_claim,
    run_pod,
    set_pod_status,
    unique,
)
from tests.support.queues import refusal
from tests.support.service import Service
from tests.support.story import at

CRON_JOBS = Resource("batch/v1", "CronJob", "cronjobs")
JOBS = Resource("batch/v1", "Job", "jobs")
PRODUCT = f"{GPU}.product"
HAMI = {"hami.io/node-nvidia-register": "a,10,16384,100,T4,0,true:b,10,16384,100,T4,0,true:"}
HAMI_GRANT = "hami.io/vgpu-devices-allocated"


@pytest.fixture(scope="module")
async def service(server, cluster, tmp_path_factory):
    rates = [
        rate(GPU, "2.00"),
        rate(GPU, "4.10", nodeClass="H100"),
        rate("volcano.sh/vgpu-memory", "0.05", unit="1024"),
        rate(DEVICE, "3.00"),
        rate("*", "0"),
    ]
    cards = {
        "february": card_spec(rate("*", "0.004")),
        "march": card_spec(*rates, valid_from=at(0)),
    }
    for name, spec in cards.items():
        await cluster.create(RATE_CARDS, {"metadata": {"name": name}, "spec": spec})
    roles = ["collector", "projector", "api"]
    async with Service(server, tmp_path_factory.mktemp("service"), roles=roles) as started:
        await started.caught_up()
        yield started


class Tenant:
    def __init__(self, service, cluster, name):
        self.service, self.cluster, self.name = service, cluster, name

    async def create(self, name, requests=None, metadata=None, **options):
        body = pod(self.name, name, requests or {}, **options)
        body["metadata"] |= metadata or {}
        return await self.cluster.create(PODS, body)

    async def ran(self, name, start=0, end=1):
        """In hours from the start of March."""
        await set_pod_status(self.cluster, self.name, name, pod_status(at(start), at(end)))

    async def edit(self, name, **metadata):
        await self.cluster.patch(PODS, name, {"metadata": metadata}, namespace=self.name)

    async def rows(self, by="namespace", path="usage", **params):
        await self.service.caught_up()
        params |= {"from": "2026-02-01", **({"by": by} if path == "usage" else {})}
        return (await self.service.get(path, namespace=self.name, **params))["rows"]

    async def hours(self, by="namespace", resource=GPU):
        rows = await self.rows(by)
        return {r[by]: float(r["usage"][resource]) / HOUR for r in rows if resource in r["usage"]}

    async def bill(self):
        """The cost, and each resource's hours."""
        [row] = await self.rows()
        return row["cost"], {name: float(used) / HOUR for name, used in row["usage"].items()}


@pytest.fixture
async def team(service, cluster):
    return Tenant(service, cluster, await create_namespace(cluster, unique("ns")))


async def test_a_pod_of_any_scheduler_is_charged_to_its_controller(team, cluster):
    owner = {
        "apiVersion": "example.com/v1",
        "kind": "Trainer",
        "metadata": {"name": "t", "uid": "1"},
    }
    await team.create("pod", {GPU: "4"}, owned_by(owner), schedulerName="default-scheduler")
    await team.ran("pod")
    [row] = await team.rows("queue,job,workload")
    assert [row[key] for key in ("queue", "job", "workload")] == ["(none)", "t", "Trainer/t"]
    assert row["cost"] == "8.00"


async def test_doctor_counts_the_devices_outside_a_narrowed_scope(team, cluster, service):
    other = unique("other")
    await create_claim(cluster, team.name, "claim", devices(2))
    made = await team.create("pod", {GPU: "3"}, schedulerName=other, **claiming("claim"))
    await reserve_claim(cluster, team.name, "claim", [made], ["gpus"] * 2)

    async def finding(*flags):
        _, out, _ = await service.cli("doctor", "-o", "csv", *flags, check=False)
        return next(line for line in out.splitlines() if line.startswith("scope,"))

    assert (await finding()).startswith("scope,ok,")
    narrowed = await finding("--scheduler-names=volcano")
    assert narrowed.startswith("scope,warning,")
    assert f'pods of ""{other}"" hold 2 {DEVICE}, 3 {GPU} that nobody is billed for' in narrowed


async def test_claimed_devices_are_used_priced_and_allocated(team, cluster, service):
    queue = unique("queue")
    limits = {"capability": {DEVICE: "3"}}
    await cluster.create(QUEUES, {"metadata": {"name": queue}, "spec": limits})
    await create_group(cluster, team.name, "first", queue, "Running")
    await create_group(cluster, team.name, "second", queue, "Pending")
    for name in ("first", "second"):
        await create_claim(cluster, team.name, name, devices(2))
    first = await team.create("first", group="first", **claiming("first"))
    await reserve_claim(cluster, team.name, "first", [first], ["gpus"] * 2)
    await team.create("second", group="second", node="", **claiming("second"))
    await service.caught_up()

    [row] = (await service.cli_json("queues", "--queue", queue))["rows"]
    assert (row["allocated"], row["headroom"]) == ({DEVICE: "2"}, {DEVICE: "1"})
    causes = (await service.cli_json("why", "second", "-n", team.name))["causes"]
    [cause] = (each for each in causes if each["queue"])
    assert f"has 1 {DEVICE} left and the gang needs 2" in cause["message"]

    await team.ran("first")
    await reserve_claim(cluster, team.name, "first", [], [])
    await cluster.delete(RESOURCE_CLAIMS, "first", team.name)
    assert await team.bill() == ("6.00", {DEVICE: 2})


async def test_a_claim_from_a_template_is_charged_for_the_alternative_that_it_got(team, cluster):
    options = [
        {"name": "large", "deviceClassName": "large.example.com"},
        {"name": "small", "deviceClassName": "small.example.com", "count": 3},
    ]
    made = await team.create(
        "pod", resourceClaims=[{"name": "a", "resourceClaimTemplateName": "t"}]
    )
    await create_claim(cluster, team.name, "pod-a-x1", {"name": "gpus", "firstAvailable": options})
    generated = {"resourceClaimStatuses": [{"name": "a", "resourceClaimName": "pod-a-x1"}]}
    await set_pod_status(cluster, team.name, "pod", generated)
    await reserve_claim(cluster, team.name, "pod-a-x1", [made], ["gpus/small"] * 3)
    await team.service.caught_up()
    [row] = await team.rows()
    assert list(row["usage"]) == ["deviceclass/small.example.com"]
    [held] = await team.rows(path="usage/intervals")
    assert held["held"] == "3"


async def test_a_claim_that_pods_share_counts_once_until_the_last_has_ended(team, cluster):
    await create_claim(cluster, team.name, "shared", devices(2))
    times = {"a": (0, 2), "b": (1, 3), "c": (1, 1.5), "d": (5, 6)}
    pods = [await team.create(name, **claiming("shared")) for name in times]
    await reserve_claim(cluster, team.name, "shared", pods, ["gpus"] * 2)
    for name, span in times.items():
        await team.ran(name, *span)
    assert await team.hours("pod", DEVICE) == {"a": 4, "b": 2, "d": 2}


async def test_deleting_its_claim_takes_no_device_off_a_running_pods_bill(team, cluster):
    await create_claim(cluster, team.name, "claim", devices())
    for name in ("a", "b"):
        made = await team.create(name, **claiming("claim"))
        await reserve_claim(cluster, team.name, "claim", [made], ["gpus"])
        await cluster.delete(RESOURCE_CLAIMS, "claim", team.name)
        await create_claim(cluster, team.name, "claim", devices())
    for name in ("a", "b"):
        await team.ran(name)
    assert await team.hours("pod", DEVICE) == {"a": 1, "b": 1}


async def test_admin_access_is_free_and_a_claim_behind_a_request_is_not_charged_too(team, cluster):
    allowed = {"labels": {"resource.kubernetes.io/admin-access": "true"}}
    await cluster.patch(NAMESPACES, team.name, {"metadata": allowed})
    await create_claim(cluster, team.name, "admin", devices(adminAccess=True))
    monitor = await team.create("monitor", **claiming("admin"))
    await reserve_claim(cluster, team.name, "admin", [monitor], ["gpus"], adminAccess=True)
    await create_claim(cluster, team.name, "extended", devices())
    plain = await team.create("plain", {GPU: "1"})
    await reserve_claim(cluster, team.name, "extended", [plain], ["gpus"])
    for name in ("monitor", "plain"):
        await team.ran(name)
    assert await team.bill() == ("2.00", {GPU: 1})


@pytest.mark.parametrize("version", [None, pytest.param("v1beta1", marks=pytest.mark.slow)])
async def test_a_cluster_with_an_older_claim_api_or_none(new_api_server, tmp_path, version):
    served = "resource.k8s.io/v1=false" + (f",resource.k8s.io/{version}=true" if version else "")
    async with (
        new_api_server(flags=[f"--runtime-config={served}"]) as server,
        Cluster.connect(server.kubeconfig) as cluster,
        Service(server, tmp_path, roles=["collector", "api"]) as service,
    ):
        team = Tenant(service, cluster, await create_namespace(cluster, "ns"))
        await service.caught_up()
        made = await team.create("pod", {GPU: "1"}, **claiming("claim"))
        if version:
            claims = Resource(f"resource.k8s.io/{version}", "ResourceClaim", "resourceclaims")
            request = {"name": "gpus", **devices()["exactly"]}
            await create_claim(cluster, "ns", "claim", request, kind=claims)
            await reserve_claim(cluster, "ns", "claim", [made], ["gpus"], kind=claims)
        await team.ran("pod")
        assert (await team.bill())[1] == {GPU: 1, **({DEVICE: 1} if version else {})}


async def test_a_vgpu_without_memory_is_charged_the_memory_that_it_was_given(team):
    granted = {"annotations": {"volcano.sh/vgpu-ids-new": "GPU-a,NVIDIA,16384,0:"}}
    await team.create("pod", {"volcano.sh/vgpu-number": "1"}, granted)
    await team.edit("pod", annotations={"volcano.sh/vgpu-ids-new": "GPU-a,NVIDIA,1,0:"})
    await team.ran("pod")
    cost, hours = await team.bill()
    assert (cost, hours["volcano.sh/vgpu-memory"]) == ("0.80", 16384)


async def test_a_quarter_of_a_card_costs_a_quarter_and_takes_a_whole_one_of_quota(team, cluster):
    node, queue = await create_node(cluster, annotations=HAMI), unique("queue")
    await cluster.create(QUEUES, {"metadata": {"name": queue}})
    await create_group(cluster, team.name, "job", queue)
    requests = {GPU: "1", f"{GPU}cores": "25", f"{GPU}mem": "4096"}
    await team.create("pod", requests, node=node, group="job")
    await team.edit("pod", annotations={HAMI_GRANT: "a,NVIDIA,16384,100:;"})
    await team.service.caught_up()
    [row] = (await team.service.get("queues", queue=queue))["rows"]
    assert row["allocated"] == requests
    await team.ran("pod")
    assert await team.bill() == ("0.50", {GPU: 0.25, f"{GPU}cores": 25, f"{GPU}mem": 4096})


async def test_hami_holds_memory_and_cores_on_each_card(team, cluster):
    node = await create_node(cluster, annotations=HAMI)
    granted = {"annotations": {HAMI_GRANT: "a,NVIDIA,3000,30:b,NVIDIA,3000,30:;"}}
    await team.create("pod", {GPU: "2", f"{GPU}cores": "30", f"{GPU}mem": "3k"}, granted, node=node)
    await team.ran("pod")
    assert await team.bill() == ("1.20", {GPU: 0.6, f"{GPU}cores": 60, f"{GPU}mem": 6000})


async def test_a_fraction_is_charged_and_the_pod_that_reserves_its_card_is_not(team, cluster):
    helpers = await create_namespace(cluster, "kai-resource-reservation")
    await run_pod(cluster, helpers, "reservation", {GPU: "1"}, at(0), at(1))
    half = {"annotations": {"gpu-fraction": "0.5"}}
    await team.create("pod", {}, half, schedulerName="kai-scheduler")
    await team.edit("pod", annotations={"gpu-fraction": None})
    await team.ran("pod")
    assert await team.bill() == ("1.00", {GPU: 0.5})
    assert await Tenant(team.service, cluster, helpers).rows() == []


@pytest.mark.parametrize("resource", ["kubernetes.io/batch-memory", "example.com/scratch"])
async def test_bytes_are_priced_and_shown_by_the_gib(team, cluster, resource):
    node = await create_node(cluster, capacity={"example.com/scratch": "1Ti"})
    await team.create("pod", {resource: "16Gi"}, node=node)
    await team.ran("pod", -2, -1)
    await cluster.delete(NODES, node)
    assert (await team.bill())[0] == "0.06"
    _, table, _ = await team.service.cli("usage", "--month=2026-02", "-n", team.name)
    assert f"{resource} GiB-hours".lower() in table.lower()
    assert "16.00" in table


async def test_a_node_that_reboots_does_not_extend_a_pod_past_its_deadline(team, cluster):
    start = int(time.time()) - HOUR
    await run_pod(cluster, team.name, "pod", {GPU: "8"}, start)
    await cluster.delete(PODS, "pod", team.name, gracePeriodSeconds=1)
    deadline = (await cluster.get(PODS, "pod", team.name))["metadata"]["deletionTimestamp"]
    await asyncio.sleep(3)
    await set_pod_status(cluster, team.name, "pod", pod_status(start, int(time.time()), "Failed"))
    [held] = await team.rows(path="usage/intervals")
    assert (held["from"], held["to"], held["origin"]) == (instant_text(start), deadline, "observed")


async def test_a_wrong_clock_erases_no_time_in_which_the_pod_was_seen_running(team, cluster):
    await team.create("pod", {GPU: "1"}, node="")
    binding = {"kind": "Binding", "metadata": {"name": "pod"}, "target": {"name": "node-1"}}
    await cluster.request("POST", PODS.path(team.name, "pod", "binding"), binding)
    await asyncio.sleep(2)
    before = int(time.time())
    status = pod_status(0, before - DAY)
    del status["conditions"]
    await set_pod_status(cluster, team.name, "pod", status)
    after = time.time()
    [held] = await team.rows(path="usage/intervals")
    assert before <= instant_of(datetime.fromisoformat(held["to"])) <= after + 1
    assert (held["origin"], int(held["usage"]) >= 2) == ("estimated", True)


async def test_a_late_class_reaches_ended_pods_and_no_later_change_does(team, cluster):
    node = await create_node(cluster)
    await team.create("pod", {GPU: "1"}, node=node)
    await team.ran("pod")
    await cluster.delete(PODS, "pod", team.name)
    assert (await team.bill())[0] == "2.00"
    for product in ("H100", "A100"):
        await cluster.patch(NODES, node, {"metadata": {"labels": {PRODUCT: product}}})
        assert (await team.bill())[0] == "4.10"
    await cluster.delete(NODES, node)
    await create_node(cluster, {PRODUCT: "L4"}, name=node)
    assert (await team.bill())[0] == "4.10"


async def test_the_runs_of_a_cron_job_are_one_workload(team, cluster):
    template = {"spec": {**pod("", "", {})["spec"], "restartPolicy": "Never"}}
    spec = {"schedule": "0 0 * * *", "jobTemplate": {"spec": {"template": template}}}
    metadata = {"namespace": team.name, "name": "nightly"}
    nightly = await cluster.create(CRON_JOBS, {"metadata": metadata, "spec": spec})
    for run in range(3):
        metadata = {"namespace": team.name, "name": f"run-{run}", **owned_by(nightly)}
        job = await cluster.create(JOBS, {"metadata": metadata, "spec": {"template": template}})
        await team.create(f"pod-{run}", {GPU: "1"}, owned_by(job))
        await team.ran(f"pod-{run}", run, run + 1 / 6)
    await team.create("alone", {GPU: "1"})
    await team.ran("alone")
    assert len(await team.rows("job")) == 4
    printed = await team.service.cli_json(
        "usage", "--by=workload", "--month=2026-03", "-n", team.name
    )
    assert [(row["namespace"], row["workload"], row["usage"]) for row in printed["rows"]] == [
        (team.name, "CronJob/nightly", {GPU: "1800"}),
        (team.name, "Pod/alone", {GPU: "3600"}),
    ]
    assert len(await team.rows("pod", workload="CronJob/nightly")) == 3


async def test_a_label_added_to_a_running_pod_counts_from_then_on(team, cluster):
    start = int(time.time()) - HOUR
    await run_pod(cluster, team.name, "pod", {GPU: "1"}, start)
    before = int(time.time())
    await team.edit("pod", labels={"cost-center": "42"})
    after = time.time()
    await team.edit("pod", labels={"cost-center": None})
    await team.service.caught_up()
    hours = await team.hours("label:cost-center")
    assert before - start <= round(hours[""] * HOUR) <= after + 1 - start
    assert hours["42"] > 0


async def test_a_pods_label_can_be_queried_beside_its_namespaces(team, cluster):
    key = "app.kubernetes.io/name"
    await cluster.patch(NAMESPACES, team.name, {"metadata": {"labels": {key: "platform"}}})
    await asyncio.sleep(1)
    for name in ("train", "serve"):
        await team.create(name, {GPU: "1"}, {"labels": {key: name}})
    await team.service.caught_up()
    assert set(await team.hours(f"label:{key}")) == {"platform"}
    assert set(await team.hours(f"pod-label:{key}")) == {"train", "serve"}
    [row] = await team.rows("pod", **{"pod-label": f"{key}=serve"})
    assert row["pod"] == "serve"


async def test_an_infeasible_resize_of_pod_level_requests_is_not_charged(team, cluster):
    """Kubernetes 1.34 refuses such a resize. From 1.35 it is the kubelet that does."""
    small, large = ({"requests": {"cpu": cpu}} for cpu in ("4", "1000"))
    await team.create("pod", resources=small)
    pending = {"type": "PodResizePending", "status": "True", "reason": "Infeasible"}
    await set_pod_status(cluster, team.name, "pod", {"resources": small, "conditions": [pending]})
    change = {"spec": {"resources": large}}
    await refusal(cluster.patch(PODS, "pod", change, namespace=team.name, subresource="resize"))
    await team.service.caught_up()
    assert [held["held"] for held in await team.rows(path="usage/intervals")] == ["4"]


async def test_a_move_to_a_queue_that_does_not_exist_sheds_no_charge(team, cluster):
    await cluster.create(QUEUES, {"metadata": {"name": "dear"}})
    await create_group(cluster, team.name, "job", "dear", "Running")
    await run_pod(cluster, team.name, "pod", {GPU: "1"}, int(time.time()) - HOUR, group="job")
    for queue, charged in (("absent", {"dear"}), ("default", {"dear", "default"})):
        await cluster.patch(POD_GROUPS, "job", {"spec": {"queue": queue}}, namespace=team.name)
        await team.service.caught_up()
        assert set(await team.hours("queue")) == charged
