import base64
import re
from collections import Counter

import pytest
import yaml

from queueledger.doctor.findings import findings_of
from queueledger.doctor.leftovers import leftovers
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.installation.certificates import is_good_for
from queueledger.installation.install import SECRET, install
from queueledger.installation.manifest_files import manifests, resource_of
from queueledger.installation.uninstall import uninstall
from queueledger.kube.crd_mode import Mode
from queueledger.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    CRDS,
    CRON_JOBS,
    JOB_FLOWS,
    JOBS,
    MUTATING_WEBHOOKS,
    NAMESPACE_QUEUES,
    POD_GROUPS,
    PODS,
    POLICIES,
    POLICY_BINDINGS,
    QUEUE_GRANTS,
    QUEUES,
    ROLE_BINDINGS,
    ROLES,
    SECRETS,
    VALIDATING_WEBHOOKS,
)
from tests.support.objects import pod
from tests.support.queues import job, refusal
from tests.support.service import Service
from tests.support.waiting import eventually

_ACCESS = CLUSTER_ROLE_BINDINGS, ROLES, ROLE_BINDINGS
_INSTALLED = (
    *_ACCESS,
    CRDS,
    CLUSTER_ROLES,
    POLICIES,
    POLICY_BINDINGS,
    MUTATING_WEBHOOKS,
    VALIDATING_WEBHOOKS,
)


@pytest.fixture(autouse=True)
async def installed(site):
    """Each test may take the installation apart."""
    if await site.admin.get(MUTATING_WEBHOOKS, "workloads.queueledger.io") is None:
        async with site.admission.stopped(), site.reconciler.stopped():
            await install(site.admin, site.settings, url=site.url)


async def names(site, *resources):
    return [each["metadata"]["name"] for kind in resources for each in await site.admin.list(kind)]


async def test_installing_again_changes_nothing(site):
    async def versions():
        bodies = [each for kind in ("roles", "policies", "webhooks") for each in manifests(kind)]
        stored = [await site.admin.get(resource_of(b), b["metadata"]["name"]) for b in bodies]
        return [each["metadata"].get("generation") for each in stored]

    before = await versions()
    assert await install(site.admin, site.settings, url=site.url) is Mode.MIRROR
    assert await versions() == before


async def test_aks_is_told_to_leave_every_webhook_configuration_alone(site):
    for resource in (MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS):
        found = [each["metadata"]["annotations"] for each in await site.admin.list(resource)]
        assert {each["admissions.enforcer/disabled"] for each in found} == {"true"}


async def test_a_service_gets_its_certificate_in_a_secret(site):
    """Nothing is submitted while the webhooks point at the Service, which does not exist."""
    try:
        await install(site.admin, site.settings, service="hooks")
        secret = await site.admin.get(SECRETS, SECRET, site.settings.namespace)
        certificate = secret["data"]["tls.crt"]
        assert is_good_for(base64.b64decode(certificate), "hooks.queueledger-system.svc")
        await install(site.admin, site.settings, service="hooks")
        configuration = await site.admin.get(MUTATING_WEBHOOKS, "workloads.queueledger.io")
        target = configuration["webhooks"][0]["clientConfig"]
        assert (target["service"]["name"], target["caBundle"]) == ("hooks", certificate)
        assert "url" not in target
    finally:
        await install(site.admin, site.settings, url=site.url)


async def test_install_refuses_what_would_go_wrong(site):
    with pytest.raises(InputError, match="https://host:port"):
        await install(site.admin, site.settings, url="127.0.0.1:8443")
    queue = await site.queue("nq.legacy.jobs")
    with pytest.raises(QueueledgerError, match=r"replace nq\.legacy\.jobs first"):
        await install(site.admin, site.settings, url=site.url)
    await site.admin.delete(QUEUES, queue)


async def test_uninstall_keeps_what_workloads_use_and_leaves_nothing_stuck(site, tmp_path):
    team, parent = await site.tenant(), await site.parent()
    await team.ready("top", parent)
    for name in ("busy", "flow", "idle", "nightly"):
        await team.ready(name, "top")
    # Completed, though a pod still waits.
    await team.submit("namespace/busy", "train")
    await site.admin.create(PODS, pod(team.name, "waits", {}, group="train", node=""))
    done = {"status": {"phase": "Completed"}}
    await site.admin.patch(POD_GROUPS, "train", done, namespace=team.name)
    template = {"spec": job("", "", "namespace/nightly")["spec"]}
    cron = {"schedule": "0 0 * * *", "jobTemplate": template}
    await team.client.create(
        CRON_JOBS, {"metadata": {"namespace": team.name, "name": "cron"}, "spec": cron}
    )
    steps = [{"name": "one"}, {"name": "two", "patch": {"jobSpec": {"queue": "namespace/flow"}}}]
    flow = {"metadata": {"namespace": team.name, "name": "flow"}, "spec": {"flows": steps}}
    await team.client.create(JOB_FLOWS, flow)
    command, backup = Service(site.server, tmp_path), tmp_path / "saved.yaml"

    await site.admin.delete(SECRETS, SECRET, site.settings.namespace)
    everything = (*_INSTALLED, QUEUES, NAMESPACE_QUEUES)
    before = await names(site, *everything)
    _, planned, _ = await command.cli("uninstall", "--dry-run", f"--backup={backup}")
    assert await names(site, *everything) == before
    assert not backup.exists()
    assert "Would save 5 NamespaceQueues" in planned
    before = Counter(await names(site, *_INSTALLED, QUEUES))

    _, out, _ = await command.cli("uninstall", f"--backup={backup}")

    async def deleted():
        return before - Counter(await names(site, *_INSTALLED, QUEUES))

    await eventually(deleted, Counter(re.findall(r"Would delete \w+ (\S+)\.\n", planned)))
    findings = await findings_of(leftovers(site.admin), "")
    assert [each.result for each in findings] == ["warning"]
    assert f'"nq.{team.name}.busy"' in findings[0].detail
    kept = {f"nqp.{team.name}.top", *(f"nq.{team.name}.{n}" for n in ("busy", "flow", "nightly"))}
    assert all(name in out for name in kept)
    assert set(await team.mirrors()) == kept
    assert await site.admin.get(CRDS, NAMESPACE_QUEUES.crd_name) is None
    assert await names(site, MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS) == []
    saved = [each["metadata"]["name"] for each in yaml.safe_load_all(backup.read_text())]
    assert saved == ["top", "busy", "flow", "idle", "nightly"]
    restarted = job(team.name, "again", f"nq.{team.name}.busy")
    await site.admin.create(JOBS, restarted)
    on_parent = job(team.name, "wrong", parent.removeprefix("cluster/"))
    assert "takes no workloads" in await refusal(site.admin.create(JOBS, on_parent))

    for kind in (POD_GROUPS, JOBS, CRON_JOBS, JOB_FLOWS):
        await team.client.request("DELETE", kind.path(team.name))
    assert (await command.cli("uninstall"))[1] == "Uninstalled.\n"
    assert await team.mirrors() == {}
    assert await names(site, POLICIES) == []
    assert await site.admin.get(CLUSTER_ROLES, "queueledger-edit") is None
    assert await findings_of(leftovers(site.admin), "") == []
    assert await site.admin.get(CRDS, QUEUE_GRANTS.crd_name) is None


def volcanos_crd():
    """Ours, without what Volcano's status lacks."""
    (crd,) = [c for c in manifests("crds") if c["metadata"]["name"] == NAMESPACE_QUEUES.crd_name]
    status = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    for field in ("mirror", "granted", "usage"):
        del status["properties"][field]
    return crd


async def test_when_volcano_takes_over_the_mirrors_stay_until_drained(site, tmp_path, caplog):
    team, parent = await site.tenant(), await site.parent()
    mirror = (await team.ready("main", parent))["mirror"]
    group = await team.submit("namespace/main")
    await site.admin.apply(CRDS, volcanos_crd(), manager="volcano")
    await eventually(lambda: "uninstall --mirrors-only" in caplog.text)
    await team.create("later", "main")

    assert await install(site.admin, site.settings, url=site.url) is Mode.NATIVE
    backup = tmp_path / "unused.yaml"
    result = await uninstall(site.admin, site.settings, backup=backup, mirrors_only=True)
    assert result.kept == [mirror]
    await team.withdraw(group)
    assert (await uninstall(site.admin, site.settings, backup=backup)).kept == []
    assert await team.mirrors() == {}
    assert "status" not in await team.get("later")
    assert await team.get("main")
