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
    """Run the service. Each flag is also a QUEUELEDGER_* variable.

    Parameters
    ----------
    role
        A role to run; repeat it for several. Default: all.
    """
    settings = settings_from(flags)
    roles = role or list(Role)
    configure_logging(settings.log_level, settings.log_format == "json", settings.secrets())
    about = {"k8s.cluster.name": settings.cluster_name, "queueledger.roles": ",".join(roles)}
    with exporting(about, settings.trace_ratio):
        run_until_signalled(run_service(settings, roles))


def migrate(*, flags: SettingsFlags = None) -> None:
    """Bring the database's schema up to date. `run` does this too."""
    try:
        asyncio.run(_migrate(settings_from(flags)))
    except DATABASE_ERRORS as error:
        raise QueueledgerError(f"cannot migrate the database: {describe(error)}") from error
    print(f"The schema is at revision {head_revision()}.")


async def _migrate(settings: Settings) -> None:
    async with Stores.open(settings) as stores:
        await stores.prepare()
