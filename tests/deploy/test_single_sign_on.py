"""The chart's Ingress, and its values for single sign-on."""

import json

import pytest

from queueledger.kube.resources import Resource
from queueledger.settings import Settings
from tests.deploy.test_templates import example, render
from tests.support.release import CHART, helm

INGRESSES = Resource("networking.k8s.io/v1", "Ingress", "ingresses")
CLIENT = {"issuerUrl": "https://login.example.com", "clientId": "queueledger"}


async def test_only_the_api_gets_the_settings_and_the_secret_is_a_reference():
    values = example("single-sign-on")
    more = {"caSecret": "login-ca", "requiredClaims": {"hd": "example.com"}, "scopes": []}
    values["oidc"] |= more | {"sessionSeconds": 600, "usernamePrefix": "-"}
    objects = await render(values)
    given = [key for key, each in objects.items() if "OIDC" in json.dumps(each)]
    assert given == [("Deployment", "queueledger-api")]
    pod = objects[given[0]]["spec"]["template"]["spec"]
    env = {e["name"].removeprefix("QUEUELEDGER_").lower(): e for e in pod["containers"][0]["env"]}
    reference = {"name": "queueledger-oidc", "key": "client-secret"}
    assert env["oidc_client_secret"]["valueFrom"] == {"secretKeyRef": reference}
    assert "login-ca" in [volume.get("secret", {}).get("secretName") for volume in pod["volumes"]]
    settings = Settings(**{name: each["value"] for name, each in env.items() if "value" in each})
    assert settings.console_url == "https://ledger.example.com"
    dumped = settings.model_dump(mode="json").items()
    assert {name.removeprefix("oidc_"): value for name, value in dumped if "oidc_" in name} == {
        "issuer_url": "https://login.example.com",
        "client_id": "queueledger",
        "client_secret": None,
        "ca_file": "/etc/queueledger/oidc-ca/ca.crt",
        "scopes": ["openid"],
        "username_claim": "email",
        "username_prefix": "-",
        "groups_claim": "groups",
        "groups_prefix": "oidc:",
        "required_claims": ["hd=example.com"],
        "session_seconds": 600,
    }


async def test_kubernetes_accepts_the_ingress_which_leads_to_the_api(cluster):
    objects = await render(example("single-sign-on"))
    path = INGRESSES.path("default") + "?dryRun=All&fieldValidation=Strict"
    ingress = objects["Ingress", "queueledger"]
    ingress["metadata"]["namespace"] = "default"
    spec = (await cluster.request("POST", path, ingress))["spec"]
    assert spec["tls"] == [{"hosts": ["ledger.example.com"], "secretName": "ledger-tls"}]
    paths = spec["rules"][0]["http"]["paths"]
    assert [each["path"] for each in paths if each["pathType"] == "Prefix"] == ["/api", "/console"]
    for backend in (each["backend"]["service"] for each in paths):
        ports = objects["Service", backend["name"]]["spec"]["ports"]
        assert (backend["port"]["name"], "api") in [(p["name"], p["targetPort"]) for p in ports]


@pytest.mark.parametrize("values", [{}, {"ingress": None, "oidc": None}])
async def test_both_are_off_by_default_and_with_an_older_releases_values(values):
    rendered = json.dumps(list((await render(values)).values()))
    assert '"kind": "Ingress"' not in rendered and "OIDC" not in rendered


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"oidc": CLIENT}, "ingress.host or oidc.consoleUrl"),
        ({"oidc": CLIENT | {"clientId": ""}}, "clientId"),
        ({"oidc": {"groupsPrefix": "system:"}}, "groupsPrefix"),
        ({"oidc": {"clientSecret": "plain"}}, "clientSecret"),
        ({"settings": {"oidc_client_secret": "plain"}}, "oidc_client_secret"),
    ],
)
async def test_the_chart_refuses(values, named):
    assert named in await helm("template", CHART, values=values, check=False)
