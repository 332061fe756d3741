"""Runs every check in order, and skips those that depend on one that failed."""

from queueledger.doctor import cluster as in_cluster
from queueledger.doctor import stores as in_stores
from queueledger.doctor.findings import Check, CheckResult, Finding, findings_of
from queueledger.doctor.leftovers import leftovers
from queueledger.doctor.logins import logins
from queueledger.doctor.permissions import permissions
from queueledger.doctor.queues import queues
from queueledger.doctor.scope import scope
from queueledger.domain.errors import FatalError
from queueledger.kube.client import Cluster
from queueledger.runtime.store_access import open_stores
from queueledger.runtime.stores import topic_of
from queueledger.settings import Settings
from queueledger.telemetry.logs import redacted

_REACH_CLUSTER = "check the kubeconfig with `kubectl version`"
_REACH_KAFKA = "check QUEUELEDGER_KAFKA_BOOTSTRAP, the credentials and the CA file"
_REACH_DATABASE = "check QUEUELEDGER_DATABASE_URL, and that the server is up"


class Doctor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.findings: list[tuple[str, Finding]] = []

    async def run(self) -> None:
        try:
            async with Cluster.chosen_by(self._settings) as cluster:
                await self._cluster(cluster)
        except FatalError as error:
            self._note("kubernetes", Finding(CheckResult.FAILED, str(error)))
        await self._stores()

    async def _cluster(self, cluster: Cluster) -> None:
        settings = self._settings
        if await self._passes("kubernetes", in_cluster.kubernetes(cluster), _REACH_CLUSTER):
            for name, check in {
                "volcano": in_cluster.volcano(cluster, settings),
                "scheduler": in_cluster.scheduler(cluster, settings),
                "queues": queues(cluster, settings),
                "scope": scope(cluster, settings),
                "installation": in_cluster.installation(cluster),
                "mirrors": leftovers(cluster),
                "permissions": permissions(cluster, settings),
                "webhook": in_cluster.webhook(cluster),
                "logins": logins(cluster),
            }.items():
                await self._passes(name, check, _REACH_CLUSTER)

    async def _stores(self) -> None:
        if (topic := topic_of(self._settings)) is None:
            self._note("topic", Finding(CheckResult.SKIPPED, "Kafka is not configured"))
        elif not await self._passes("topic", in_stores.log_topic(topic), _REACH_KAFKA):
            topic = None
        if await self._passes("schema", in_stores.schema(self._settings), _REACH_DATABASE):
            async with open_stores(self._settings) as stores:
                database = stores.database
                await self._passes("lag", in_stores.lag(database, self._settings), _REACH_DATABASE)
                if topic:
                    await self._passes("lag", in_stores.backlog(database, topic), _REACH_KAFKA)

    async def _passes(self, name: str, check: Check, fix: str) -> bool:
        found = await findings_of(check, fix)
        for finding in found:
            self._note(name, finding)
        return all(finding.result in (CheckResult.OK, CheckResult.WARNING) for finding in found)

    def _note(self, name: str, finding: Finding) -> None:
        detail = redacted(finding.detail, self._settings.secrets())
        self.findings.append((name, finding._replace(detail=detail)))
