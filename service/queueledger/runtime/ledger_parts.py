"""The parts of the service that use the log or the database."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Self

from queueledger.collector.restore_detector import RestoreDetector
from queueledger.collector.watch_loop import run_collector
from queueledger.domain.errors import FatalError
from queueledger.embedded.errors import ServerError
from queueledger.kube.cache import ClusterCache
from queueledger.kube.leader_election import Election
from queueledger.projector.embedded_log import DirectLog
from queueledger.projector.kafka_consumer import run_projector
from queueledger.reconciler.budgets.controller import Budgets
from queueledger.reconciler.status.figures import LedgerFigures
from queueledger.reconciler.status.ledger_reader import LedgerReader
from queueledger.runtime.activity_metrics import run_activity_metrics
from queueledger.runtime.end_metrics import run_end_metrics
from queueledger.runtime.ledger_metrics import run_ledger_metrics
from queueledger.runtime.rolling_upgrade import record_for_earlier_version
from queueledger.runtime.share_metrics import run_share_metrics
from queueledger.runtime.stores import Stores
from queueledger.supervision import together


class LedgerParts:
    def __init__(self, cache: ClusterCache, stores: Stores) -> None:
        self.stores = stores
        self._cache = cache
        self._collecting = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(cls, cache: ClusterCache) -> AsyncIterator[Self]:
        async with Stores.open(cache.settings) as stores:
            yield cls(cache, stores)

    async def database(self, on_working: Callable[[], None]) -> None:
        try:
            await self.stores.prepare()
        except ServerError as error:
            raise FatalError(str(error)) from error
        on_working()
        if self.stores.embedded:
            raise await self.stores.embedded.exited()

    async def collector(self, election: Election, on_working: Callable[[], None]) -> None:
        cluster, settings = self._cache.cluster, self._cache.settings
        witness = RestoreDetector(cluster, settings.namespace)
        async with self._collecting:
            await run_collector(
                cluster,
                self.stores.log,
                settings,
                on_working,
                witness=witness,
                may_lead=election.confirmed,
            )

    async def collector_during_upgrade(self, election: Election) -> None:
        if isinstance(log := self.stores.log, DirectLog):
            await record_for_earlier_version(self._cache, log, election, self._collecting)

    async def projector(self, on_working: Callable[[], None]) -> None:
        assert self.stores.topic
        await self.stores.prepared.wait()
        settings = self._cache.settings
        workers = min(settings.projector_workers, settings.partitions, os.process_cpu_count() or 1)
        await run_projector(self.stores.topic, self.stores.database, on_working, workers)

    async def budgets(self, on_working: Callable[[], None]) -> None:
        await Budgets(self._cache, self.stores.database, self.stores.prepared.is_set).run(
            on_working
        )

    async def numbers(self, figures: LedgerFigures, on_working: Callable[[], None]) -> None:
        await self.stores.prepared.wait()
        await LedgerReader(self._cache, self.stores.database, figures).run(on_working)

    async def metrics(self, on_working: Callable[[], None]) -> None:
        await self.stores.prepared.wait()
        await together(
            run_ledger_metrics(self.stores.database, self._cache, on_working),
            run_end_metrics(self.stores.database, self._cache.settings),
            run_share_metrics(self.stores.database, self._cache),
            run_activity_metrics(self.stores.database, self._cache.settings),
        )
