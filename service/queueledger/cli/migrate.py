"""`queueledger migrate`."""

import asyncio

from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.domain.errors import QueueledgerError
from queueledger.runtime.stores import Stores
from queueledger.settings import Settings
from queueledger.store.database import DATABASE_ERRORS
from queueledger.store.migration import head_revision
from queueledger.supervision import describe
from queueledger.telemetry.logs import configure_logging


def migrate(*, flags: SettingsFlags = None) -> None:
    """Upgrade the database schema. `run` also does this when it starts."""
    settings = settings_from(flags)
    configure_logging(settings.log_level, settings.log_format == "json", settings.secrets())
    try:
        asyncio.run(_migrate(settings))
    except DATABASE_ERRORS as error:
        raise QueueledgerError(f"cannot migrate the database: {describe(error)}") from error
    print(f"The schema is at revision {head_revision()}.")


async def _migrate(settings: Settings) -> None:
    async with Stores.open(settings) as stores:
        await stores.prepare()
