"""Why pods ended and who submitted them. Admission runs apart from the collector."""

import asyncio
import csv
import time
from dataclasses import dataclass
from datetime import datetime

import pytest

from queueledger.collector.authors import POLICY_DELAY_SECONDS, Authors
from queueledger.collector.owners import OWNED_KINDS, TOP_KINDS
from queueledger.collector.submissions import Submission
from queueledger.domain.authors import SUBMITTED_BY
from queueledger.installation.manifest_files import manifests
from queueledger.kube.resources import (
    CLUSTER_ROLES,
    NAMESPACES,
    NODES,
    POD_GROUPS,
    PODS,
    POLICIES,
    Resource,
)
from queueledger.sandbox.stand_ins import StandInKubelet, StandInQueueController, pod_collector
from queueledger.sandbox.stand_ins.kubelet import EXIT_CODE, RUN_SECONDS
from tests.support.objects import (
    GPU,
    ROLE_BINDINGS,
    create_namespace,
    owned_by,
    pod,
    token_of,
    unique,
)
from tests.support.queues import Site, refusal
from tests.support.service import Service
from tests.support.waiting import eventually

ALICE, MALLORY = "alice@example.com", "mallory"
OPERATOR, NOTEBOOK = "system:serviceaccount:ops:operator", "system:serviceaccount:ops:notebook"
CRON_JOBS = Resource("batch/v1", "CronJob", "cronjobs")
BATCH_JOBS = Resource("batch/v1", "Job", "jobs")
OPTED_IN = {"queueledger.io/record-users": "true"}
POD_UID = "Impersonate-Extra-authentication.kubernetes.io%2Fpod-uid"
FORGED = "queueledger sets the annotation"


@dataclass
class Team:
    site: Site
    service: Service
    name: str

    async def send(self, user, method, resource, name="", body=None, subresource=""):
        headers = {"Impersonate-User": user}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        elif method == "POST":
            body = {"apiVersion": resource.api_version, "kind": resource.kind, **body}
        path = resource.path(self.name, name, subresource)
        return await self.site.admin.request(method, path, body, headers=headers)

    async def pod(self, user, name, owner=None, annotations=None, **options):
        body = pod(self.name, name, {GPU: "1"}, **options)
        body["metadata"] |= owned_by(owner) if owner else {}
        body["metadata"]["annotations"] |= annotations or {}
        return await self.send(user, "POST", PODS, body=body)

    async def job(self, user, name, owner=None, annotations=None, resource=BATCH_JOBS):
        containers = [{"name": "main", "image": "none"}]
        spec = {"template": {"spec": {"containers": containers, "restartPolicy": "Never"}}}
        if resource is CRON_JOBS:
            spec = {"schedule": "@daily", "jobTemplate": {"spec": spec}}
        metadata = {"name": name, "annotations": annotations or {}}
        body = {"metadata": metadata | (owned_by(owner) if owner else {}), "spec": spec}
        return await self.send(user, "POST", resource, body=body)

    async def annotate(self, user, resource, name, value, subresource=""):
        body = {"metadata": {"annotations": {SUBMITTED_BY: value}}}
        return await self.send(user, "PATCH", resource, name, body, subresource)

    async def shows(self, field, expected):
        async def found():
            rows = (await self.service.get("usage/pods", namespace=self.name))["rows"]
            return {row["pod"]: row[field] for row in rows}

        await eventually(found, expected)

    async def running(self):
        """Wait until each pod has held its resources for a second."""

        async def phases():
            return {each["status"]["phase"] for each in await self.site.admin.list(PODS, self.name)}

        await eventually(phases, {"Running"})
        await asyncio.sleep(1)


def claim(kind, user=ALICE, age=0):
    return {SUBMITTED_BY: f"{kind} {int(time.time()) - age} {user}"}


def stamp_of(obj):
    return obj["metadata"].get("annotations", {}).get(SUBMITTED_BY)


@pytest.fixture(scope="module")
async def running(new_api_server, tmp_path_factory):
    async with (
        new_api_server() as server,
        Site(server, tmp_path_factory.mktemp("ends")) as site,
        StandInQueueController(site.admin),
        StandInKubelet(site.admin),
    ):
        trusted_from = time.monotonic() + POLICY_DELAY_SECONDS
        async with site.service(roles=["collector", "api"]) as service:
            await site.start_roles()
            own = ["pods", "pods/eviction", "pods/status", "jobs", "cronjobs", "podgroups"]
            for name, kinds in (("person", own), ("operator", [*own, "*/status"])):
                rule = {"apiGroups": ["*"], "resources": kinds, "verbs": ["*"]}
                body = {"metadata": {"name": name}, "rules": [rule]}
                await site.admin.create(CLUSTER_ROLES, body)
            await asyncio.sleep(trusted_from - time.monotonic())
            yield site, service


async def new_team(site, service, labels):
    team = Team(site, service, unique("team"))
    await site.admin.create(NAMESPACES, {"metadata": {"name": team.name, "labels": labels}})
    for role, users in (("person", [ALICE, MALLORY, NOTEBOOK]), ("operator", [OPERATOR])):
        binding = {
            "metadata": {"name": role, "namespace": team.name},
            "roleRef": {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": user} for user in users],
        }
        await site.admin.create(ROLE_BINDINGS, binding)
    await eventually(lambda: refusal(team.send(OPERATOR, "GET", PODS)), "")
    return team


@pytest.fixture
async def team(running):
    return await new_team(*running, OPTED_IN)


def test_every_kind_that_the_collector_reads_is_named_and_guarded():
    found = {each["metadata"]["name"]: each for each in reversed(manifests("authors"))}
    policy = found["queueledger-submitted-by"]["spec"]["matchConstraints"]["resourceRules"]
    webhooks = found["submitters.queueledger.io"]["webhooks"]
    tables = (*OWNED_KINDS.items(), *TOP_KINDS.items(), (POD_GROUPS.group, [POD_GROUPS.kind]))
    read = {(group, f"{kind.lower()}s") for group, kinds in tables for kind in kinds}
    for rules in (policy, *(each["rules"] for each in webhooks)):
        rules = [rule for rule in rules if rule["operations"] == ["CREATE", "UPDATE"]]
        assert read <= {(g, r) for e in rules for g in e["apiGroups"] for r in e["resources"]}


async def test_each_way_for_a_pod_to_end(team, monkeypatch):
    monkeypatch.setattr(pod_collector, "QUARANTINE_SECONDS", 0)
    admin, service, node = team.site.admin, team.service, unique("node")
    await admin.create(NODES, {"metadata": {"name": node}})
    group = {"metadata": {"name": "gang"}, "spec": {"minMember": 1, "queue": "default"}}
    await team.send(ALICE, "POST", POD_GROUPS, body=group)
    await team.pod(ALICE, "evicted", group="gang")
    await team.pod(ALICE, "node-lost", node=node)
    for name in ("deleted", "forced", "completed", "failed", "running"):
        await team.pod(ALICE, name)
    await team.running()

    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "evicted"}}
    await team.send(MALLORY, "POST", PODS, "evicted", eviction, "eviction")
    await admin.delete(PODS, "deleted", team.name)
    await admin.delete(PODS, "forced", team.name, gracePeriodSeconds=0)
    await admin.delete(NODES, node)
    for name, code in (("completed", "0"), ("failed", "1")):
        change = {"metadata": {"annotations": {RUN_SECONDS: "1", EXIT_CODE: code}}}
        await admin.patch(PODS, name, change, namespace=team.name)
    reasons = {name: name for name in ("evicted", "node-lost", "deleted", "completed", "failed")}
    reasons |= {"forced": "deleted", "running": "(running)"}
    await team.shows("end_reason", reasons)
    await admin.delete(PODS, "completed", team.name)
    await service.caught_up()

    usage = await service.cli_json("usage", "-n", team.name, "--by", "end-reason,user")
    rows = {(row["end_reason"], row["user"]) for row in usage["rows"] if row["usage"][GPU]}
    assert rows == {(reason, ALICE) for reason in reasons.values()}
    flags = "-n", team.name, "--end-reason", "evicted", "-o", "csv"
    _, sheet, _ = await service.cli("usage", "--pods", *flags)
    [run] = csv.DictReader(sheet.removeprefix("\ufeff").splitlines())
    length = datetime.fromisoformat(run["ended"]) - datetime.fromisoformat(run["started"])
    assert length.seconds == int(run["seconds"]) > 0
    said = f"evicted at {run['ended']}, after running {length.seconds} s"
    assert said in (await service.cli("history", f"pod/{team.name}/evicted"))[1]
    assert said in str((await service.get("history", object=f"job/{team.name}/gang"))["stopped"])
    assert said in (await service.cli("why", f"{team.name}/gang"))[1]
    query = {"podgroup": "evicted", "namespace": team.name}
    assert said in (await service.request("GET", "/api/v1/why", params=query)).text
    past = {"known-at": usage["complete_through"], "by": "end-reason"}
    known = await service.get("usage", namespace=team.name, **past)
    assert {row["end_reason"] for row in known["rows"]} == set(reasons.values())
    reserved = await service.get("history", object=f"podgroup/{team.name}/gang")
    fields = reserved["objects"][0]["changes"][0]["fields"]
    assert {"field": "user", "before": None, "after": ALICE} in fields


async def test_a_controllers_pod_is_its_top_owners_submitters(team):
    nightly = await team.job(ALICE, "nightly", resource=CRON_JOBS)
    # Some controllers copy their object's annotations.
    job = await team.job(OPERATOR, "run", nightly, nightly["metadata"]["annotations"])
    made = await team.pod(OPERATOR, "made", job)
    assert stamp_of(made) is None
    await team.pod(OPERATOR, "forged-template", await team.job(MALLORY, "own"), claim("Pod"))
    await team.pod(MALLORY, "forged", annotations=claim("Pod"))
    await team.pod(MALLORY, "false-owner", job)
    await team.pod(NOTEBOOK, "false-owner-by-an-account", job)
    await team.pod(OPERATOR, "under-a-false-owner", await team.job(MALLORY, "stray", nightly))

    driver, body = await team.pod(ALICE, "driver"), pod(team.name, "executor", {GPU: "1"})
    body["metadata"] |= owned_by(driver)
    in_driver = {"Impersonate-User": NOTEBOOK, POD_UID: driver["metadata"]["uid"]}
    await team.site.admin.request("POST", PODS.path(team.name), body, headers=in_driver)

    cron = await team.job(MALLORY, "cron", resource=CRON_JOBS)
    await team.job(OPERATOR, "moved", cron)
    moved = await team.send(MALLORY, "PATCH", BATCH_JOBS, "moved", {"metadata": owned_by(nightly)})
    await team.pod(OPERATOR, "under-a-new-owner", moved)
    for value in (claim("CronJob")[SUBMITTED_BY], None):
        assert stamp_of(await team.annotate(MALLORY, CRON_JOBS, "cron", value)) == stamp_of(cron)

    mallorys = "forged-template", "forged", "false-owner", "under-a-false-owner"
    users = dict.fromkeys((*mallorys, "under-a-new-owner"), MALLORY)
    users |= dict.fromkeys(("made", "driver", "executor"), ALICE)
    await team.shows("user", users | {"false-owner-by-an-account": NOTEBOOK})


async def test_nobody_is_believed_while_admission_is_down(team):
    job, own = await team.job(ALICE, "train"), await team.job(MALLORY, "own")
    async with team.site.admission.stopped():
        await team.pod(OPERATOR, "made", job)
        await team.pod(MALLORY, "plain")
        await team.pod(MALLORY, "copied", annotations=claim("Pod", age=3600))
        await team.pod(MALLORY, "other-kind", annotations=claim("Job"))
        assert FORGED in await refusal(team.pod(MALLORY, "forged", annotations=claim("Pod")))
        assert FORGED in await refusal(team.pod(OPERATOR, "template", own, claim("Pod")))
        assert FORGED in await refusal(team.annotate(MALLORY, BATCH_JOBS, "own", stamp_of(job)))
        edit = team.annotate(OPERATOR, BATCH_JOBS, "own", stamp_of(job), "status")
        assert FORGED in await refusal(edit)
        for user in (ALICE, MALLORY):
            value = claim("Pod", user)[SUBMITTED_BY]
            assert FORGED in await refusal(team.annotate(MALLORY, PODS, "plain", value))
        assert "is down" in await refusal(team.pod(MALLORY, "false-owner", job))
    unknown = dict.fromkeys(("plain", "copied", "other-kind"), "(unknown)")
    await team.shows("user", unknown | {"made": ALICE})


async def test_a_namespace_that_has_not_opted_in_sees_no_change(running):
    team = await new_team(*running, {})
    job = await team.job(ALICE, "train")
    assert stamp_of(job) is None
    await team.pod(MALLORY, "owned", job)
    await team.pod(MALLORY, "copied", annotations=claim("Pod", age=3600))
    assert FORGED in await refusal(team.job(MALLORY, "forged", annotations=claim("Job")))
    await team.shows("user", {"owned": "(unknown)", "copied": "(unknown)"})


async def test_an_object_older_than_the_policy_is_not_believed(running):
    site, _ = running
    policy = await site.admin.get(POLICIES, "queueledger-submitted-by")
    installed = int(datetime.fromisoformat(policy["metadata"]["creationTimestamp"]).timestamp())
    earlier, later = Submission(ALICE, installed), Submission(ALICE, installed + 60)
    authors = Authors(site.admin)
    assert authors.submitter(later) == ""
    await authors.look_up_submitters([earlier, later])
    assert (authors.submitter(earlier), authors.submitter(later)) == ("", ALICE)


async def test_a_tenant_sees_only_its_own_users_and_ends(team):
    await team.pod(ALICE, "secret")
    await team.running()
    await team.site.admin.delete(PODS, "secret", team.name, gracePeriodSeconds=0)
    await team.shows("end_reason", {"secret": "deleted"})
    token = await stranger_token(team.site)
    for path, query in (("usage", {"by": "user,end-reason"}), ("usage/pods", {"user": ALICE})):
        assert (await team.service.get(path, **query))["rows"]
        assert (await team.service.get(path, token=token, **query))["rows"] == []
    query = {"podgroup": "secret", "namespace": team.name}
    answer = await team.service.request("GET", "/api/v1/why", token=token, params=query)
    assert answer.status_code == 403
    answer = await team.service.request("GET", "/api/v1/usage", params={"end-reason": "lost"})
    assert "end-reason: 'lost' is not one of completed, failed" in answer.json()["detail"]


async def stranger_token(site):
    name = unique("stranger")
    await create_namespace(site.admin, name)
    token = await token_of(site.admin, name)
    role = {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": "queueledger-view"}
    subject = {"kind": "ServiceAccount", "namespace": "default", "name": name}
    body = {"metadata": {"name": name, "namespace": name}, "roleRef": role, "subjects": [subject]}
    await site.admin.create(ROLE_BINDINGS, body)
    return token
