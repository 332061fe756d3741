from queueledger.kube.resources import POD_GROUPS, PODS
from queueledger.kube.workloads import queues_in_use
from tests.support.objects import create_namespace, pod, set_pod_status, unique


async def test_a_completed_pod_groups_pods_are_read_without_their_specs(cluster, monkeypatch):
    namespace, pod_lists = unique("team"), []
    mirror, send = f"nq.{namespace}.main", cluster.open
    await create_namespace(cluster, namespace)
    group = {
        "metadata": {"namespace": namespace, "name": "sweep"},
        "spec": {"queue": mirror, "minMember": 1},
        "status": {"phase": "Completed"},
    }
    await cluster.create(POD_GROUPS, group)
    for name in ("sweep", "other"):
        await cluster.create(PODS, pod(namespace, name, {}, group=name, node=""))

    async def noting(method, path, *arguments, **options):
        if path == PODS.path(namespace):
            pod_lists.append(str(options.get("headers")))
        return await send(method, path, *arguments, **options)

    monkeypatch.setattr(cluster, "open", noting)
    assert await queues_in_use(cluster, namespace) == {mirror}
    await set_pod_status(cluster, namespace, "sweep", {"phase": "Succeeded"})
    assert await queues_in_use(cluster, namespace) == set()
    assert ["PartialObjectMetadataList" in each for each in pod_lists] == [True, True]
