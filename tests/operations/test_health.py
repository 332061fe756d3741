"""What the probes and metrics say while a part can do nothing, and the API's own process."""

import time
from collections import Counter

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from queueledger.domain.instants import instant_text
from queueledger.embedded.process import free_port
from queueledger.kube.resources import LEASES, Resource
from tests.support.objects import GPU, create_group, create_namespace, run_pod, token_of, unique
from tests.support.service import Service
from tests.support.waiting import eventually

_RBAC = "rbac.authorization.k8s.io/v1"
CLUSTER_ROLES = Resource(_RBAC, "ClusterRole", "clusterroles")
CLUSTER_ROLE_BINDINGS = Resource(_RBAC, "ClusterRoleBinding", "clusterrolebindings")
_VERBS = {"get", "list", "watch", "create", "update", "patch", "delete"}


async def failing(service):
    """The parts that /readyz lists, once the metric behind the alert says the same."""
    ready = await service.request("GET", "/readyz")
    waiting = set(ready.json()["waiting_for"])
    assert ready.is_success == (not waiting)
    samples = await samples_of(service)
    down = {s.labels["part"] for s in samples if s.name.endswith("_part_working") and not s.value}
    return waiting if waiting == down else None


async def samples_of(service):
    answer = await service.request("GET", "/metrics")
    text = answer.text if answer.is_success else ""
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


@pytest.mark.parametrize(
    ("role", "verb", "resource", "parts"),
    [
        ("collector", "watch", "pods", {"collector", "permissions"}),
        ("collector", "update", "leases", {"permissions"}),
        ("reconciler", "list", "podgroups", {"watches", "queues", "permissions"}),
        ("reconciler", "patch", "namespaceusages", {"permissions"}),
    ],
)
async def test_a_missing_rbac_rule_fails_readiness_until_it_is_added(
    server, admin, tmp_path, database_url, role, verb, resource, parts
):
    name = unique("limited")
    others = {"pods", "leases", "podgroups", "namespaceusages"} - {resource}
    others |= {"namespaces", "nodes", "configmaps", "events", "resourceclaims", "jobs", "queues"}
    others |= {"customresourcedefinitions", "validatingadmissionpolicybindings"}
    others |= {"validatingadmissionpolicies", "namespacequeues", "queuetrees", "queuegrants"}
    others |= {"ratecards", "budgets", "adjustments", "resourceslices"}
    rules = [
        {"apiGroups": ["*"], "resources": ["*"], "verbs": sorted(_VERBS - {verb})},
        {"apiGroups": ["*"], "resources": sorted(others), "verbs": [verb]},
    ]
    await admin.create(CLUSTER_ROLES, {"metadata": {"name": name}, "rules": rules})
    binding = {
        "metadata": {"name": name},
        "roleRef": {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
    }
    await admin.create(CLUSTER_ROLE_BINDINGS, binding)
    await create_group(admin, await create_namespace(admin, name), "group")
    service = Service(server, tmp_path, roles=[role], database_url=database_url)
    kubeconfig = server.write_kubeconfig(tmp_path / "kubeconfig", await token_of(admin, name))
    service.env["KUBECONFIG"] = str(kubeconfig)

    async def shows_it():
        return parts <= (await failing(service) or set())

    await service.start("/healthz")
    try:
        await eventually(shows_it)
        assert f'cannot {verb} resource "{resource}"' in service.log.read_text()
        rules[1]["resources"].append(resource)
        await admin.patch(CLUSTER_ROLES, name, {"rules": rules})
        await eventually(lambda: failing(service), set())
        writes = [
            s for s in await samples_of(service) if s.name.endswith("kubernetes_writes_total")
        ]
        assert [s.value for s in writes if s.labels == {"resource": "leases", "code": "201"}]
    finally:
        await service.stop()


def api_process(service):
    children = psutil.Process(service.process.pid).children()
    [child] = [each for each in children if "api_role" in " ".join(each.cmdline())]
    return child


async def series_of_both_processes(service):
    """None if the API's process was too slow for this scrape."""
    series = Counter((s.name, *sorted(s.labels.items())) for s in await samples_of(service))
    return series if ("process_resident_memory_bytes", ("process", "api")) in series else None


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def waiting_for(service):
    return (await service.request("GET", "/readyz")).json()["waiting_for"]


async def test_recording_goes_on_while_the_api_is_frozen_or_killed(
    server, admin, tmp_path, database_url
):
    namespace, private = await create_namespace(admin, unique("team")), free_port()
    settings = {"database_url": database_url, "namespace": namespace, "metrics_port": private}
    async with Service(server, tmp_path, **settings) as service:
        series = await eventually(lambda: series_of_both_processes(service))
        assert set(series.values()) == {1}
        assert ("process_resident_memory_bytes",) in series
        probes = Service(server, tmp_path)
        probes.url = f"http://127.0.0.1:{private}"

        async def lease():
            return (await admin.get(LEASES, "queueledger-collector", namespace))["spec"]

        frozen, before, began = api_process(service), await lease(), int(time.time()) - 20
        frozen.suspend()
        try:
            await run_pod(admin, namespace, "pod", {GPU: "2"}, began, began + 10)
            await eventually(lambda: waiting_for(probes), ["api"])
            assert await probes.answers("/readyz?part=admission")
        finally:
            frozen.kill()
        await eventually(lambda: service.answers("/readyz"))
        await service.caught_up()
        after = await lease()
        assert after["renewTime"] > before["renewTime"]
        assert after["acquireTime"] == before["acquireTime"]
        window = {"from_": instant_text(began), "to": instant_text(began + 10)}
        [row] = (await service.get("usage", namespace=namespace, **window))["rows"]
        assert row["usage"] == {GPU: "20"}
        restarted, main = api_process(service), psutil.Process(service.process.pid)
        main.suspend()
        try:
            assert await waiting_for(service) == ["main process"]
        finally:
            await service.kill()
        await eventually(lambda: has_ended(restarted))
