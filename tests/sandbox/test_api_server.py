import base64
import json
import ssl

import pytest
from aiohttp import web

from queueledger.embedded.process import free_port
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.resources import (
    CONFIG_MAPS,
    POD_GROUPS,
    QUEUES,
    TOKEN_REVIEWS,
    Resource,
)
from queueledger.sandbox.certificates import loopback_certificate
from queueledger.sandbox.crds import VOLCANO_CRDS
from tests.sandbox.support import until

ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
ADMISSION = "admissionregistration.k8s.io/v1"
POLICIES = Resource(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies")
BINDINGS = Resource(
    ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"
)
WEBHOOKS = Resource(ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations")
RULE = {
    "apiGroups": [""],
    "apiVersions": ["v1"],
    "operations": ["CREATE"],
    "resources": ["configmaps"],
}


def only(namespace):
    return {"matchLabels": {"kubernetes.io/metadata.name": namespace}}


async def refusal(cluster, namespace):
    async def attempt():
        try:
            body = {"metadata": {"generateName": "try-", "namespace": namespace}}
            await cluster.create(CONFIG_MAPS, body)
        except ApiError as error:
            return error.message

    return await until(attempt)


async def test_a_service_account_is_known_and_has_no_rights(
    api_server, cluster, namespace, tmp_path
):
    await cluster.create(ACCOUNTS, {"metadata": {"name": "reader", "namespace": namespace}})
    answer = await cluster.request("POST", ACCOUNTS.path(namespace, "reader", "token"), {})
    token = answer["status"]["token"]
    review = await cluster.create(TOKEN_REVIEWS, {"spec": {"token": token}})
    assert review["status"]["user"]["username"] == f"system:serviceaccount:{namespace}:reader"
    async with Cluster.connect(api_server.write_kubeconfig(tmp_path / "config", token)) as reader:
        with pytest.raises(ApiError, match="403"):
            await reader.list(QUEUES)


async def test_admission_policies_are_enforced(cluster, namespace):
    metadata = {"name": namespace}
    policy = {
        "matchConstraints": {"resourceRules": [RULE], "namespaceSelector": only(namespace)},
        "validations": [{"expression": "false", "message": "the policy says no"}],
    }
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    await cluster.create(POLICIES, {"metadata": metadata, "spec": policy})
    await cluster.create(BINDINGS, {"metadata": metadata, "spec": binding})
    try:
        assert "the policy says no" in await refusal(cluster, namespace)
    finally:
        await cluster.delete(BINDINGS, namespace)
        await cluster.delete(POLICIES, namespace)


async def test_webhooks_on_loopback_are_called(cluster, namespace, tmp_path):
    async def deny(request):
        review = await request.json()
        status = {"message": "the webhook says no"}
        response = {"uid": review.pop("request")["uid"], "allowed": False, "status": status}
        return web.json_response({**review, "response": response})

    files, port = loopback_certificate(tmp_path, "webhook"), free_port()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(files.certificate, files.key)
    runner = web.ServerRunner(web.Server(deny), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    webhook = {
        "name": "deny.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [RULE],
        "namespaceSelector": only(namespace),
        "clientConfig": {
            "url": f"https://127.0.0.1:{port}/",
            "caBundle": base64.b64encode(files.certificate.read_bytes()).decode(),
        },
    }
    await cluster.create(WEBHOOKS, {"metadata": {"name": namespace}, "webhooks": [webhook]})
    try:
        assert "the webhook says no" in await refusal(cluster, namespace)
    finally:
        await cluster.delete(WEBHOOKS, namespace)
        await runner.cleanup()


async def test_a_pod_group_follows_volcanos_schema(cluster, namespace):
    metadata = {"name": "group", "namespace": namespace}
    with pytest.raises(ApiError, match=r"spec\.queue"):
        await cluster.create(POD_GROUPS, {"metadata": metadata, "spec": {"queue": "namespace/x"}})
    body = {"metadata": metadata, "spec": {}, "status": {"phase": "Inqueue"}}
    group = await cluster.create(POD_GROUPS, body)
    await cluster.delete(POD_GROUPS, "group", namespace)
    assert (group["spec"], group["status"]) == ({"queue": "default"}, {"phase": "Inqueue"})


def disagreements(ours, theirs, path):
    for rule in ("type", "default", "enum"):
        if rule in ours and ours[rule] != theirs.get(rule):
            yield f"{path}: {rule}"
    known = theirs.get("properties", {})
    if not ours.get("x-kubernetes-preserve-unknown-fields"):
        missing = known.keys() - ours.get("properties", {}) - {"apiVersion", "kind", "metadata"}
        yield from (f"{path}.{name}: missing" for name in missing)
    for name, field in ours.get("properties", {}).items():
        yield from disagreements(field, known[name], f"{path}.{name}")


@pytest.mark.parametrize("crd", VOLCANO_CRDS, ids=lambda crd: crd["spec"]["names"]["plural"])
def test_our_crds_agree_with_volcanos(crd, shared_data):
    plural = crd["spec"]["names"]["plural"]
    # These two hold a Job's spec, and we define nothing else of them.
    like = "jobs" if plural in ("jobtemplates", "jobflows") else plural
    path = shared_data / "crds" / "v1.15.1" / f"{like}.json"
    real = json.loads(path.read_text())["spec"]
    [ours], [theirs] = crd["spec"]["versions"], real["versions"]
    assert (crd["spec"]["scope"], ours["name"]) == (real["scope"], theirs["name"])
    assert ours["subresources"] == theirs.get("subresources", {})
    schema, real_schema = (version["schema"]["openAPIV3Schema"] for version in (ours, theirs))
    if plural == "jobflows":
        flow = schema["properties"]["spec"]["properties"]["flows"]["items"]
        schema = flow["properties"]["patch"]["properties"]["jobSpec"]
        real_schema = real_schema["properties"]["spec"]
    assert list(disagreements(schema, real_schema, "")) == []
