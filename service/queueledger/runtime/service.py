"""The roles, wired to their adapters and run side by side."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from functools import partial
from itertools import starmap

from fastapi import FastAPI

from queueledger.admission import run_admission
from queueledger.admission.budgets import BudgetGate
from queueledger.api.authorization import Access
from queueledger.api.backend import Backend
from queueledger.api.probes import probes
from queueledger.collector.restore_detector import RestoreDetector
from queueledger.collector.watch_loop import run_collector
from queueledger.domain.errors import FatalError
from queueledger.embedded.errors import ServerError
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Cluster
from queueledger.kube.leader_election import Election
from queueledger.projector.kafka_consumer import run_projector
from queueledger.reconciler.budgets.controller import Budgets
from queueledger.reconciler.status.figures import LedgerFigures
from queueledger.reconciler.status.ledger_reader import LedgerReader
from queueledger.reconciler.status.namespace_usage import NamespaceUsageWriter
from queueledger.reconciler.tree.controller import run_queues
from queueledger.runtime import http
from queueledger.runtime.ledger_metrics import run_ledger_metrics
from queueledger.runtime.stores import Stores
from queueledger.settings import Role, Settings
from queueledger.supervision import Supervisor, together
from queueledger.telemetry.metrics import LEADING, WORKING

logger = logging.getLogger(__name__)

Part = Callable[[Callable[[], None]], Awaitable[None]]
"""Runs until it fails, and calls its argument once it is working."""


async def run_service(settings: Settings, roles: Collection[Role] = tuple(Role)) -> None:
    """Run until cancelled."""
    async with AsyncExitStack() as held:
        listener = held.enter_context(http.listen(settings.host, settings.port, "--port"))
        cluster = await held.enter_async_context(Cluster.connect(settings.kubeconfig))
        stores = await held.enter_async_context(Stores.open(settings))
        cache = await held.enter_async_context(ClusterCache.open(cluster, settings))
        service = _Roles(set(roles), cache, stores)
        supervisor, backend = service.supervisor, service.backend
        app = _api_app(supervisor, backend) if backend else _probes_app(supervisor)
        servers = [(app, listener, settings.cert_dir)]
        if settings.metrics_port is not None:
            private = http.listen(settings.host, settings.metrics_port, "--metrics-port")
            app = _probes_app(supervisor, tenant_metrics=True)
            servers.append((app, held.enter_context(private), None))
        port = listener.getsockname()[1]
        logger.info("running %s on %s:%d", ", ".join(roles), settings.host, port)
        await together(service.run(), *starmap(http.serve, servers))


def _api_app(supervisor: Supervisor, backend: Backend) -> FastAPI:
    # The other roles are spared the time and memory that these take.
    from queueledger.api.app import build_app
    from queueledger.console.app import add_console

    app = build_app(supervisor, backend)
    add_console(app)
    return app


def _probes_app(supervisor: Supervisor, *, tenant_metrics: bool = False) -> FastAPI:
    app = FastAPI(openapi_url=None, telemetry={"exclude": lambda _: True})
    app.include_router(probes(supervisor, tenant_metrics=tenant_metrics))
    return app


async def _attempt(part: Part, on_working: Callable[[], None]) -> None:
    """A part that fails while it is being stopped must not be started again.

    It has a task of its own, because a failed TaskGroup leaves its task looking cancelled.
    """
    try:
        await asyncio.ensure_future(part(on_working))
    except Exception:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None
        raise


class _Roles:
    def __init__(self, roles: set[Role], cache: ClusterCache, stores: Stores) -> None:
        self._settings = settings = cache.settings
        self._roles = roles
        self._cluster = cluster = cache.cluster
        self._cache = cache
        self._stores = stores
        self.supervisor = Supervisor(exit_on_fatal=not roles & {Role.ADMISSION, Role.RECONCILER})
        # The Service sends reviews to a ready pod, so it is not ready until the webhooks listen.
        if Role.ADMISSION in roles:
            self.supervisor.problems[Role.ADMISSION] = "not listening"
        self.backend = None
        if Role.API in roles:
            access = Access(cache)
            self.backend = Backend(settings, cluster, stores.database, stores.log, access)

    async def run(self) -> None:
        runners = {
            Role.COLLECTOR: self._collector,
            Role.PROJECTOR: self._projector,
            Role.RECONCILER: self._reconciler,
            Role.ADMISSION: self._admission,
        }
        parts = [run() for role, run in runners.items() if role in self._roles]
        if self._needs_database():
            parts.append(self._keep("database", self._database))
        await together(*parts)

    def _needs_database(self) -> bool:
        spared = {Role.ADMISSION, Role.COLLECTOR} if self._stores.topic else {Role.ADMISSION}
        return bool(self._roles - spared)

    async def _keep(self, name: str, part: Part, *, needs_database: bool = False) -> None:
        supervisor = self.supervisor
        supervisor.problems[name] = "starting"
        try:
            with WORKING.showing(lambda: [(int(name not in supervisor.problems), {"part": name})]):
                if needs_database:
                    await self._stores.prepared.wait()
                await supervisor.keep(
                    name, partial(_attempt, part, partial(supervisor.working, name))
                )
        finally:
            supervisor.problems.pop(name, None)

    async def _lead(self, role: Role, work: Callable[[], Awaitable[None]]) -> None:
        settings = self._settings
        name = f"queueledger-{role}"
        election = Election(self._cluster, settings.namespace, name, seconds=settings.lease_seconds)
        # A replica is ready once it knows whether it leads.
        self.supervisor.problems[name] = "starting"

        async def lead() -> None:
            self.supervisor.working(name)
            await work()

        with LEADING.showing(lambda: [(int(election.leading), {"role": role.value})]):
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
        cluster, settings = self._cluster, self._settings
        witness = RestoreDetector(cluster, settings.namespace)
        part = partial(run_collector, cluster, self._stores.log, settings, witness=witness)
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
        cache, database, prepared = self._cache, self._stores.database, self._stores.prepared

        async def work() -> None:
            figures = LedgerFigures()
            parts: dict[str, Part] = {
                "queues": partial(run_queues, cache, figures),
                "usages": lambda working: NamespaceUsageWriter(cache, figures).run(working),
                "budgets": lambda working: Budgets(cache, database, prepared.is_set).run(working),
            }
            readers: dict[str, Part] = {
                "numbers": lambda working: LedgerReader(cache, database, figures).run(working),
                "figures": partial(run_ledger_metrics, database, self._settings),
            }
            await together(
                *starmap(self._keep, parts.items()),
                *starmap(partial(self._keep, needs_database=True), readers.items()),
            )

        await self._lead(Role.RECONCILER, work)

    async def _admission(self) -> None:
        async def part(on_working: Callable[[], None]) -> None:
            def listening() -> None:
                self.supervisor.problems.pop(Role.ADMISSION, None)
                on_working()

            try:
                await run_admission(self._cache, listening, gates=[BudgetGate(self._cache)])
            finally:
                self.supervisor.problems[Role.ADMISSION] = "not listening"

        problems = self.supervisor.problems
        with WORKING.showing(
            lambda: [(int(Role.ADMISSION not in problems), {"part": "admission"})]
        ):
            await self._keep("webhooks", part)
