"""Whatever a tenant writes as an owner, recording goes on."""

import pytest

from queueledger.collector.metadata import Metadata, Owner
from queueledger.collector.owners import OWNED_KINDS, Owners
from queueledger.installation.manifest_files import manifests
from queueledger.kube.resources import PODS
from tests.support.objects import create_namespace, owned_by, pod, unique


async def workload(cluster, namespace, *owner):
    metadata = Metadata("p", "u", "1", None, namespace, owner_references=[Owner(*owner, True)])
    owners = Owners(cluster)
    await owners.look_up([metadata])
    return owners.workload_of(metadata)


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
