"""`queueledger run`."""

from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.runtime.process import run_roles
from queueledger.runtime.service import run_service
from queueledger.settings import Role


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
    run_roles(settings, roles, run_service(settings, roles))
