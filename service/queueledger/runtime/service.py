"""The roles, wired to their adapters and run side by side."""

import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from queueledger.admission import run_admission
from queueledger.api.access import Access
from queueledger.api.app import build_app
from queueledger.api.backend import Backend
from queueledger.cluster.client import Cluster
from queueledger.cluster.lease import Election
from queueledger.collector.collecting import run_collector
from queueledger.domain.errors import FatalError
from queueledger.embedded.errors import ServerError
from queueledger.projector.consuming import run_projector
from queueledger.reconciler.numbers.writing import run_numbers
from queueledger.reconciler.tree import run_tree
from queueledger.runtime import http
from queueledger.runtime.stores import Stores
from queueledger.settings import Role, Settings
from queueledger.supervision import Supervisor, together

logger = logging.getLogger(__name__)

Part = Callable[[Callable[[], None]], Awaitable[None]]
"""Runs until it fails, and calls its argument once it is working."""


async def run_service(settings: Settings, roles: Collection[Role] = tuple(Role)) -> None:
    """Run until cancelled."""
    with http.listen(settings) as listener:
        async with Cluster.connect(settings.kubeconfig) as cluster, Stores.open(settings) as stores:
            service = _Service(settings, set(roles), cluster, stores)
            app = build_app(service.supervisor, service.backend)
            logger.info(
                "running %s on %s:%d", ", ".join(roles), settings.host, listener.getsockname()[1]
            )
            await together(http.serve(app, listener), service.run())


class _Service:
    def __init__(
        self, settings: Settings, roles: set[Role], cluster: Cluster, stores: Stores
    ) -> None:
        self._settings = settings
        self._roles = roles
        self._cluster = cluster
        self._stores = stores
        self.supervisor = Supervisor(exit_on_fatal=not roles & {Role.ADMISSION, Role.RECONCILER})
        self.backend = None
        if Role.API in roles:
            access = Access(cluster, settings.cluster_name)
            self.backend = Backend(settings, cluster, stores.database, stores.log, access)

    async def run(self) -> None:
        runners = {
            Role.COLLECTOR: self._collector,
            Role.PROJECTOR: self._projector,
            Role.RECONCILER: self._reconciler,
            Role.ADMISSION: self._admission,
            Role.API: self._api,
        }
        parts = [run() for role, run in runners.items() if role in self._roles]
        if self._needs_database():
            parts.append(self._keep("database", self._database))
        await together(*parts)

    def _needs_database(self) -> bool:
        spared = {Role.ADMISSION, Role.COLLECTOR} if self._stores.topic else {Role.ADMISSION}
        return bool(self._roles - spared)

    async def _keep(self, name: str, part: Part, *, needs_database: bool = False) -> None:
        self.supervisor.problems[name] = "starting"
        try:
            if needs_database:
                await self._stores.prepared.wait()
            await self.supervisor.keep(name, partial(part, partial(self.supervisor.working, name)))
        finally:
            self.supervisor.problems.pop(name, None)

    async def _lead(self, role: Role, work: Callable[[], Awaitable[None]]) -> None:
        settings = self._settings
        name = f"queueledger-{role}"
        election = Election(self._cluster, settings.namespace, name, seconds=settings.lease_seconds)
        # A replica is ready once it knows whether it leads.
        self.supervisor.problems[name] = "starting"

        async def lead() -> None:
            self.supervisor.working(name)
            await work()

        await election.run(lead, partial(self.supervisor.working, name))

    async def _database(self, on_working: Callable[[], None]) -> None:
        try:
            await self._stores.prepare()
        except ServerError as error:
            raise FatalError(str(error)) from error
        on_working()
        if self._stores.embedded:
            raise await self._stores.embedded.exited()

    async def _collector(self) -> None:
        part = partial(run_collector, self._cluster, self._stores.log, self._settings)
        direct = self._stores.topic is None
        await self._lead(
            Role.COLLECTOR, partial(self._keep, Role.COLLECTOR, part, needs_database=direct)
        )

    async def _projector(self) -> None:
        # Without Kafka, whoever appends to the log projects.
        if topic := self._stores.topic:
            part = partial(run_projector, topic, self._stores.database)
            await self._keep(Role.PROJECTOR, part, needs_database=True)

    async def _reconciler(self) -> None:
        async def work() -> None:
            numbers = partial(run_numbers, self._cluster, self._stores.database, self._settings)
            await together(
                self._keep("queues", partial(run_tree, self._cluster, self._settings)),
                self._keep("numbers", numbers, needs_database=True),
            )

        await self._lead(Role.RECONCILER, work)

    async def _admission(self) -> None:
        await self._keep(Role.ADMISSION, partial(run_admission, self._cluster, self._settings))

    async def _api(self) -> None:
        if self.backend:
            await self.backend.access.namespaces.run()
