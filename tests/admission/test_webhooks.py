import asyncio
import ssl

import httpx
import msgspec
import pytest

from queueledger.admission.namespace_queues import NamespaceQueues
from queueledger.admission.reviews import Review
from queueledger.installation.certificates import certificate_folder, self_signed
from queueledger.kube.cache import ClusterCache
from queueledger.kube.resources import CRON_JOBS, JOBS, POD_GROUPS, PODS
from tests.support.objects import pod
from tests.support.queues import QUEUE_ANNOTATION, gpus, job, refusal
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
async def parent(site):
    return await site.parent()


def workload(kind, namespace, queue):
    if kind == PODS:
        body = pod(namespace, "work", {})
        body["metadata"]["annotations"] = {QUEUE_ANNOTATION: queue} if queue else {}
        return body
    body = job(namespace, "work", queue)
    if kind == POD_GROUPS:
        body["spec"] = {"minMember": 1, **({"queue": queue} if queue else {})}
    if kind == CRON_JOBS:
        body["spec"] = {"schedule": "0 0 * * *", "jobTemplate": {"spec": body["spec"]}}
    return body


def queue_in(obj):
    if obj["kind"] == "Pod":
        return obj["metadata"]["annotations"][QUEUE_ANNOTATION]
    return obj["spec"].get("jobTemplate", obj)["spec"]["queue"]


KINDS = pytest.mark.parametrize(
    "kind", [POD_GROUPS, JOBS, CRON_JOBS, PODS], ids=lambda kind: kind.kind
)


@KINDS
async def test_a_reference_is_rewritten_on_create_and_on_reapply(site, parent, kind):
    team = await site.tenant()
    body = workload(kind, team.name, "namespace/main")
    assert "does not exist in namespace" in await refusal(site.admin.create(kind, body))
    mirror = (await team.ready("main", parent))["mirror"]
    assert queue_in(await site.admin.apply(kind, body, manager="gitops")) == mirror
    await team.edit("main", state="Closed")
    assert queue_in(await site.admin.apply(kind, body, manager="gitops")) == mirror


@KINDS
async def test_ordinary_workloads_are_admitted_unchanged_while_we_are_down(site, parent, kind):
    team, queue = await site.tenant(), await site.queue()
    async with site.admission.stopped(), site.reconciler.stopped():
        body = workload(kind, team.name, queue)
        assert queue_in(await site.admin.create(kind, body)) == queue
        await site.admin.patch(
            kind, "work", {"metadata": {"labels": {"a": "b"}}}, namespace=team.name
        )
        plain = workload(kind, team.name, None)
        plain["metadata"]["name"] = "plain"
        await site.admin.create(kind, plain)


async def test_admitted_work_carries_on_while_we_are_down(site, parent):
    team = await site.tenant()
    mirror = (await team.ready("main", parent))["mirror"]
    await team.submit("namespace/main", "train")
    async with site.admission.stopped():
        running = {"status": {"phase": "Running"}}
        await site.admin.patch(POD_GROUPS, "train", running, namespace=team.name)
        await team.submit(mirror)
        assert "references.queueledger.io" in await refusal(team.submit("namespace/main"))


async def test_a_queue_and_its_job_can_be_applied_together(site, parent):
    team = await site.tenant()
    await team.create("main", parent)
    admitted = await team.client.create(JOBS, job(team.name, "train", "namespace/main"))
    assert queue_in(admitted) == f"nq.{team.name}.main"


async def test_a_namespaces_default_queue_takes_what_names_none(site, parent):
    team = await site.tenant(labels={"queueledger.io/default-queue": "main"})
    mirror = (await team.ready("main", parent))["mirror"]
    for kind in (POD_GROUPS, JOBS, CRON_JOBS):
        body = workload(kind, team.name, None)
        assert queue_in(await team.client.create(kind, body)) == mirror
        # A controller that overwrites the whole spec must not move the workload.
        stored = await team.client.get(kind, "work", team.name)
        assert queue_in(await team.client.replace(kind, {**stored, "spec": body["spec"]})) == mirror
    bare = {"metadata": {"namespace": team.name, "name": "no-spec"}}
    assert queue_in(await team.client.create(POD_GROUPS, bare)) == mirror
    other = await site.queue()
    assert queue_in(await team.submit(other)) == other


async def test_a_label_confines_a_namespace_to_its_own_queues(site, parent):
    team = await site.tenant(labels={"queueledger.io/require-namespace-queue": "true"})
    await team.ready("main", parent)
    await team.submit("namespace/main")
    async with site.admission.stopped():
        for queue in ("default", await site.queue()):
            assert "must use one of its NamespaceQueues" in await refusal(team.submit(queue))


async def test_a_gate_refuses_new_work_but_not_the_pods_of_admitted_work(site, parent):
    team = await site.tenant()
    await team.ready("top", parent)
    mirror = (await team.ready("leaf", "top"))["mirror"]
    site.gates.append(lambda review, queues: f"over budget: {' < '.join(queues)}")
    try:
        line = f"{team.name}/leaf < {team.name}/top < {parent.removeprefix('cluster/')}"
        for reference in ("namespace/leaf", mirror):
            assert f"over budget: {line}" in await refusal(team.submit(reference))
        member = workload(PODS, team.name, "namespace/leaf")
        assert "over budget" in await refusal(site.admin.create(PODS, member))
        member["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = "admitted"
        assert queue_in(await site.admin.create(PODS, member)) == mirror
    finally:
        site.gates.clear()


@pytest.mark.parametrize("reference", ["namespace/", "namespace/a/b", "namespace/" + "x" * 5000])
async def test_a_malformed_reference_is_refused_briefly(site, reference):
    message = await refusal((await site.tenant()).submit(reference))
    assert "does not exist" in message
    assert len(message) < 500


async def test_a_new_certificate_is_served_and_a_broken_one_is_not(site):
    folder = certificate_folder(site.settings)
    files = [folder / "tls.crt", folder / "tls.key"]
    original, renewed = [path.read_bytes() for path in files], self_signed("127.0.0.1")

    async def answer(authority):
        context = ssl.create_default_context(cadata=authority.decode())
        async with httpx.AsyncClient(verify=context, trust_env=False) as client:
            try:
                return (await client.post(f"{site.url}/resolve", content=b"{}")).status_code
            except httpx.ConnectError:
                return None

    files[0].write_bytes(renewed[0])
    await asyncio.sleep(2.2)
    assert await answer(original[0]) == 400
    for pair in (renewed, original):
        for path, content in zip(files, pair, strict=True):
            path.write_bytes(content)
        await eventually(lambda pair=pair: answer(pair[0]), 400)


@pytest.mark.parametrize("parent_is", ["seen midway", "unseen", "enlarged", "absent"])
async def test_a_child_is_not_refused_because_our_watch_lags_behind_its_parent(
    site, parent, parent_is, monkeypatch
):
    team = await site.tenant()
    if parent_is == "enlarged":
        await team.ready("top", parent, **gpus(2))
    metadata = {"namespace": team.name, "name": "child", "creationTimestamp": "2026-01-01"}
    child = {"metadata": metadata, "spec": {"parent": "top", **gpus(4)}}
    request = {"uid": "1", "kind": {"kind": "NamespaceQueue"}, "operation": "CREATE"}
    request |= {"namespace": team.name, "object": child, "userInfo": {"username": "pat"}}
    async with ClusterCache.open(site.admin, site.settings) as cache:
        webhook = NamespaceQueues(cache)
        await cache.queue_tree.synced()
        busy = webhook._busy

        async def parent_arrives(namespace):
            await team.create("top", parent)
            await eventually(lambda: "top" in cache.queue_tree.requests.get(namespace, ()))
            return await busy(namespace)

        if parent_is == "seen midway":
            monkeypatch.setattr(webhook, "_busy", parent_arrives)
        else:
            cache.queue_tree.namespace_queues.listeners.all.clear()
        if parent_is == "unseen":
            await team.create("top", parent)
        elif parent_is == "enlarged":
            await team.edit("top", **gpus(8))
        answer = await webhook.check(msgspec.convert(request, Review))
    assert answer.refusal.partition(":")[0] == ("ParentNotFound" if parent_is == "absent" else "")
