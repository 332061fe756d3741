"""`queueledger run`: the roles, wired to their adapters and run side by side.

Libraries take most of the time to start, so a role's modules are imported only if it runs.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from itertools import starmap

from queueledger.kube.cache import ClusterCache
from queueledger.kube.leader_election import Election
from queueledger.reconciler.status.figures import LedgerFigures
from queueledger.reconciler.status.namespace_usage import NamespaceUsageWriter
from queueledger.reconciler.tree.controller import run_queues
from queueledger.runtime.api_process import ApiProcess
from queueledger.runtime.cluster_access import open_cluster
from queueledger.runtime.listening import listen
from queueledger.runtime.probes import Probes
from queueledger.settings import Role, Settings
from queueledger.supervision import Part, PartHealth, Supervisor, together, wait_at_most
from queueledger.telemetry.metrics import LEADING
lazy from queueledger.admission import run_admission
lazy from queueledger.admission.budgets import BudgetGate
lazy from queueledger.reconciler.budgets.dispatcher import Dispatcher
lazy from queueledger.runtime.api_role import serve_api
lazy from queueledger.runtime.ledger_parts import LedgerParts

logger = logging.getLogger(__name__)

_QUEUES_FIRST_SECONDS = 10


async def run_service(settings: Settings, roles: Collection[Role] = tuple(Role)) -> None:
    """Run until cancelled."""
    async with AsyncExitStack() as held:
        listener = held.enter_context(listen(settings.host, settings.port, "--port"))
        supervisor = Supervisor(exit_on_fatal=not {Role.ADMISSION, Role.RECONCILER} & set(roles))
        cache = await held.enter_async_context(open_cluster(settings, supervisor))
        if context := cache.cluster.configuration.context:
            logger.info("using %s", context)
            # The API's process reads the kubeconfig whenever it starts.
            settings = settings.model_copy(update={"context": context.name})
        service = _Roles(set(roles), cache, supervisor, held)
        probes = Probes(supervisor)
        if Role.API not in roles:
            servers = [probes.serve(listener, settings.cert_dir)]
        elif set(roles) == {Role.API}:
            servers = [serve_api(cache, (await service.ledger()).stores, listener, probes.answer)]
        else:
            child = held.enter_context(ApiProcess.prepared(settings, listener, probes))
            servers = [service.keep_with_ledger(Role.API, lambda ledger: child.part(ledger.stores))]
        if settings.metrics_port is not None:
            private = listen(settings.host, settings.metrics_port, "--metrics-port")
            held.enter_context(private)
            servers.append(probes.serve_metrics_port(private, settings.metrics_token_file))
        port = listener.getsockname()[1]
        logger.info("running %s on %s:%d", ", ".join(roles), settings.host, port)
        await together(service.run(), *servers)


class _Roles:
    def __init__(
        self, roles: set[Role], cache: ClusterCache, supervisor: Supervisor, held: AsyncExitStack
    ) -> None:
        self._settings = cache.settings
        self._roles = roles
        self._cache = cache
        self._supervisor = supervisor
        self._held = held
        self._ledger: LedgerParts | None = None
        self._opening = asyncio.Lock()
        self._ledger_wanted = asyncio.Event()
        if roles - {Role.RECONCILER, Role.ADMISSION}:
            self._ledger_wanted.set()

    async def run(self) -> None:
        runners = {
            Role.COLLECTOR: self._collector,
            Role.PROJECTOR: self._projector,
            Role.RECONCILER: self._reconciler,
            Role.ADMISSION: self._admission,
        }
        parts = [run() for role, run in runners.items() if role in self._roles]
        spared = {Role.ADMISSION, *([Role.COLLECTOR] if self._settings.kafka_bootstrap else [])}
        if self._roles - spared:
            parts.append(self.keep_with_ledger("database", lambda ledger: ledger.database))
        await together(*parts)

    async def ledger(self) -> LedgerParts:
        """Queues and admission need no store, so they start before its libraries are imported."""
        async with self._opening:
            if self._ledger is None:
                await wait_at_most(self._ledger_wanted, _QUEUES_FIRST_SECONDS)
                # The first use of the name imports its module.
                opening = await asyncio.to_thread(lambda: LedgerParts.open(self._cache))
                self._ledger = await self._held.enter_async_context(opening)
            return self._ledger

    async def keep_with_ledger(self, name: str, choose: Callable[[LedgerParts], Part]) -> None:
        async def part(on_working: Callable[[], None]) -> None:
            await choose(await self.ledger())(on_working)

        await self._supervisor.keep(name, part)

    @contextmanager
    def _election(
        self, role: Role, *, fenced: bool = False
    ) -> Iterator[tuple[Election, PartHealth]]:
        """A replica is ready once it knows whether it leads."""
        cluster, settings, name = self._cache.cluster, self._settings, f"queueledger-{role}"
        election = Election(
            cluster, settings.namespace, name, seconds=settings.lease_seconds, fenced=fenced
        )
        with (
            LEADING.showing(lambda: [(int(election.leading), {"role": role.value})]),
            self._supervisor.part(name) as health,
        ):
            yield election, health

    async def _collector(self) -> None:
        with self._election(Role.COLLECTOR, fenced=True) as (election, health):
            ledger = await self.ledger()
            lead = partial(
                self._supervisor.keep, Role.COLLECTOR, partial(ledger.collector, election)
            )
            await together(
                election.run(lead, health.working), ledger.collector_during_upgrade(election)
            )

    async def _projector(self) -> None:
        # Without Kafka, whoever appends to the log projects.
        if self._settings.kafka_bootstrap:
            await self.keep_with_ledger(Role.PROJECTOR, lambda ledger: ledger.projector)

    async def _reconciler(self) -> None:
        cache, keep = self._cache, self._supervisor.keep

        async def usages(figures: LedgerFigures, on_working: Callable[[], None]) -> None:
            await wait_at_most(figures.wanted, _QUEUES_FIRST_SECONDS)
            await NamespaceUsageWriter(cache, figures).run(on_working)

        async def work() -> None:
            figures = LedgerFigures(wanted=self._ledger_wanted)
            with_ledger: dict[str, Callable[[LedgerParts], Part]] = {
                "budgets": lambda ledger: ledger.budgets,
                "numbers": lambda ledger: partial(ledger.numbers, figures),
                "figures": lambda ledger: ledger.metrics,
            }
            await together(
                keep("queues", partial(run_queues, cache, figures)),
                keep("usages", partial(usages, figures)),
                keep("alerts", lambda working: Dispatcher(cache).run(working)),
                *starmap(self.keep_with_ledger, with_ledger.items()),
            )

        def decided() -> None:
            health.working()
            if not election.leading:
                self._ledger_wanted.set()

        with self._election(Role.RECONCILER) as (election, health):
            await election.run(work, decided)

    async def _admission(self) -> None:
        gate = BudgetGate(self._cache, follows_budgets=Role.RECONCILER in self._roles)
        await self._supervisor.keep(
            Role.ADMISSION, partial(run_admission, self._cache, gates=[gate])
        )
