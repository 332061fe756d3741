"""`queueledger run` and `queueledger migrate`."""

import asyncio
from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.domain.errors import QueueledgerError
from queueledger.runtime.process import run_until_signalled
from queueledger.runtime.service import run_service
from queueledger.runtime.stores import Stores
from queueledger.settings import Role, Settings
from queueledger.store.database import DATABASE_ERRORS
from queueledger.store.migration import head_revision
from queueledger.supervision import describe
from queueledger.telemetry.export import exporting
from queueledger.telemetry.logs import configure_logging


def run(
    *,
    role: Annotated[list[Role] | None, Parameter(negative=())] = None,
    flags: SettingsFlags = None,
) -> None:
    """Run the queueledger service. Each setting can also be a QUEUELEDGER_* variable.

    Parameters
    ----------
    role
        A role to run in this process. Repeat the flag for several. Default: all roles.
    """
    settings = settings_from(flags)
    roles = role or list(Role)
    configure_logging(settings.log_level, settings.log_format == "json", settings.secrets())
    attributes = {"k8s.cluster.name": settings.cluster_name, "queueledger.roles": ",".join(roles)}
    with exporting(attributes, settings.trace_ratio):
        run_until_signalled(run_service(settings, roles))


def migrate(*, flags: SettingsFlags = None) -> None:
    """Upgrade the database schema. `run` also does this when it starts."""
    try:
        asyncio.run(_migrate(settings_from(flags)))
    except DATABASE_ERRORS as error:
        raise QueueledgerError(f"cannot migrate the database: {describe(error)}") from error
    print(f"The schema is at revision {head_revision()}.")


async def _migrate(settings: Settings) -> None:
    async with Stores.open(settings) as stores:
        await stores.prepare()
