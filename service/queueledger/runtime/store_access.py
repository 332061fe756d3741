"""Reaching the stores from a command, whether or not the service is running."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from queueledger.domain.errors import FatalError, InputError
from queueledger.embedded.locks import lock_file
from queueledger.embedded.postgres import Postgres
from queueledger.runtime.stores import Stores
from queueledger.settings import Settings
from queueledger.store.migration import current_revision, head_revision


def has_private_ledger(settings: Settings) -> bool:
    return (settings.data_dir / "postgres" / "data").is_dir()


@asynccontextmanager
async def open_stores(settings: Settings, *, create: bool = False) -> AsyncIterator[Stores]:
    """Unless asked to `create` a ledger, this changes nothing in the database."""
    async with Stores.open(settings) as stores:
        if stores.embedded:
            if not (create or has_private_ledger(settings)):
                raise InputError(
                    f"there is no ledger in {settings.data_dir}; "
                    "set QUEUELEDGER_DATABASE_URL or QUEUELEDGER_DATA_DIR"
                )
            await _join_or_start(stores.embedded, stores)
        if create:
            await stores.prepare_schema()
        else:
            await _check_schema(stores)
            stores.prepared.set()
        yield stores


async def _join_or_start(server: Postgres, stores: Stores) -> None:
    """Use the service's server if it runs. The folder's lock shows that the port is its own."""
    if (port := await port_in_use(server.directory)) is None:
        await stores.start_embedded()
    else:
        server.port = port


async def port_in_use(directory: Path) -> int | None:
    try:
        if not directory.is_dir():
            return None
        if lock := await lock_file(directory / "lock", wait_s=0):
            lock.close()
            return None
        lines = (directory / "data" / "postmaster.pid").read_text().splitlines()
    except FileNotFoundError:
        lines = []
    except OSError as error:
        raise InputError(
            f"cannot open {directory} ({error.strerror}); run this as the service's user"
        ) from None
    if len(lines) < 8 or lines[7].strip() != "ready":
        raise FatalError(f"the PostgreSQL in {directory} is starting or stopping; try again")
    return int(lines[3])


async def _check_schema(stores: Stores) -> None:
    async with stores.database.snapshot() as connection:
        revision = await connection.run_sync(current_revision)
    if revision is None:
        raise InputError("this database holds no ledger")
    if revision != head_revision():
        raise InputError(
            f"the database has schema {revision} and this version uses {head_revision()}; "
            "run `queueledger migrate`, or use the version that the service runs"
        )
