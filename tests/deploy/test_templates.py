"""What the chart and the Compose file say, without a cluster."""

import json
import os

import pytest
import yaml

from queueledger.embedded.programs import Program, find
from queueledger.installation.manifest_files import bindings, manifests
from queueledger.settings import Role, Settings
from queueledger.signing.key_stores import SECRET, SECRET_VERBS
from tests.support.commands import ROOT, run
from tests.support.pods import METRICS, POSTGRES
from tests.support.release import CHART, helm

COMPOSE = Program("docker-compose", "docker-compose", "5.5.1", (2, 20), version_args=("version",))
EXAMPLES = ROOT / "deploy" / "examples"


async def render(values, *flags):
    text = await helm("template", "queueledger", CHART, "--namespace=ledger", *flags, values=values)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def mutating_policies(version):
    return f"--api-versions=admissionregistration.k8s.io/{version}/MutatingAdmissionPolicy"


async def test_logins_can_be_turned_off():
    left_out = (await render({})).keys() - (await render({"logins": False})).keys()
    assert left_out == {(each["kind"], each["metadata"]["name"]) for each in manifests("logins")}


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


@pytest.fixture(scope="module")
async def split():
    return await render(example("highly-available"), mutating_policies("v1"))


@pytest.mark.parametrize("name", [None, "highly-available", "further-cluster"])
async def test_helm_lint_passes(name):
    values = [f"--values={EXAMPLES / name}.yaml"] if name else []
    assert "0 chart(s) failed" in await helm("lint", "--strict", CHART, *values)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"kafka": {"bootstrap": "kafka:9092"}}, "database"),
        ({"settings": {"kafka_bootstrap": "kafka:9092"}}, "kafka_bootstrap"),
        ({"extraEnv": [{"name": "QUEUELEDGER_KAFKA_BOOTSTRAP", "value": "k:1"}]}, "extraEnv"),
        ({"collectorOnly": True}, "bootstrap"),
        ({"networkPolicy": {"metrics": []}}, "metrics"),
        ({"databse": {"secret": "db"}}, "databse"),
    ],
)
async def test_the_schema_refuses(values, named):
    refusal = await helm("template", CHART, values=values, check=False)
    assert "schema" in refusal
    assert named in refusal


def test_the_schema_offers_every_setting_that_the_chart_does_not_manage():
    schema = json.loads((CHART / "values.schema.json").read_text())
    offered = set(schema["properties"]["settings"]["propertyNames"]["enum"])
    template = (CHART / "templates" / "_container.tpl").read_text()
    managed = {name for name in Settings.model_fields if f'"{name}"' in template}
    not_for_pods = {"kubeconfig", "context", "signing_key_dir"}
    assert offered | managed | not_for_pods == set(Settings.model_fields)


def test_each_secret_reaches_only_the_roles_that_use_it(split):
    def given(secret):
        specs = {role: split["Deployment", f"queueledger-{role}"]["spec"] for role in Role}
        return {role for role, spec in specs.items() if f'"{secret}"' in json.dumps(spec)}

    assert given("queueledger-database") == {"projector", "reconciler", "api"}
    assert given("queueledger-kafka") == {"collector", "projector", "api"}
    assert given("queueledger-admission-tls") == {"admission"}
    assert given("queueledger-api-tls") == {"api"}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("values", "roles", "has_postgres"),
    [
        ({}, set(Role) - {"projector"}, True),
        ({"database": {"secret": "db"}}, set(Role) - {"projector"}, False),
        (example("highly-available"), set(Role), False),
        (example("further-cluster"), {"collector"}, False),
    ],
)
async def test_each_role_has_two_pods_to_itself(values, roles, has_postgres):
    objects = await render(values)
    deployments = {name: each for (kind, name), each in objects.items() if kind == "Deployment"}
    assert {
        name: (each["spec"]["replicas"], [box["args"] for box in pod_of(each)["containers"]])
        for name, each in deployments.items()
    } == {f"queueledger-{role}": (2, [["run", f"--role={role}"]]) for role in roles}
    assert {name for kind, name in objects if kind == "PodDisruptionBudget"} == set(deployments)
    assert (("StatefulSet", POSTGRES) in objects) == has_postgres


async def test_no_rendering_restarts_the_database_or_changes_its_password():
    values = {"tls": {"certManager": True}}
    objects = await render(values)
    assert await render(values) == objects
    assert set(objects["Secret", POSTGRES]) == {"apiVersion", "kind", "metadata"}
    assert objects["StatefulSet", POSTGRES]["spec"]["updateStrategy"] == {"type": "OnDelete"}


@pytest.mark.parametrize("values", [{}, example("highly-available"), example("further-cluster")])
async def test_only_the_api_reaches_the_signing_key_and_no_rendering_has_it(values):
    rules = {
        (kind, name): rule
        for (kind, name), each in (await render(values)).items()
        for rule in each.get("rules") or ()
        if "secrets" in rule["resources"] and name != POSTGRES
    }
    own = {"resources": ["secrets"], "resourceNames": [SECRET], "verbs": list(SECRET_VERBS)}
    expected = {("Role", "queueledger-api"): {"apiGroups": [""], **own}}
    assert rules == ({} if values.get("collectorOnly") else expected)
    assert ("Secret", SECRET) not in await render(values)


async def test_only_the_databases_clients_get_its_password_and_can_reach_it():
    rule = {"ports": [{"port": 443}]}
    objects = await render({"networkPolicy": {"egress": [rule]}})
    [ingress] = objects["NetworkPolicy", POSTGRES]["spec"]["ingress"]
    admitted = [peer["podSelector"] for peer in ingress["from"]]
    for role in set(Role) - {"projector"}:
        is_client = role != "admission"
        spec = objects["Deployment", f"queueledger-{role}"]["spec"]
        assert (POSTGRES in json.dumps(spec)) == is_client
        assert (spec["selector"] in admitted) == is_client
        egress = objects["NetworkPolicy", f"queueledger-{role}"]["spec"]["egress"]
        ports = {port["port"] for each in egress for port in each["ports"]}
        assert ports == ({443, 53, 5432} if is_client else {443})


@pytest.mark.parametrize("key", ["postgres", "single"])
async def test_the_databases_values_work_under_their_old_name_too(key):
    given = {"volume": {"existingClaim": "mine"}, "resources": {"limits": {"memory": "9Gi"}}}
    objects = await render({key: given})
    pod = pod_of(objects["StatefulSet", POSTGRES])
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "mine"}} in pod["volumes"]
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "9Gi"}
    assert "PersistentVolumeClaim" not in {kind for kind, _ in objects}

    objects = await render({key: {"volume": {"size": "7Gi", "storageClass": "fast"}}})
    claim = objects["PersistentVolumeClaim", "queueledger-data"]["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]) == (
        "fast",
        {"storage": "7Gi"},
    )


async def test_collectors_avoid_the_databases_node_and_keep_the_given_affinity():
    field = "preferredDuringSchedulingIgnoredDuringExecution"
    term = {"weight": 1, "podAffinityTerm": {"topologyKey": "rack"}}
    affinity = {"podAntiAffinity": {field: [term]}}
    objects = await render({"affinity": affinity})
    assert pod_of(objects["Deployment", "queueledger-api"])["affinity"] == affinity
    collector = pod_of(objects["Deployment", "queueledger-collector"])
    given, added = collector["affinity"]["podAntiAffinity"][field]
    assert given == term
    database = objects["StatefulSet", POSTGRES]["spec"]["selector"]
    assert added["podAffinityTerm"]["labelSelector"] == database


def test_it_holds_what_install_applies(split):
    for folder in (CHART / "files").iterdir():
        for body in manifests(folder.name) if folder.is_dir() and folder.name != "seal" else ():
            rendered = split[body["kind"], body["metadata"]["name"]]
            assert (rendered.get("spec"), rendered.get("rules")) == (
                body.get("spec"),
                body.get("rules"),
            )
    assert set(bindings()) == set(Role)


def test_cert_manager_is_asked_for_the_certificates_and_the_bundle(split):
    assert [name for kind, name in split if kind == "Secret"] == [METRICS]
    spec = split["Certificate", "queueledger-admission"]["spec"]
    assert spec["secretName"] == "queueledger-admission-tls"
    assert spec["dnsNames"] == ["queueledger-admission.ledger.svc"]
    assert {
        each["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        for each in split.values()
        if "webhooks" in each
    } == {"ledger/queueledger-admission"}


@pytest.fixture(scope="module")
async def default():
    return await render({"monitoring": {"prometheusOperator": True}})


def annotations_of(body):
    return body["metadata"].get("annotations", {})


def test_argo_cd_prunes_nothing_that_helm_keeps(default):
    kept = {
        key for key, each in default.items() if "helm.sh/resource-policy" in annotations_of(each)
    }
    holding_data = {"PersistentVolumeClaim", "CustomResourceDefinition"}
    assert {key for key in default if key[0] in holding_data} <= kept
    assert ("PersistentVolumeClaim", "queueledger-data") in kept
    options = {annotations_of(default[key])["argocd.argoproj.io/sync-options"] for key in kept}
    assert options == {"Prune=false,Delete=false"}


def test_aks_is_told_to_leave_every_webhook_configuration_alone(default, split):
    shipped = sum(path.read_text().count("\nwebhooks:") for path in CHART.glob("files/*/*.yaml"))
    for objects in (default, split):
        found = [each for (kind, _), each in objects.items() if "WebhookConfiguration" in kind]
        assert len(found) >= shipped > 0
        assert {annotations_of(each)["admissions.enforcer/disabled"] for each in found} == {"true"}


async def test_the_pod_monitor_sends_the_token_that_every_pod_requires(default):
    own = await render({"monitoring": {"prometheusOperator": True, "tokenSecret": "mine"}})
    for objects, secret in ((default, METRICS), (own, "mine")):
        [endpoint] = objects["PodMonitor", "queueledger"]["spec"]["podMetricsEndpoints"]
        assert endpoint["authorization"] == {"credentials": {"name": secret, "key": "token"}}
        for role in set(Role) - {"projector"}:
            pod = pod_of(objects["Deployment", f"queueledger-{role}"])
            [volume] = [each["secret"] for each in pod["volumes"] if each["name"] == "metrics"]
            assert (volume["secretName"], volume["optional"]) == (secret, True)
            path = "/etc/queueledger/metrics/token"
            variable = {"name": "QUEUELEDGER_METRICS_TOKEN_FILE", "value": path}
            assert variable in pod["containers"][0]["env"]
    assert ("Secret", METRICS) not in own
    assert METRICS not in json.dumps([each.get("subjects") for each in default.values()])


async def test_the_tenant_labels_policies_need_a_cluster_that_can_run_them():
    name = "queueledger-namespace-changed-by"
    assert name not in {name for _, name in await render({})}
    objects = await render(example("further-cluster"), mutating_policies("v1beta1"))
    for kind, version in ("Mutating", "v1beta1"), ("Validating", "v1"):
        for suffix in "AdmissionPolicy", "AdmissionPolicyBinding":
            assert objects[kind + suffix, name]["apiVersion"].endswith(f"/{version}")


async def test_native_mode_leaves_volcanos_queues_alone():
    names = {name for _, name in await render({"mode": "native"})}
    assert "ratecards.queueledger.io" in names
    assert not names & {"namespacequeues.scheduling.volcano.sh", "workloads.queueledger.io"}


async def test_a_further_cluster_can_have_prices_and_gets_no_webhook():
    objects = await render(example("further-cluster"))
    crds = {name for kind, name in objects if kind == "CustomResourceDefinition"}
    assert crds == {"ratecards.queueledger.io"}
    assert {name for kind, name in objects if kind == "ClusterRole"} == {"queueledger-collector"}
    assert not [each for each in objects.values() if "webhooks" in each]


async def test_the_compose_file_is_valid_and_listens_only_on_loopback(tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    command = [await find(COMPOSE), "-f", ROOT / "docker-compose.yml", "config", "--format=json"]
    services = json.loads(await run(*command, env=env))["services"]
    assert set(services) == {"kafka", "postgres", "otel-collector", "queueledger"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    prefix = "QUEUELEDGER_"
    given = services["queueledger"]["environment"]
    Settings(**{k.removeprefix(prefix).lower(): v for k, v in given.items() if prefix in k})
