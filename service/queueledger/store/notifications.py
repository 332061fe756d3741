"""Telling readers whose holdings a commit has changed, so that none has to poll."""

import asyncio
from collections.abc import Callable, Collection

from queueledger.store.database import Database, Driver, require_primary
from queueledger.telemetry.tracing import resumed, traceparent_of

_CHANNEL = "queueledger"
_PING_SECONDS = 10


async def announce(driver: Driver, namespaces: Collection[tuple[str, str]]) -> None:
    """Sent on commit, for each (cluster, namespace); "" stands for cluster-scoped objects."""
    if namespaces:
        cause = traceparent_of()
        await driver.execute(
            f"SELECT pg_notify('{_CHANNEL}', key) FROM unnest($1::text[]) AS key",
            [f"{cause} {cluster}/{namespace}" for cluster, namespace in namespaces],
        )


async def announce_all(driver: Driver) -> None:
    rows = await driver.fetch("SELECT DISTINCT cluster, namespace FROM accounts")
    await announce(driver, [(row[0], row[1]) for row in rows])


async def listen(
    database: Database, on_listening: Callable[[], None], on_change: Callable[[str, str], None]
) -> None:
    """Report changes until the connection fails or its server is demoted.

    Changes before `on_listening` are missed.
    """

    def notified(_driver: object, _pid: int, _channel: str, key: object) -> None:
        cause, _, place = str(key).partition(" ")
        cluster, _, namespace = place.partition("/")
        with resumed(cause):
            on_change(cluster, namespace)

    async with database.session() as driver:
        await driver.add_listener(_CHANNEL, notified)
        on_listening()
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await require_primary(driver)
