"""The chart, installed on a real API server: with its defaults, as an upgrade, and with Kafka.

The tests of each shape run in order, and share one release. With --image, as in `make test-all`,
every pod runs from the image.
"""

import asyncio
import json
import re
import shutil
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from itertools import count

import asyncpg
import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry

from queueledger.doctor.runner import Doctor
from queueledger.domain.instants import HOUR, instant_text
from queueledger.installation.certificates import self_signed
from queueledger.kube.client import Cluster
from queueledger.kube.resources import (
    BUDGETS,
    CLUSTER_ROLES,
    CRDS,
    EVENTS,
    LEASES,
    MUTATING_WEBHOOKS,
    NAMESPACE_QUEUES,
    NAMESPACES,
    POD_GROUPS,
    PODS,
    POLICIES,
    QUEUES,
    RATE_CARDS,
    SECRETS,
    Resource,
)
from queueledger.sandbox.stand_ins import StandInQueueController
from queueledger.settings import Settings
from queueledger.telemetry import metrics
from tests.acceptance import test_pipeline as pipeline
from tests.support.churn import Churn
from tests.support.commands import ROOT
from tests.support.image import extract, image_of
from tests.support.objects import GPU, create_group, create_namespace, run_pod, unique
from tests.support.pods import NAMESPACE, POSTGRES
from tests.support.queues import ALLOWED, refusal
from tests.support.release import CHART, Release, create_secret
from tests.support.secured import Receiver, SecuredKafka, SecuredPostgres, attribute
from tests.support.story import at
from tests.support.waiting import eventually

CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
RELEASE_0_1 = "e1dac6b"
STARTED = int(time.time()) - 2 * HOUR
"""When the pod that was there before the chart was bound."""


@asynccontextmanager
async def prepared(server):
    async with Cluster.connect(server.kubeconfig) as client, StandInQueueController(client):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await client.create(NAMESPACES, {"metadata": {"name": NAMESPACE, "labels": labels}})
        await create_namespace(client, "early")
        await run_pod(client, "early", "pod", {GPU: "2"}, STARTED)
        shared = {"name": "shared", "annotations": {ALLOWED: "*"}}
        await client.create(QUEUES, {"metadata": shared, "spec": {"parent": "root"}})
        yield client


@pytest.fixture(scope="module")
async def cluster(server):
    async with prepared(server) as client:
        yield client


async def status_of(cluster, name):
    return await pipeline.status_of(cluster, NAMESPACE_QUEUES, name, "early")


async def create_queue(cluster, name):
    queue = {"metadata": {"namespace": "early", "name": name}, "spec": {"parent": "cluster/shared"}}
    if name != "team":
        queue["spec"]["parent"] = "team"
    await cluster.create(NAMESPACE_QUEUES, queue)

    async def ready():
        conditions = (await status_of(cluster, name)).get("conditions", [])
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    await eventually(ready)


async def submit(cluster, queue="train"):
    group = await create_group(cluster, "early", unique("group"), f"namespace/{queue}")
    assert group["spec"]["queue"] == f"nq.early.{queue}"
    return group["metadata"]["name"]


async def check_installation(release, cluster):
    """What every shape must show."""
    for template in release.templates.values():
        pod = {"metadata": {"generateName": "pod-"}, "spec": template["spec"]}
        await cluster.request("POST", PODS.path(NAMESPACE), pod, params={"dryRun": "All"})
    del pod["spec"]["securityContext"]["seccompProfile"]
    assert "restricted" in await refusal(cluster.request("POST", PODS.path(NAMESPACE), pod))

    await release.caught_up()
    window = {"from_": instant_text(STARTED - HOUR), "to": instant_text(STARTED + HOUR)}
    assert await pipeline.usage(release, "early", **window) == {"early": {GPU: "7200"}}


async def doctor(env, **flags):
    """In this process, to spare a start; with the settings that `env` holds."""
    given = {name: env.get(f"QUEUELEDGER_{name.upper()}") for name in Settings.model_fields}
    given = {name: value for name, value in given.items() if value}
    examination = Doctor(Settings(**given | flags, kubeconfig=env["KUBECONFIG"]))
    await examination.run()
    return [{"check": name, **finding._asdict()} for name, finding in examination.findings]


def results(findings, check):
    return [each["result"] for each in findings if each["check"] == check]


async def new_churn(cluster):
    return Churn(cluster, await create_namespace(cluster, unique("churn")), every=0.5, held=1)


async def brief_churn(cluster):
    async with await new_churn(cluster) as churn:
        await churn.turn_over(2)
    return churn


async def carry_on_without(release, cluster, churn, pods, *, crash):
    """Stop `pods`, require the others to do their work, and only then replace them."""
    keeps_database = release.database not in pods
    await asyncio.gather(*(release.remove(pod, crash=crash) for pod in pods))
    await churn.turn_over(2)
    await submit(cluster)
    for role in ("collector", "reconciler"):
        await eventually(partial(release.leader, role))
    await create_queue(cluster, unique("queue"))
    if keeps_database:
        await release.caught_up()
    await release.follow_release()
    await release.caught_up()


async def restart_deployments(release):
    await asyncio.gather(*(release.remove(pod) for pod in list(release.pods) if pod.roles))
    await release.follow_release()


class TestTheDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    async def release(cls, server, cluster, pod_image, tmp_path_factory):
        release = Release(server, cluster, tmp_path_factory.mktemp("defaults"), {}, pod_image)

        async def certificates():
            secret = await cluster.get(SECRETS, "queueledger-admission-tls", NAMESPACE)
            webhooks = await cluster.get(MUTATING_WEBHOOKS, "workloads.queueledger.io")
            return secret["data"], webhooks["webhooks"][0]["clientConfig"]["caBundle"]

        await release.install()
        made = await certificates()
        await release.install()
        assert await certificates() == made
        async with release:
            yield release

    async def test_it_adopts_running_pods_and_serves_queues(self, release, cluster):
        await check_installation(release, cluster)
        await create_queue(cluster, "team")
        await create_queue(cluster, "train")
        await submit(cluster)
        inside = json.loads(await release.running("api")[0].exec("doctor", "-o", "json"))
        for check in ("permissions", "schema", "lag"):
            assert results(inside, check) == ["ok"], inside
        outside = await doctor(release.env)
        assert results(outside, "permissions") == ["ok"] * 5
        assert results(outside, "webhook") == ["ok"]

    async def test_the_metrics_port_wants_the_charts_token(self, release):
        for pod in release.pods:
            if pod.roles:
                assert (await pod.get("/metrics")).status_code == 401
                assert "queueledger_part_working" in await pod.metrics()

    async def test_the_apis_share_a_signing_key_that_outlasts_an_upgrade(self, release):
        listed = await release.get("audit/keys")
        assert [key["state"] for key in listed["keys"]] == ["current"]
        await release.install()
        for pod in release.running("api"):
            assert json.loads(await pod.exec("audit", "keys", "-o", "json")) == listed

    async def test_the_database_wants_tls_and_the_password(self, release):
        url = release.running("api")[0].env["QUEUELEDGER_DATABASE_URL"]
        assert "sslmode=verify-full" in url
        with pytest.raises(asyncpg.InvalidAuthorizationSpecificationError, match="no encryption"):
            await asyncpg.connect(url.partition("?")[0], ssl=False)
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(url, password="wrong")
        for probe in ("startupProbe", "livenessProbe"):
            assert await release.database.passes(probe)

    @pytest.mark.slow
    async def test_the_password_outlasts_an_upgrade_and_its_secret(self, release, cluster):
        before = await release.secret(POSTGRES)
        await release.install("--set=image.tag=next")
        assert await release.secret(POSTGRES) == before
        await cluster.delete(SECRETS, POSTGRES, NAMESPACE)
        await eventually(lambda: "run `helm upgrade`" in release.database.log.read_text())
        await release.install()
        await eventually(lambda: release.secret(POSTGRES), before)

    async def test_nothing_is_lost_when_a_pod_of_each_kind_is_killed(self, release, cluster):
        secret = await release.secret(POSTGRES)
        async with await new_churn(cluster) as churn:
            pods = [
                await eventually(partial(release.leader, role))
                for role in ("collector", "reconciler")
            ]
            pods += [release.running(role)[0] for role in ("admission", "api")]
            await carry_on_without(release, cluster, churn, pods, crash=True)
            await carry_on_without(release, cluster, churn, [release.database], crash=True)
        await churn.require_billed(release.get)
        assert await release.secret(POSTGRES) == secret

    @pytest.mark.slow
    @pytest.mark.parametrize("crash", [True, False], ids=["SIGKILL", "SIGTERM"])
    async def test_nothing_is_lost_when_each_pod_stops_in_turn(self, release, cluster, crash):
        # The standbys go first. Each leader is still the leader when its turn comes.
        leaders = [
            await eventually(partial(release.leader, role)) for role in ("collector", "reconciler")
        ]
        pods = sorted(release.pods, key=leaders.__contains__)
        assert len(pods) == 9
        async with await new_churn(cluster) as churn:
            for pod in pods:
                await carry_on_without(release, cluster, churn, [pod], crash=crash)
        await churn.require_billed(release.get)

    @pytest.mark.slow
    async def test_the_password_can_be_changed_as_documented(self, release):
        page = (ROOT / "docs" / "how-to" / "administrators" / "operations.md").read_text()
        script = re.search(r"exec queueledger-postgres-0 -- sh -ec '(.+?)'\n", page, re.DOTALL)[1]
        before = await release.secret(POSTGRES)
        await release.database.run("sh", "-ec", script)

        async def changed():
            return await release.secret(POSTGRES) != before

        await eventually(changed)
        await release.remove(release.database)
        await restart_deployments(release)
        await release.caught_up()

    @pytest.mark.slow
    async def test_an_archive_restores_a_lost_volume(self, release, cluster, tmp_path):
        churn = await brief_churn(cluster)
        await churn.require_billed(release.get)
        archive = tmp_path / "ledger.jsonl.gz"
        await release.cli("audit", "export", archive)

        database = release.database
        await release.remove(database)
        shutil.rmtree(database.mounts["/var/lib/queueledger"])
        before = await release.secret(POSTGRES)
        await release.add(POSTGRES)

        async def changed():
            return await release.secret(POSTGRES) != before

        await eventually(changed)
        await restart_deployments(release)
        await release.caught_up()
        assert await churn.billed(release.get) == {}

        api = release.running("api")[0]
        await api.exec("rebuild", "--from", api.copy_in(archive))
        await release.caught_up()
        await churn.require_billed(release.get)
        await api.exec("rebuild")
        await api.exec("audit", "verify")

    async def test_the_api_takes_a_new_certificate_while_it_runs(self, release):
        folder = release.running("api")[0].mounts["/etc/queueledger/api"]
        certificate, key = self_signed("127.0.0.1")
        release.authority.write_bytes(certificate)
        assert not await release.answers("/healthz")
        (folder / "tls.key").write_bytes(key)
        (folder / "tls.crt").write_bytes(certificate)
        await eventually(lambda: release.answers("/healthz"))

    async def test_uninstalling_keeps_the_ledger_the_queues_and_their_guards(
        self, release, cluster
    ):
        await asyncio.gather(*map(release.remove, release.running("admission")))
        findings = await doctor(release.env)
        assert results(findings, "webhook") == ["failed"]
        assert results(findings, "installation") == ["ok"]
        password = re.search(":([^:]+)@", (await release.secret(POSTGRES))["url"].decode())[1]
        await asyncio.gather(*map(release.remove, list(release.pods)))
        assert "forbidden" not in release.logs()
        assert password not in release.logs()
        crds = len(await cluster.list(CRDS))
        await release.helm("uninstall", "queueledger")

        assert await cluster.list(MUTATING_WEBHOOKS) == []
        kept = [
            await cluster.get(CLAIMS, "queueledger-data", NAMESPACE),
            await cluster.get(NAMESPACE_QUEUES, "train", "early"),
            await cluster.get(QUEUES, "nq.early.train"),
            await cluster.get(POLICIES, "queueledger-sealed"),
            await cluster.get(CLUSTER_ROLES, "queueledger-edit"),
            *await cluster.list(CRDS),
        ]
        assert len(kept) == crds + 5
        assert not [each for each in kept if "deletionTimestamp" in each["metadata"]]
        for parent in ("shared", "nqp.early.team"):
            assert "takes no workloads" in await refusal(
                create_group(cluster, "early", "harm", parent)
            )


@pytest.mark.slow
class TestAnUpgradeFromTheFirstRelease:
    """That release's own chart and image make the ledger and the queues, on a new cluster."""

    @pytest.fixture(scope="class")
    @classmethod
    async def release(cls, new_api_server, image, tmp_path_factory):
        chart = extract(RELEASE_0_1, tmp_path_factory.mktemp("source")) / CHART.relative_to(ROOT)
        async with (
            image_of(RELEASE_0_1) as old_image,
            new_api_server() as server,
            prepared(server) as cluster,
        ):
            release = Release(server, cluster, tmp_path_factory.mktemp("upgrade"), {}, old_image)
            await release.install(chart=chart)
            async with release:
                yield release

    async def test_it_keeps_the_ledger_and_the_tenants_queues(self, release, image):
        cluster, [old] = release.cluster, release.pods
        assert (await old.exec("--version")).strip() == "0.1.0"
        await release.caught_up()  # The pod is ready before it records.
        await create_queue(cluster, "team")
        await create_queue(cluster, "train")
        group = await submit(cluster)
        await run_pod(cluster, "early", "queued", {GPU: "1"}, int(time.time()), group=group)
        recorded = await brief_churn(cluster)
        await recorded.require_billed(release.get)

        async def kept():
            objects = [
                await cluster.get(CLAIMS, "queueledger-data", NAMESPACE),
                await cluster.get(POD_GROUPS, group, "early"),
                *await cluster.list(NAMESPACE_QUEUES),
                *await cluster.list(QUEUES),
            ]
            [recording] = (await release.get("status"))["clusters"]
            by_name = {
                (each["metadata"]["name"], each["metadata"]["uid"]): each["spec"]
                for each in objects
            }
            return recording["recording_since"], by_name

        before = await kept()
        assert {"team", "train", "nq.early.train"} <= {name for name, _ in before[1]}
        running = old.mounts["/var/lib/queueledger"] / "postgres" / "data" / "postmaster.pid"
        old_server = running.read_text()

        await release.install("--reuse-values")
        release.image = image
        starting = asyncio.create_task(release.follow_release())
        await eventually(lambda: "once no other pod uses it" in release.logs())
        await eventually(lambda: len(release.running("admission")) == 3)
        # Few enough changes for the watch cache to keep, however long the new pods take.
        meanwhile = await brief_churn(cluster)
        assert running.read_text() == old_server
        assert await release.secret(POSTGRES) == {}

        await release.remove(old)
        await starting
        for churn in (recorded, meanwhile, await brief_churn(cluster)):
            await churn.require_billed(release.get)
        assert set(release.templates) == {POSTGRES} | {
            f"queueledger-{role}" for role in ("collector", "reconciler", "admission", "api")
        }
        await check_installation(release, cluster)
        await eventually(lambda: release.leader("reconciler"))
        assert await kept() == before

        # The old queues take workloads and children, and the new reconciler writes their status.
        await submit(cluster)
        await create_queue(cluster, "later")
        await run_pod(cluster, "early", "second", {GPU: "2"}, int(time.time()), group=group)

        async def allocated():
            return (await status_of(cluster, "train")).get("allocated", {}).get(GPU)

        await eventually(allocated, "3")
        await release.running("api")[0].exec("audit", "verify")


class Load:
    """Pods of one GPU-hour each, in several namespaces, until stopped."""

    def __init__(self, cluster, namespaces):
        self.namespaces = namespaces
        self.made = 0
        self._going = True
        self._task = asyncio.create_task(self._run(cluster))

    async def _run(self, cluster):
        for number in count():
            if not self._going:
                return
            namespace = self.namespaces[number % len(self.namespaces)]
            await run_pod(cluster, namespace, f"pod-{number}", {GPU: "1"}, at(0), at(1))
            if number % 2:
                await cluster.delete(PODS, f"pod-{number}", namespace)
            self.made += 1
            await asyncio.sleep(0.05)

    async def stop(self):
        self._going = False
        await self._task


def exported_names(gauges):
    """What Prometheus calls these gauges once they have a series."""
    registry = CollectorRegistry()
    meter = MeterProvider([PrometheusMetricReader(registry=registry)]).get_meter("queueledger")
    with ExitStack() as shown:
        for gauge in gauges:
            gauge.register(meter)
            shown.enter_context(gauge.showing(lambda: [(1, {})]))
        return {family.name for family in registry.collect()}


@pytest.mark.slow
class TestWithKafka:
    @pytest.fixture(scope="class")
    @classmethod
    async def stores(cls, tmp_path_factory):
        kafka = SecuredKafka(tmp_path_factory.mktemp("kafka"))
        postgres = SecuredPostgres(tmp_path_factory.mktemp("postgres"), durable=False)
        async with AsyncExitStack() as held:
            await asyncio.gather(*map(held.enter_async_context, (kafka, postgres)))
            await asyncio.gather(kafka.secure(), postgres.secure())
            yield kafka, postgres

    @pytest.fixture(scope="class")
    @classmethod
    async def receiver(cls):
        async with Receiver().listening() as listening:
            yield listening

    @pytest.fixture(scope="class")
    @classmethod
    async def release(cls, server, cluster, stores, receiver, pod_image, tmp_path_factory):
        kafka, postgres = stores
        tls = "sslmode=verify-full&sslrootcert=/etc/queueledger/database/ca.crt&connect_timeout=5"
        authorities = [each.authority.read_text() for each in stores]
        client = {
            "tls_crt": kafka.client.certificate.read_text(),
            "tls_key": kafka.client.key.read_text(),
        }
        values = {
            "database": {
                "secret": await create_secret(cluster, "db", url=f"{postgres.url}?{tls}"),
                "tlsSecret": await create_secret(cluster, "db-ca", ca_crt=authorities[1]),
            },
            "kafka": {
                "bootstrap": kafka.secured,
                "username": kafka.user,
                "passwordSecret": await create_secret(cluster, "kafka", password=kafka.password),
                "caSecret": await create_secret(cluster, "kafka-ca", ca_crt=authorities[0]),
                "clientSecret": await create_secret(cluster, "kafka-client", **client),
            },
            "settings": {"trace_ratio": 1, "log_level": "DEBUG"},
            "monitoring": {"otlpEndpoint": receiver.url, "dashboard": True},
            "extraEnv": [
                {"name": "OTEL_BSP_SCHEDULE_DELAY", "value": "300"},
                {"name": "OTEL_METRIC_EXPORT_INTERVAL", "value": "5000"},
            ],
        }
        release = Release(server, cluster, tmp_path_factory.mktemp("split"), values, pod_image)
        await release.install()
        async with release:
            yield release

    async def test_the_pipeline_works_with_only_the_charts_rights(self, release, cluster):
        assert len(release.pods) == 10
        await check_installation(release, cluster)
        for name in ("team", "train"):
            if await cluster.get(NAMESPACE_QUEUES, name, "early") is None:
                await create_queue(cluster, name)
        group = await submit(cluster)
        rate = {"resource": GPU, "perHour": "2"}
        card = {"currency": "USD", "validFrom": "2026-01-01T00:00:00Z", "rates": [rate]}
        await cluster.create(RATE_CARDS, {"metadata": {"name": "standard"}, "spec": card})
        await asyncio.gather(
            pipeline.test_a_job_comes_out_as_exact_usage_in_the_cli_and_the_api(release, cluster),
            pipeline.test_there_is_no_data_without_a_token_and_a_role(release, cluster),
            pipeline.test_a_tenant_cannot_read_others_or_what_an_earlier_namespace_left(
                release, cluster
            ),
        )
        await release.get("why", podgroup=group)
        await release.get("state", at=instant_text(at(0.5)))

    async def test_so_do_imports_closes_and_budgets(self, release, cluster):
        sheet = f"name,namespace,queue,start,end,{GPU}\nold,early,default,2026-01-01,2026-01-02,1"
        for path, options in (
            ("imports", {"content": sheet}),
            ("closes", {"params": {"month": "2026-01"}}),
        ):
            answer = await release.request("POST", f"/api/v1/{path}", **options)
            assert answer.is_success, answer.text
        assert "48.00" in json.dumps(await release.get("statements/2026-01"))

        spec = {"tenant": "early", "period": "Year", "limits": {"hours": {GPU: "0.001"}}}
        await cluster.create(BUDGETS, {"metadata": {"name": "early"}, "spec": spec})
        await eventually(lambda: cluster.list(EVENTS, fieldSelector="involvedObject.kind=Budget"))
        assert [row["name"] for row in (await release.get("budgets"))["rows"]] == ["early"]

    async def test_one_change_is_one_connected_trace(self, release, cluster, receiver):
        group = await submit(cluster)
        await release.caught_up()
        await run_pod(cluster, "early", "traced", {GPU: "1"}, int(time.time()), group=group)

        def paths():
            spans = {span.span_id: (roles, span) for roles, span in receiver.spans}
            for roles, span in receiver.spans:
                path = [(roles, span.name)]
                while span.parent_span_id in spans and len(path) < 3:
                    child, (roles, span) = span, spans[span.parent_span_id]
                    assert child.trace_id == span.trace_id
                    path.insert(0, (roles, span.name))
                if attribute(span, "queueledger.first_object") == "Pod/early/traced":
                    yield tuple(path)

        watch, project = ("collector", "watch"), ("projector", "project")
        whole = {
            (watch, ("collector", "publish")),
            (watch, project, ("reconciler", "write status")),
        }
        await eventually(lambda: whole <= set(paths()))

    async def test_every_metric_that_is_named_exists_and_the_apis_port_hides_tenants(
        self, release, receiver
    ):
        texts = "".join(path.read_text() for path in (CHART / "monitoring").iterdir())
        named = set(re.findall(r"\b(?:queueledger|http_server)_\w+", texts))
        assert len(named) > 10
        # This cluster has no Nodes, no ended pod and no Prometheus, so these have no series.
        unused = *metrics.CAPACITY_GAUGES, *metrics.SHARE_GAUGES, metrics.ENDED_PODS
        named -= exported_names([*unused, metrics.GPU_ACTIVITY, metrics.ACTIVITY_UNREAD])

        async def missing():
            scraped = "".join([await pod.metrics() for pod in release.pods])
            return named - set(re.findall(r"^\w+", scraped, re.MULTILINE))

        await eventually(missing, set())
        await eventually(lambda: {"queueledger.queue.allocated"} <= receiver.metrics)
        leader = await release.leader("reconciler")
        shown = rf'queueledger_queue_allocated{{.*queue="early/train",resource="{GPU}".*}} 1.0'

        async def allocation():
            return re.search(shown, await leader.metrics())

        await eventually(allocation)
        assert "early" not in (await leader.get("/metrics", public=True)).text

    async def test_leaders_die_and_projectors_come_and_go_under_load(self, release, cluster):
        load = Load(
            cluster, [await create_namespace(cluster, unique("ns"), "load") for _ in "1234"]
        )
        joining = asyncio.create_task(release.add("queueledger-projector"))
        await eventually(lambda: load.made > 10)
        victims = [await release.leader("collector"), await release.leader("reconciler")]
        victims += [release.running(role)[0] for role in ("projector", "admission", "api")]
        for pod in victims:
            await release.remove(pod, crash=True)
        killed = time.monotonic()

        async def takeover(role):
            await eventually(lambda: release.leader(role))
            return time.monotonic() - killed

        async def resumed(work):
            await work
            return time.monotonic() - killed

        seconds = await asyncio.gather(
            takeover("collector"),
            takeover("reconciler"),
            resumed(release.caught_up()),
            resumed(create_queue(cluster, "later")),
        )
        print("seconds to each Lease, a complete ledger and a Ready queue:", seconds)
        lease = await cluster.get(LEASES, "queueledger-collector", NAMESPACE)
        assert lease["spec"]["leaseDurationSeconds"] == 12
        await release.remove(await joining)
        await load.stop()
        await release.caught_up()

        report = await release.get("usage", tenant="load", month="2026-03")
        assert [row["usage"] for row in report["rows"]] == [{GPU: str(load.made * HOUR)}]
        assert (await release.get("status"))["quarantined"] == 0
        await submit(cluster, "later")

    async def test_doctor_passes_and_names_a_wrong_password(self, release, stores):
        [api] = release.running("api")
        inside, outside, refused = await asyncio.gather(
            doctor(api.env),
            doctor(release.env),
            doctor(api.env, kafka_password="not-the-password-at-all"),
        )
        assert results(inside, "topic") == ["ok", "warning"]
        assert results(inside, "lag") == ["ok", "ok"]
        assert results(outside, "permissions") == ["ok"] * 5
        assert results(outside, "webhook") == ["ok"]
        assert "invalid credentials" in str(refused)
        assert "not-the-password" not in str(refused)

    async def test_without_the_stores_scheduling_goes_on(self, release, cluster, stores):
        assert "forbidden" not in release.logs()
        await asyncio.gather(*(store.kill() for store in stores))
        await create_queue(cluster, "meanwhile")
        await submit(cluster, "meanwhile")
        assert (await release.request("GET", "/api/v1/status")).status_code == 503
        for pod in (*release.running("admission"), *release.running("api")):
            assert await pod.passes("readinessProbe")
        for pod in release.pods:
            assert await pod.passes("livenessProbe")

        await asyncio.gather(*map(release.remove, list(release.pods)))
        lines = [json.loads(line) for line in release.logs().splitlines()]
        assert any("trace_id" in line for line in lines)
        kafka, postgres = stores
        for secret in (kafka.password, re.search(":([^:]+)@", postgres.url)[1]):
            assert secret not in release.logs()

    async def test_an_upgrade_leaves_volcanos_own_crd_alone(self, release, cluster):
        def upgrade(**options):
            arguments = "upgrade", "queueledger", CHART, "--dry-run=server"
            return release.helm(*arguments, values=release.values, **options)

        crd = await cluster.get(CRDS, NAMESPACE_QUEUES.crd_name)
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        del schema["properties"]["status"]["properties"]["mirror"]
        kept = {"metadata": {"annotations": crd["metadata"].pop("annotations")}}
        await cluster.replace(CRDS, crd)
        assert "kubectl annotate crd" in await upgrade(check=False)

        await cluster.patch(CRDS, NAMESPACE_QUEUES.crd_name, kept)
        rendered = await upgrade()
        assert "native mode" in rendered
        assert f"name: {NAMESPACE_QUEUES.crd_name}" not in rendered
