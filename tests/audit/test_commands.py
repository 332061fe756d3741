"""The commands, on the embedded default and then with Kafka."""

import gzip
import json

import pytest

from queueledger.eventlog.partition_reader import topic_entries
from queueledger.eventlog.topic import Topic
from queueledger.installation.manifest_files import manifests
from queueledger.kube.resources import PODS, Resource
from queueledger.runtime.store_access import open_stores
from queueledger.settings import Settings
from tests.audit.support import execute
from tests.support.objects import (
    GPU,
    create_namespace,
    pod,
    remove_namespace,
    run_pod,
    token_of,
    unique,
)
from tests.support.service import Service
from tests.support.story import PARTITIONS, at
from tests.support.waiting import eventually

SECRET = "hunter2-" + "canary"
SPACE = unique("audited")
RBAC = "rbac.authorization.k8s.io"


async def auditor_token(cluster):
    [role] = [m for m in manifests("roles") if m["metadata"]["name"] == "queueledger-auditor"]
    assert {verb for rule in role["rules"] for verb in rule["verbs"]} <= {"get", "list", "watch"}
    role["metadata"]["name"] = SPACE
    await cluster.create(Resource(f"{RBAC}/v1", "ClusterRole", "clusterroles"), role)
    binding = {
        "metadata": {"name": "auditor"},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": SPACE},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "auditor"}],
    }
    bindings = Resource(f"{RBAC}/v1", "ClusterRoleBinding", "clusterrolebindings")
    await cluster.create(bindings, binding)
    return await token_of(cluster, "auditor")


async def run_pod_with_secrets(cluster, name):
    body = pod(SPACE, name, {"cpu": "1"})
    body["spec"]["containers"][0] |= {"env": [{"name": "KEY", "value": SECRET}], "args": [SECRET]}
    applied = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(body)}
    body["metadata"]["annotations"] |= applied
    await cluster.create(PODS, body)


@pytest.mark.slow
async def test_export_replay_rebuild_and_move(api_server, cluster, kafka, topic, tmp_path):
    service = Service(
        api_server, tmp_path, roles=["collector", "projector", "api"], log_level="DEBUG"
    )
    stores = Settings(data_dir=tmp_path / "data")
    archive, saved = tmp_path / "ledger.jsonl.gz", tmp_path / "digest.json"
    async with service:
        await create_namespace(cluster, SPACE)
        await run_pod(cluster, SPACE, "worker", {GPU: "2"}, at(0), at(1))
        await run_pod_with_secrets(cluster, "embedded")
        token = await auditor_token(cluster)
        await service.caught_up()

        # The auditor has a token and nothing else.
        async def is_bound():
            return (await service.request("GET", "/api/v1/status", token=token)).is_success

        await eventually(is_bound)
        saved.write_text(json.dumps(await service.get("audit/digest", token=token)))
        await service.cli("audit", "export", archive, "--via=api", token=token)
        assert "auditor' asked for '/api/v1/audit/archive'" in service.log.read_text()
        close = await service.request("POST", "/api/v1/closes?month=2026-03", token=token)
        assert close.status_code == 403
        # Other tests' RateCards in the shared cluster may conflict.
        question = ["usage", "--month=2026-03", f"--namespace={SPACE}", "--no-cost", "-o", "json"]
        _, out, err = await service.cli(
            "audit", "replay", archive, f"--against={saved}", "--", *question
        )
        assert "digest.json agrees with the archive" in err
        assert [row["usage"] for row in json.loads(out)["rows"]] == [{GPU: "7200"}]

        # The operator's commands join the private PostgreSQL of the running service.
        async with open_stores(stores) as visiting:
            await execute(visiting.database, "UPDATE holdings SET job = 'edited'")
        status, _, err = await service.cli("audit", "verify", check=False)
        assert (status, "the table holdings has a row" in err) == (1, True)
        await service.cli("rebuild")
        await service.caught_up()

        kafka_flags = [f"--kafka-bootstrap={kafka.bootstrap}", f"--kafka-topic={topic}"]
        await service.cli("rebuild", "--topic", *kafka_flags)
        # The service now exits. A signal would race with its shutdown of the private PostgreSQL.
        await eventually(lambda: not service.process.running)
        assert "this ledger is fed from Kafka" in service.log.read_text()
        service.env |= {
            "QUEUELEDGER_KAFKA_BOOTSTRAP": kafka.bootstrap,
            "QUEUELEDGER_KAFKA_TOPIC": topic,
        }
        await service.start()
        await run_pod_with_secrets(cluster, "kafka")
        await service.caught_up()
        await remove_namespace(cluster, SPACE)

    # With the service down, they start it themselves.
    _, out, _ = await service.cli("audit", "verify", f"--against={saved}")
    assert "Kafka holds the same events.\nEvery row of the ledger follows" in out
    earlier = await service.cli_json("audit", "digest", f"--at-cut={saved}")
    assert earlier["digest"] == json.loads(saved.read_text())["digest"]
    await service.cli("audit", "export", tmp_path / "last.gz")

    log = Topic(kafka.bootstrap, topic, PARTITIONS)
    entries = [entry for n in range(PARTITIONS) async for entry in topic_entries(log, n)]
    files = (tmp_path / "data" / "postgres" / "data" / "base").rglob("*")
    for place in (
        b"".join(entry.payload for entry in entries),
        b"".join(file.read_bytes() for file in files if file.is_file()),
        gzip.decompress((tmp_path / "last.gz").read_bytes()),
    ):
        assert b"embedded" in place
        assert SECRET.encode() not in place
    assert not any(SECRET in file.read_text() for file in tmp_path.rglob("*.log"))
