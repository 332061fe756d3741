"""Whatever a tenant writes as an owner, recording goes on."""

import tracemalloc

import pytest

from queueledger.collector import nodes, owners
from queueledger.collector.metadata import Metadata, Owner
from queueledger.collector.owners import OWNED_KINDS, Owners
from queueledger.installation.manifest_files import manifests
from queueledger.kube.client import ApiError
from queueledger.kube.resources import PODS
from tests.support.objects import create_namespace, owned_by, pod, unique


async def workload(cluster, namespace, *owner):
    metadata = Metadata("p", "u", "1", None, namespace, owner_references=[Owner(*owner, True)])
    found = Owners(cluster)
    await found.look_up([metadata])
    return found.workload_of(metadata)


def test_the_collector_may_read_every_kind_that_it_follows_upward():
    [role] = [r for r in manifests("roles") if r["metadata"]["name"] == "queueledger-collector"]
    readable = {
        (group, resource)
        for rule in role["rules"]
        if "get" in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }
    assert {(g, f"{k.lower()}s") for g, kinds in OWNED_KINDS.items() for k in kinds} <= readable


@pytest.mark.parametrize(
    ("name", "api_version", "kind"),
    [
        ("gone", "batch/v1", "Job"),
        ("..", "batch/v1", "Job"),
        ("a/b?watch=1", "batch/v1", "Job"),
        ("x", "batch/v9", "Job"),
        ("x", "ray.io/v1", "RayCluster"),
        ("x", "v1", "Secret"),
    ],
)
async def test_an_owner_that_cannot_be_read_is_the_workload(cluster, name, api_version, kind):
    assert await workload(cluster, "default", name, api_version, kind, "uid") == f"{kind}/{name}"


async def test_a_cycle_ends_and_a_namesake_is_not_the_owner(cluster):
    namespace = await create_namespace(cluster, unique("ns"))
    first = await cluster.create(PODS, pod(namespace, "first", {}))
    body = pod(namespace, "second", {})
    body["metadata"] |= owned_by(first)
    second = await cluster.create(PODS, body)
    owner = "second", "v1", "Pod"
    assert await workload(cluster, namespace, *owner, second["metadata"]["uid"]) == "Pod/first"
    assert await workload(cluster, namespace, *owner, "an-earlier-one") == "Pod/second"
    await cluster.patch(PODS, "first", {"metadata": owned_by(second)}, namespace=namespace)
    assert await workload(cluster, namespace, *owner, second["metadata"]["uid"]) == "Pod/second"


class Failing:
    """An API server that answers its first requests with an error."""

    def __init__(self, cluster, status, times):
        self.cluster, self.status, self.times, self.requests = cluster, status, times, 0

    async def open(self, *arguments, **options):
        self.requests += 1
        if self.requests <= self.times:
            raise ApiError(self.status, "no")
        return await self.cluster.open(*arguments, **options)

    async def get(self, *_):
        self.requests += 1


def owned(namespace, name, uid):
    owner = Owner(name, "v1", "Pod", uid, True)
    return Metadata("p", "u", "1", None, namespace, owner_references=[owner])


@pytest.mark.parametrize(("seconds", "top"), [(60, "Pod/second"), (0, "Pod/first")])
async def test_a_failed_request_is_repeated_but_not_at_once(cluster, monkeypatch, seconds, top):
    monkeypatch.setattr(owners, "_RETRY_SECONDS", seconds)
    namespace = await create_namespace(cluster, unique("ns"))
    body = pod(namespace, "second", {})
    body["metadata"] |= owned_by(await cluster.create(PODS, pod(namespace, "first", {})))
    metadata = owned(namespace, "second", (await cluster.create(PODS, body))["metadata"]["uid"])
    found = Owners(Failing(cluster, 503, 1))
    for _ in range(2):
        await found.look_up([metadata])
    assert found.workload_of(metadata) == top


async def test_huge_references_are_neither_kept_nor_sent():
    server = Failing(None, 404, 1000)
    found = Owners(server)
    await found.look_up([owned("ns", "a" * 2**20, "uid")])
    assert server.requests == 0
    tracemalloc.start()
    for number in range(20):
        await found.look_up([owned("ns", "a", str(number).ljust(2**20))])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 5 * 2**20


async def test_only_the_latest_names_of_absent_nodes_are_kept(monkeypatch):
    monkeypatch.setattr(nodes, "_MAX_ABSENT", 2)
    server = Failing(None, 404, 0)
    known = nodes.Nodes(server, "label")
    for name in "abccba":
        await known.look_up([name])
    assert server.requests == 4
