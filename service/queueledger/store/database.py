"""Connections to PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal, Self, cast

import asyncpg
import msgspec
from sqlalchemy import event
from sqlalchemy.engine import AdaptedConnection
from sqlalchemy.exc import DBAPIError, InvalidatePoolError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.pool import ConnectionPoolEntry

from queueledger.store.hosts import urls_by_host
from queueledger.store.system_trust import system_trust
from queueledger.supervision import describe

if TYPE_CHECKING:
    type Driver = asyncpg.Connection[asyncpg.Record]
else:
    Driver = asyncpg.Connection

type Connection = AsyncConnection
"""Other packages pass a `Connection` or a `Driver` to this one, and run no SQL on either."""

DATABASE_ERRORS = (
    DBAPIError,
    PoolTimeoutError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
)
"""What an outage of the database can raise."""

STATEMENT_SECONDS = 120
LONG_SECONDS = 86_400
"""The limit on a statement that reads a whole table."""
_CONNECT_SECONDS = 10
_PING_SECONDS = 5
_RECYCLE_SECONDS = 60

_SETTINGS = {
    "timezone": "UTC",
    # JIT compilation takes longer than any of our queries.
    "jit": "off",
    # A paused projector must not keep its partition locked from its successor.
    "idle_in_transaction_session_timeout": "30s",
    # A writer waits for a lock, and must then see what its holder has committed.
    "default_transaction_isolation": "read committed",
    # The digest hashes rows as text.
    "bytea_output": "hex",
    # Advisory locks last as long as the session, and a listener holds back the queue of
    # notifications. So a session must survive being idle, but end when its client is gone.
    "idle_session_timeout": "0",
    "tcp_keepalives_idle": "30",
    "tcp_user_timeout": "120s",
}
# A statement, since poolers refuse start-up parameters that they do not know. A close or an
# import that has been acknowledged must be on disk, whatever the server's default.
_CONFIGURE = """
SELECT set_config(name, value, false) FROM (
    SELECT * FROM unnest($1::text[], $2::text[])
    UNION ALL
    SELECT 'synchronous_commit', 'local' WHERE current_setting('synchronous_commit') = 'off'
) AS settings (name, value)
"""
_READING = {
    # The best plan depends on the window and filters, which a generic one cannot see.
    "plan_cache_mode": "force_custom_plan",
    # A query takes one core. With more, the planner would rather scan all holdings than an index.
    "max_parallel_workers_per_gather": "0",
}
# Closing a month can compute for minutes between two statements. It blocks no writer.
_LONG_SNAPSHOT = "SET LOCAL idle_in_transaction_session_timeout = '10min'"


class WrongPasswordError(Exception):
    pass


class NoPrimaryError(OSError):
    """An `OSError`, so that it is treated as an outage: a failover may be under way."""


async def require_primary(driver: Driver) -> None:
    """A standby or a demoted primary refuses writes, and may answer reads from an old state."""
    if await driver.fetchval("SHOW transaction_read_only", timeout=_PING_SECONDS) == "on":
        raise NoPrimaryError(
            "the database server is read-only; QUEUELEDGER_DATABASE_URL must lead to the primary"
        )


async def driver_of(connection: AsyncConnection) -> Driver:
    return cast(Driver, (await connection.get_raw_connection()).driver_connection)


def columns_of(rows: Iterable[Sequence[object]]) -> list[tuple[object, ...]]:
    """Transpose the rows into one array for each column, as `unnest` takes them."""
    return list(zip(*rows, strict=True))


def array_literal(numbers: Sequence[object]) -> str:
    """The driver sends it several times faster than a list, whose items it converts one by one."""
    return f"{{{msgspec.json.encode(numbers)[1:-1].decode()}}}"


async def accepts_connections(url: str) -> bool:
    """For a local server that is starting. Raises `WrongPasswordError`."""
    try:
        driver = await asyncpg.connect(url, ssl=False, timeout=_CONNECT_SECONDS)
    except OSError, asyncpg.CannotConnectNowError, asyncpg.PostgresConnectionError:
        return False
    except asyncpg.InvalidPasswordError as error:
        raise WrongPasswordError from error
    await driver.close()
    return True


async def commit_without_flush(driver: Driver) -> None:
    """For a transaction that nothing depends on until a later commit, which flushes it too."""
    await driver.execute("SET LOCAL synchronous_commit = off")


def scans(value: Literal["on", "off"]) -> str:
    """The statement that allows or forbids reading whole tables, for one transaction."""
    names = ["enable_seqscan", "enable_hashjoin", "enable_mergejoin", "enable_bitmapscan"]
    return f"SELECT set_config(name, '{value}', true) FROM unnest(ARRAY{names}) AS name"


@asynccontextmanager
async def bitmap_scans(driver: Driver) -> AsyncIterator[None]:
    """Within a transaction, make the planner use a GIN index, which has no other kind of scan."""
    choose = (
        "SELECT set_config('enable_seqscan', $1, true), set_config('enable_bitmapscan', $2, true)"
    )
    [before] = await driver.fetch(
        "SELECT current_setting('enable_seqscan'), current_setting('enable_bitmapscan')"
    )
    await driver.execute(choose, "off", "on")
    yield
    await driver.execute(choose, *before)


def _ping(connection: AdaptedConnection, entry: ConnectionPoolEntry, _proxy: object) -> None:
    """SQLAlchemy's own ping would pass on a standby, and wait minutes on a silent connection."""
    if entry.info.get("used"):
        try:
            connection.run_async(require_primary)
        except DATABASE_ERRORS as error:
            connection.driver_connection.terminate()
            raise InvalidatePoolError from error
    entry.info["used"] = True


def _terminate(connection: AdaptedConnection, _entry: ConnectionPoolEntry) -> None:
    """Closing waits for the server, and so for minutes if the connection has gone silent."""
    connection.driver_connection.terminate()


class Database:
    """`url` may be a function, for a server whose address is not known until it has started."""

    def __init__(self, url: str | Callable[[], str], *, schema: str | None = None) -> None:
        self.url = url
        self._settings = _SETTINGS if schema is None else {**_SETTINGS, "search_path": schema}
        self._primary = ""
        """The URL of the host that last took writes."""
        self.engine = self._pool(**_READING)
        # A separate pool, so that slow queries cannot leave the projector without a connection.
        self._writers = self._pool()

    def _pool(self, **settings: str) -> AsyncEngine:
        engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=partial(self.connect, **settings),
            pool_size=8,
            max_overflow=12,
            pool_timeout=20,
            # A DNS name or a proxy can move to a new primary, and leave old connections open.
            pool_recycle=_RECYCLE_SECONDS,
            hide_parameters=True,
        )
        event.listen(engine.sync_engine, "checkout", _ping)
        event.listen(engine.sync_engine, "close", _terminate)
        return engine

    @classmethod
    @asynccontextmanager
    async def open(
        cls, url: str | Callable[[], str], *, schema: str | None = None
    ) -> AsyncIterator[Self]:
        """Nothing connects until it is used."""
        database = cls(url, schema=schema)
        try:
            yield database
        finally:
            await database.engine.dispose()
            await database._writers.dispose()

    @property
    def address(self) -> str:
        return self.url if isinstance(self.url, str) else self.url()

    async def connect(self, **settings: str) -> Driver:
        """A connection to the primary, outside the pool.

        asyncpg has one timeout for all of a URL's hosts, so a silent one would hide the rest.
        """
        urls, failures = urls_by_host(self.address), []
        for host, url in sorted(urls.items(), key=lambda each: each[1] != self._primary):
            try:
                driver = await self._connect_to(url, self._settings | settings)
            except DATABASE_ERRORS as error:
                if len(urls) == 1:
                    raise
                failures.append(f'"{host}": {describe(error)}')
            else:
                self._primary = url
                return driver
        raise NoPrimaryError(f"no database server takes writes: {'; '.join(failures)}")

    async def _connect_to(self, url: str, settings: Mapping[str, str]) -> Driver:
        """asyncpg reads the URL, so libpq's options work."""
        driver: Driver = await asyncpg.connect(
            url,
            ssl=await system_trust(url),
            timeout=_CONNECT_SECONDS,
            command_timeout=STATEMENT_SECONDS,
            server_settings={"application_name": "queueledger"},
        )
        try:
            names, values = zip(*settings.items(), strict=True)
            await driver.execute(_CONFIGURE, names, values, timeout=_CONNECT_SECONDS)
            await require_primary(driver)
        except BaseException:
            driver.terminate()
            raise
        return driver

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Driver]:
        """A connection of its own, for long work outside any transaction."""
        driver = await self.connect()
        try:
            yield driver
        finally:
            driver.terminate()

    @asynccontextmanager
    async def snapshot(self, *, scratch: bool = False) -> AsyncIterator[AsyncConnection]:
        """Reads that all see the ledger at one moment. `scratch` allows temporary tables."""
        async with self.engine.connect() as connection:
            await connection.execution_options(
                isolation_level="REPEATABLE READ", postgresql_readonly=not scratch
            )
            # This also sends the BEGIN, which SQLAlchemy defers.
            await connection.exec_driver_sql(_LONG_SNAPSHOT)
            async with _left_if_silent(connection, TimeoutError):
                yield connection

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[Driver]:
        """A transaction on the driver itself, which COPY needs."""
        async with self._writers.begin() as connection:
            # This also sends the BEGIN, which SQLAlchemy defers. Every write looks rows up by key,
            # but the statistics of a young or fast-growing table suggest scanning it.
            await connection.exec_driver_sql(scans("off"))
            async with _left_if_silent(connection, TimeoutError, asyncio.CancelledError):
                yield await driver_of(connection)


@asynccontextmanager
async def _left_if_silent(
    connection: AsyncConnection, *signs: type[BaseException]
) -> AsyncIterator[None]:
    """If the connection has gone silent, a rollback would wait for as long again."""
    try:
        yield
    except signs:
        await connection.invalidate()
        raise
