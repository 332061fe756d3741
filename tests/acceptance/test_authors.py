"""Who `history` names, when several people use kubectl. Admission runs apart from the collector."""

import asyncio
import json
from dataclasses import dataclass

import httpx
import pytest

from queueledger.admission import deleted_by
from queueledger.domain.authors import CHANGED_BY, DELETED_BY
from queueledger.embedded.programs import find
from queueledger.installation.manifest_files import resource_of
from queueledger.installation.tenant_label_policies import tenant_label_policies
from queueledger.installation.uninstall import uninstall
from queueledger.kube.resources import (
    ADJUSTMENTS,
    BUDGETS,
    CLUSTER_ROLES,
    NAMESPACE_QUEUES,
    NAMESPACES,
    POLICIES,
    POLICY_BINDINGS,
    QUEUES,
    RATE_CARDS,
)
from queueledger.sandbox.programs import KUBECTL
from queueledger.sandbox.stand_ins import StandInQueueController
from tests.support.money import card_spec, rate
from tests.support.objects import GPU, create_namespace, unique
from tests.support.queues import CLUSTER_BINDINGS, Site, gpus, refusal
from tests.support.service import Service
from tests.support.waiting import eventually

TENANT = "queueledger.io/tenant"
ALICE, BOB, CAROL = "alice@example.com", "bob", "carol"
MUTATING_POLICIES = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
NQ = NAMESPACE_QUEUES


@dataclass
class Rig:
    site: Site
    service: Service
    parent: str

    async def kubectl(self, user, *arguments, body=None, check=True):
        """Its output, and its errors."""
        options = [f"--kubeconfig={self.site.server.kubeconfig}", f"--as={user}"]
        options.append(f"--cache-dir={self.site.folder / 'kubectl'}")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        given = ["-f", "-"] if body else []
        child = await asyncio.create_subprocess_exec(
            await find(KUBECTL), *options, *arguments, *given, **pipes
        )
        text = b"".join(await child.communicate(json.dumps(body).encode())).decode()
        assert (child.returncode == 0) == check, text
        return text

    async def request(self, user, method, resource, name="", namespace="", body=None, **params):
        headers = {"Impersonate-User": user}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        path = resource.path(namespace, name, params.pop("subresource", ""))
        return await self.site.admin.request(method, path, body, params=params, headers=headers)

    async def queue(self):
        """The manifest of a NamespaceQueue in a new namespace, and that namespace."""
        space = unique("team")
        await create_namespace(self.site.admin, space)
        spec = {"parent": self.parent, **gpus(8, 2)}
        return manifest(NQ, "team", spec, namespace=space), space

    async def authors(self, subject, *fields):
        """Of each creation, removal, and change to a field with one of these prefixes."""
        response = await self.service.request("GET", "/api/v1/history", params={"object": subject})
        return [
            (change["action"], change["author"])
            for found in response.json().get("objects", ())
            for change in found["changes"]
            if change["action"] != "changed"
            or any(each["field"].startswith(fields) for each in change["fields"])
        ]

    async def shows(self, subject, fields, *expected):
        await eventually(lambda: self.authors(subject, *fields), list(expected))

    async def annotations(self, resource, name, namespace=""):
        found = await self.site.admin.get(resource, name, namespace)
        return found["metadata"].get("annotations", {})


def manifest(resource, name, spec=None, **metadata):
    typed = {"apiVersion": resource.api_version, "kind": resource.kind}
    return {**typed, "metadata": {"name": name, **metadata}, **({"spec": spec} if spec else {})}


def annotated(key, value):
    return {"metadata": {"annotations": {key: value}}}


def budget(name, hours=10):
    return manifest(BUDGETS, name, {"tenant": "default", "limits": {"hours": {GPU: hours}}})


async def allow_users(admin):
    """They may write every kind here, but have no other rights of an administrator."""
    kinds = (NQ, QUEUES, NAMESPACES, RATE_CARDS, BUDGETS, ADJUSTMENTS)
    rules = [
        {"apiGroups": [kind.group], "resources": [kind.plural], "verbs": ["*"]} for kind in kinds
    ]
    rules.append({"apiGroups": [""], "resources": ["namespaces/status"], "verbs": ["*"]})
    await admin.create(CLUSTER_ROLES, {"metadata": {"name": "people"}, "rules": rules})
    binding = {
        "metadata": {"name": "people"},
        "roleRef": {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": "people"},
        "subjects": [{"kind": "User", "name": user} for user in (ALICE, BOB, CAROL)],
    }
    await admin.create(CLUSTER_BINDINGS, binding)


async def refuse_carol(admin):
    """A policy of the cluster's own, which runs after queueledger's webhooks."""
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["*"]}
    check = {"expression": f"request.userInfo.username != '{CAROL}'", "message": "not carol"}
    metadata = {"name": "not-carol"}
    spec = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    await admin.create(POLICIES, {"metadata": metadata, "spec": spec})
    spec = {"policyName": "not-carol", "validationActions": ["Deny"]}
    await admin.create(POLICY_BINDINGS, {"metadata": metadata, "spec": spec})


@pytest.fixture(scope="module")
async def rig(new_api_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("authors")
    async with (
        new_api_server(flags=MUTATING_POLICIES) as server,
        Site(server, folder) as site,
        StandInQueueController(site.admin),
        site.service(roles=["collector", "api"]) as service,
    ):
        await allow_users(site.admin)
        await refuse_carol(site.admin)
        await site.start_roles()
        rig = Rig(site, service, await site.parent(**gpus(64, 32)))
        probe = manifest(NAMESPACES, "probe", labels={TENANT: "probe"})

        async def is_in_force():
            dry_run = rig.request(CAROL, "POST", NAMESPACES, body=probe, dryRun="All")
            return "not carol" in await refusal(dry_run)

        await eventually(is_in_force)
        await service.caught_up()
        yield rig


async def test_each_write_to_a_namespace_queue_names_its_user(rig):
    queue, space = await rig.queue()
    await rig.kubectl(ALICE, "apply", body=queue)
    subject = f"nq/{space}/team"
    await rig.shows(subject, ["granted"], ("created", ALICE), ("changed", "unknown"))
    removal = json.dumps({"spec": {"capability": None}})
    await rig.kubectl(BOB, "-n", space, "patch", "nq/team", "--type=merge", "-p", removal)
    queue["spec"] |= gpus(6, 2)
    await rig.kubectl(ALICE, "apply", "--server-side", f"--field-manager={BOB}", body=queue)
    forged = {"spec": gpus(5), **annotated(CHANGED_BY, f"{ALICE}@1")}
    await rig.request(BOB, "PATCH", NQ, "team", space, forged)
    await rig.request(ALICE, "PATCH", NQ, "team", space, {"spec": gpus(4)}, dryRun="All")
    await rig.request(ALICE, "DELETE", NQ, "team", space, dryRun="All")
    assert DELETED_BY not in await rig.annotations(NQ, "team", space)
    await rig.kubectl(BOB, "-n", space, "delete", "nq/team")
    await rig.shows(
        subject,
        ["capability", "deletionAt"],
        ("created", ALICE),
        *(("changed", user) for user in (BOB, ALICE, BOB, BOB)),
        ("removed", BOB),
    )
    _, printed, _ = await rig.service.cli("history", subject)
    [line] = [each for each in printed.splitlines() if f"- capability.{GPU}: 8" in each]
    assert line.split()[2] == BOB
    session = await rig.service.request("POST", "/console/session")
    async with httpx.AsyncClient(cookies=session.cookies, trust_env=False) as browser:
        page = await browser.get(f"{rig.service.url}/console/changes", params={"object": subject})
    assert all(text in page.text for text in (f"by {ALICE}", f"by {BOB}", "author unknown"))


async def test_applying_a_manifest_again_changes_nothing(rig):
    queue, space = await rig.queue()
    for body in queue, manifest(NAMESPACES, unique("gitops"), labels={TENANT: "gitops"}):
        await rig.kubectl(ALICE, "apply", "--server-side", body=body)
        assert await rig.kubectl(BOB, "diff", "--server-side", body=body) == ""
    await rig.request(BOB, "PATCH", NQ, "team", space, annotated(CHANGED_BY, None))
    assert (await rig.annotations(NQ, "team", space))[CHANGED_BY] == f"{ALICE}@0"


async def test_prices_and_budgets_name_who_wrote_and_who_deleted(rig):
    credit = {"tenant": "default", "month": "2026-03", "amount": "-1", "reason": "goodwill"}
    for resource, body in {
        RATE_CARDS: manifest(RATE_CARDS, "money", card_spec(rate(), valid_from=4_000_000_000)),
        ADJUSTMENTS: manifest(ADJUSTMENTS, "money", credit),
        BUDGETS: budget("money"),
    }.items():
        await rig.request(ALICE, "POST", resource, body=body, fieldManager=CAROL)
    await rig.request(BOB, "PATCH", BUDGETS, "money", body=budget("money", 20))
    await rig.kubectl(BOB, "delete", "ratecard/money", "adjustment/money")
    await rig.request(ALICE, "DELETE", BUDGETS, fieldSelector="metadata.name=money")
    for kind in "ratecard", "adjustment":
        await rig.shows(f"{kind}/money", ["spec"], ("created", ALICE), ("removed", BOB))
    expected = ("created", ALICE), ("changed", BOB), ("removed", ALICE)
    await rig.shows("budget/money", ["spec"], *expected)


async def test_a_refused_request_names_nobody(rig):
    queue, space = await rig.queue()
    await rig.request(ALICE, "POST", NQ, namespace=space, body=queue)
    edit = rig.request(CAROL, "PATCH", NQ, "team", space, {"spec": gpus(3)})
    assert "not carol" in await refusal(edit)
    for name in "up", "down":
        await rig.request(ALICE, "POST", BUDGETS, body=budget(name))
        assert "not carol" in await refusal(rig.request(CAROL, "DELETE", BUDGETS, name))
    await rig.request(BOB, "DELETE", BUDGETS, "up")
    async with rig.site.admission.stopped():
        await rig.request(BOB, "DELETE", BUDGETS, "down")
        await rig.request(BOB, "PATCH", NQ, "team", space, {"spec": gpus(3)})
    await rig.shows("budget/up", [], ("created", ALICE), ("removed", BOB))
    await rig.shows("budget/down", [], ("created", ALICE), ("removed", "unknown"))
    await rig.shows(f"nq/{space}/team", ["capability"], ("created", ALICE), ("changed", "unknown"))


async def test_only_the_mark_of_a_refused_deletion_is_removed(rig, monkeypatch):
    monkeypatch.setattr(deleted_by, "UNMARK_SECONDS", 1)
    held = budget("held")
    held["metadata"]["finalizers"] = ["example.com/hold"]
    for body in held, budget("kept"):
        await rig.request(ALICE, "POST", BUDGETS, body=body)
    await rig.request(BOB, "DELETE", BUDGETS, "held")
    await rig.request(ALICE, "DELETE", BUDGETS, "held")
    assert "not carol" in await refusal(rig.request(CAROL, "DELETE", BUDGETS, "kept"))

    async def is_unmarked():
        return DELETED_BY not in await rig.annotations(BUDGETS, "kept")

    await eventually(is_unmarked)
    await rig.request(ALICE, "PATCH", BUDGETS, "held", body={"metadata": {"finalizers": None}})
    await rig.shows("budget/held", [], ("created", ALICE), ("removed", BOB))


async def test_a_deletion_of_one_version_succeeds(rig):
    await rig.request(ALICE, "POST", BUDGETS, body=budget("exact"))
    version = (await rig.site.admin.get(BUDGETS, "exact"))["metadata"]["resourceVersion"]
    options = {"preconditions": {"resourceVersion": version}}
    await rig.request(BOB, "DELETE", BUDGETS, "exact", body=options)
    await rig.shows("budget/exact", [], ("created", ALICE), ("removed", "unknown"))


async def test_nothing_is_forged_or_carried_over_while_admission_is_down(rig):
    queue, space = await rig.queue()
    await rig.request(ALICE, "POST", NQ, namespace=space, body=queue)
    await rig.shows(f"nq/{space}/team", ["granted"], ("created", ALICE), ("changed", "unknown"))
    async with rig.site.admission.stopped():
        edited = await rig.request(BOB, "PATCH", NQ, "team", space, {"spec": gpus(7)})
        version = edited["metadata"]["resourceVersion"]
        for key, value in (CHANGED_BY, f"{ALICE}@{version}"), (DELETED_BY, ALICE):
            forged = rig.request(BOB, "PATCH", NQ, "team", space, annotated(key, value))
            assert f"queueledger sets the annotation {key}" in await refusal(forged)
        # As if admission had crashed just after a refused deletion.
        await rig.site.admin.patch(NQ, "team", annotated(DELETED_BY, CAROL), namespace=space)
        deletion = rig.request(BOB, "DELETE", NQ, "team", space)
        assert f"an unfinished deletion by {CAROL}" in await refusal(deletion)
        await rig.request(BOB, "DELETE", NAMESPACES, space)

        async def is_deleted():
            return not await refusal(rig.request(BOB, "DELETE", NQ, "team", space))

        await eventually(is_deleted)
    expected = ("created", ALICE), *[("changed", "unknown")] * 2, ("removed", "unknown")
    await rig.shows(f"nq/{space}/team", ["capability", "deletionAt"], *expected)


async def test_a_tenant_label_names_its_user_even_while_admission_is_down(rig):
    name = unique("labelled")
    await rig.kubectl(ALICE, "apply", body=manifest(NAMESPACES, name, labels={TENANT: "one"}))
    async with rig.site.admission.stopped():
        await rig.kubectl(BOB, "label", f"ns/{name}", f"{TENANT}-")
        forged = annotated(CHANGED_BY, f"{BOB}@1")
        forged["metadata"]["labels"] = {TENANT: "two"}
        await rig.request(ALICE, "PATCH", NAMESPACES, name, body=forged)
        relabelled = {"metadata": {"labels": {TENANT: "three"}, "annotations": None}}
        await rig.request(BOB, "PATCH", NAMESPACES, name, body=relabelled, subresource="status")
        await rig.request(ALICE, "DELETE", NAMESPACES, name)
    changes = (("changed", user) for user in (BOB, ALICE, BOB, "unknown"))
    await rig.shows(f"ns/{name}", ["tenant", "deletionAt"], ("created", ALICE), *changes)


async def test_other_namespaces_and_queues_are_never_written(rig):
    for resource, spec in (NAMESPACES, None), (QUEUES, {"parent": "root"}):
        name = unique("plain")
        copied = annotated(CHANGED_BY, f"{BOB}@0")["metadata"] if resource is NAMESPACES else {}
        body = manifest(resource, name, spec, **copied)
        await rig.request(ALICE, "POST", resource, body=body, fieldManager=BOB)
        assert await rig.annotations(resource, name) == {}
        await rig.shows(f"{resource.kind}/{name}", [], ("created", "unknown"))


async def test_uninstall_saves_no_author_and_removes_the_policies(rig, tmp_path):
    admin, backup = rig.site.admin, tmp_path / "queues.yaml"
    queue, space = await rig.queue()
    await rig.request(ALICE, "POST", NQ, namespace=space, body=queue)
    await uninstall(admin, rig.site.settings, backup=backup)
    assert space in backup.read_text()
    assert CHANGED_BY not in backup.read_text()
    policies = await tenant_label_policies(admin)
    found = [await admin.get(resource_of(each), each["metadata"]["name"]) for each in policies]
    assert found == [None] * 4
    assert [each["metadata"]["name"] for each in await admin.list(POLICIES)] == ["not-carol"]
