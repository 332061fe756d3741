"""Real servers, shared by the whole run. Each starts when a test first asks for it."""

import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from queueledger.embedded.postgres import Postgres
from queueledger.garbage_collection import collect_garbage_seldom
from queueledger.installation.crds import install_crds
from queueledger.kube.client import Cluster
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.crds import VOLCANO_CRDS
from queueledger.sandbox.etcd import Etcd
from queueledger.sandbox.initial_objects import populate
from queueledger.sandbox.kafka import Kafka
from queueledger.sandbox.stand_ins import StandInGarbageCollector, StandInQueueController
from queueledger.store.database import Database
from queueledger.store.migration import migrate
from tests.support.databases import administer, create_database
from tests.support.image import current_image
from tests.support.queue_checker import Checker
from tests.support.queues import Site
from tests.support.story import Ledger

# queueledger watches none of these kinds, and each watch cache costs CPU even while idle.
_UNWATCHED = """
    endpoints podtemplates replicationcontrollers certificatesigningrequests.certificates.k8s.io
    controllerrevisions.apps daemonsets.apps deployments.apps replicasets.apps statefulsets.apps
    horizontalpodautoscalers.autoscaling cronjobs.batch jobs.batch poddisruptionbudgets.policy
    ingresses.networking.k8s.io networkpolicies.networking.k8s.io csidrivers.storage.k8s.io
    csinodes.storage.k8s.io csistoragecapacities.storage.k8s.io volumeattachments.storage.k8s.io
"""
_FEWER_CACHES = "--watch-cache-sizes=" + ",".join(f"{kind}#0" for kind in _UNWATCHED.split())


def pytest_addoption(parser):
    parser.addoption(
        "--image", action="store_true", help="build the image, and run the chart's pods from it"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A worker takes a whole group at a time, and pays for each fixture that the group needs.

    So a file is one group, as are all tests on the demo, and all files that use the shared Kafka.
    """
    with_kafka = {item.path for item in items if "kafka" in item.fixturenames}
    for item in items:
        group = "kafka" if item.path in with_kafka else f"{item.path.parent.name}/{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group("demo" if "demo" in item.fixturenames else group))
    # The demo stops only when its worker leaves the package, and the simulation would be a long
    # tail at the end.
    items.sort(key=lambda i: ("demo" not in i.fixturenames, i.path.parent.name != "simulation"))


def pytest_collection_finish():
    collect_garbage_seldom()


def unique_name():
    return f"test{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
async def postgres(tmp_path_factory):
    async with Postgres(tmp_path_factory.mktemp("postgres"), durable=False) as server:
        yield server


@pytest.fixture(scope="session")
async def migrated_template(postgres):
    """The name of a database that has the schema. Copying it is quicker than migrating."""
    name = await create_database(postgres)
    async with Database.open(postgres.url_of(name)) as database:
        await migrate(database)
    return name


@pytest.fixture
async def database_url(request, postgres, migrated_template):
    """The URL of a fresh database. It is empty, unless the test also uses `ledger`."""
    template = migrated_template if "ledger" in request.fixturenames else "template1"
    name = await create_database(postgres, template)
    yield postgres.url_of(name)
    await administer(postgres, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
async def ledger(database_url):
    """An empty ledger that takes events directly."""
    async with Ledger.open(database_url) as opened:
        yield opened


@pytest.fixture(scope="session")
async def kafka(tmp_path_factory):
    async with Kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture
def topic():
    """A name that no topic has yet."""
    return unique_name()


@pytest.fixture(scope="session")
async def etcd(tmp_path_factory):
    async with Etcd(tmp_path_factory.mktemp("etcd"), durable=False) as server:
        yield server


@pytest.fixture(scope="session")
def new_api_server(etcd, tmp_path_factory):
    """`async with new_api_server() as server` gives a cluster of the test's own.

    `crds` replace the sandbox's Volcano CRDs, and `flags` go to kube-apiserver.
    """

    @asynccontextmanager
    async def new(crds=VOLCANO_CRDS, flags=()):
        directory = tmp_path_factory.mktemp("kube-apiserver")
        server = ApiServer(
            directory, etcd, prefix=f"/{unique_name()}", flags=[_FEWER_CACHES, *flags]
        )
        await server.start()
        try:
            async with Cluster.connect(server.kubeconfig) as cluster:
                await populate(cluster, crds)
            yield server
        finally:
            await server.kill()

    return new


@pytest.fixture(scope="session")
async def api_server(new_api_server):
    """The shared cluster, with the sandbox's Volcano CRDs and the Queues `root` and `default`."""
    async with new_api_server() as server:
        yield server


@pytest.fixture(scope="session")
async def cluster(api_server):
    """An administrator's client of the shared cluster."""
    async with Cluster.connect(api_server.kubeconfig) as client:
        yield client


@pytest.fixture(scope="module")
async def server(new_api_server):
    """A cluster of the module's own."""
    async with new_api_server() as started:
        yield started


@pytest.fixture(scope="module")
async def admin(server):
    """An administrator's client of `server`, which then has queueledger's CRDs."""
    async with Cluster.connect(server.kubeconfig) as client:
        await install_crds(client)
        yield client


@pytest.fixture(scope="module")
async def site(new_api_server, tmp_path_factory):
    """A cluster of the module's own, with NamespaceQueues installed and served.

    Every state that its Queues and PodGroups pass through is checked at the end.
    """
    async with (
        new_api_server() as server,
        Site(server, tmp_path_factory.mktemp("site")) as site,
        StandInQueueController(site.admin),
        StandInGarbageCollector(site.admin),
        Checker(site.admin),
    ):
        await site.start_roles()
        yield site


@pytest.fixture(scope="session")
async def pod_image(request):
    """What the chart's pods run from: the image, or None for this environment's program."""
    if request.config.getoption("--image"):
        async with current_image() as built:
            yield built
    else:
        yield None


@pytest.fixture(scope="session")
def image(pod_image):
    return pod_image or pytest.skip("the image is built only with --image")


@pytest.fixture(scope="session")
def shared_data():
    """Volcano's own CRDs and a real job trace, which are kept beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("../shared/data (Volcano's CRDs and the job trace) is absent")
    return path
