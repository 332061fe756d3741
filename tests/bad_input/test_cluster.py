"""What a tenant can put into a real API server, and what anyone can send to the webhooks."""

import asyncio
import json
import random
import ssl
import time

import httpx
import pytest

from queueledger.domain.instants import instant_text
from queueledger.installation.certificates import certificate_folder
from queueledger.kube.resources import POD_GROUPS, PODS
from tests.audit.support import new_database
from tests.bad_input.support import ODD_TEXT, spoil
from tests.support.money import card_spec, rate
from tests.support.objects import GPU, pod, pod_status, set_pod_status
from tests.support.queues import QUEUE_ANNOTATION, Site, gpus

WEBHOOKS = ("/resolve", "/default", "/mirrors", "/namespacequeues", "/billing")


@pytest.fixture(scope="module")
async def site(new_api_server, postgres, tmp_path_factory):
    """With the whole service as a process."""
    async with (
        new_api_server() as server,
        Site(server, tmp_path_factory.mktemp("site")) as site,
        new_database(postgres) as database,
        site.service(database_url=database.url) as site.served,
    ):
        yield site


async def test_huge_objects_and_odd_text_are_billed_exactly_and_stored_small(site):
    team, service, start = (await site.tenant()).name, site.served, int(time.time()) - 7200
    odd = f"a\0{ODD_TEXT}"
    owner = {"apiVersion": "v1", "kind": "X", "name": odd * 50, "uid": "1", "controller": True}
    metadata = {"namespace": team, "name": "job", "ownerReferences": [owner]}
    group = {
        "metadata": {**metadata, "annotations": {"volcano.sh/hierarchy": odd * 4000}},
        "spec": {
            "queue": "default",
            "minMember": 1,
            "priorityClassName": "\U0001f4a5" * 320_000,
            "minResources": {odd: "1", "cpu": "-1", "memory": "1e40"},
            "minTaskMember": {odd: 1},
        },
        "status": {"phase": "Running", "conditions": [{"type": odd, "message": odd}]},
    }
    await site.admin.create(POD_GROUPS, group)
    for name, named in ("large", "job"), ("stray", odd * 50):
        body = pod(team, name, {GPU: "2"}, group=named)
        if name == "large":
            body["spec"]["containers"][0]["env"] = [{"name": "SECRET", "value": "s" * 1_500_000}]
        await site.admin.create(PODS, body)
        await set_pod_status(site.admin, team, name, pod_status(start, start + 3600))
    await service.caught_up()

    window = {"from_": instant_text(start), "namespace": team}
    rows = (await service.get("usage", by="pod,queue,job", **window))["rows"]
    assert [(row["pod"], row["queue"], row["usage"]) for row in rows] == [
        ("large", "default", {GPU: "7200"}),
        ("stray", "(none)", {GPU: "7200"}),
    ]
    assert rows[0]["job"] == (odd * 50)[:253].replace("\0", "\ufffd")
    for kind in ("pod", "podgroup"):
        told = json.dumps(await service.get("history", object=kind, namespace=team))
        assert len(told) < 30_000 and "sss" not in told
    noted = json.dumps(await service.get("audit/quarantine"))
    assert "is negative" in noted and "limit of 1e30" in noted
    assert (await service.get("why", podgroup="job"))["podgroup"]["namespace"] == team


def reviews():
    metadata = {"name": "x", "namespace": "default", "annotations": {QUEUE_ANNOTATION: "nq.a.b"}}
    specs = {
        "PodGroup": {"queue": "namespace/x"},
        "Pod": {},
        "NamespaceQueue": {"parent": "cluster/default", **gpus(2, 1, 1)},
        "RateCard": card_spec(rate()),
    }
    for kind, spec in specs.items():
        obj = {"metadata": metadata, "spec": spec}
        request = {"uid": "1", "kind": {"kind": kind}, "namespace": "default", "object": obj}
        yield {"request": {**request, "operation": "CREATE"}}
        yield {"request": {**request, "operation": "UPDATE", "oldObject": obj}}


async def test_a_malformed_review_is_answered_or_refused(site):
    chance = random.Random(4)
    deep = json.dumps(next(reviews())).replace('"namespace/x"', "[" * 10**5 + "]" * 10**5)
    junk = [b"", b"null", b"{}", b'{"request": {"uid": "\xff"}}', deep.encode()]
    trusted = ssl.create_default_context(cafile=certificate_folder(site.settings) / "tls.crt")
    options = {"base_url": site.url, "verify": trusted, "trust_env": False, "timeout": 60}
    async with httpx.AsyncClient(**options) as http:
        for path in WEBHOOKS:
            for body in junk:
                answer = await http.post(path, content=body)
                assert (answer.status_code, answer.text[:22]) == (400, "not an AdmissionReview")
        bodies = [json.dumps(spoil(each, chance)) for each in [*reviews()] * 5]
        answers = await asyncio.gather(
            *(http.post(path, content=body) for path in WEBHOOKS for body in bodies)
        )
        assert {answer.status_code for answer in answers} == {200, 400}
        assert (await http.post("/resolve", content=b" " * (2**23 + 1))).status_code == 413
