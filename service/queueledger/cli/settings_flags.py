"""The service's settings as flags, for the commands that work on the stores or the cluster."""

from typing import Annotated

from cyclopts import Parameter
from pydantic import ValidationError

from queueledger.domain.errors import InputError
from queueledger.settings import Settings

SettingsFlags = Annotated[Settings | None, Parameter(name="*", negative=())]


def settings_from(flags: Settings | None) -> Settings:
    """The settings from the flags. If no flag was given, they come from the environment."""
    try:
        return flags or Settings()
    except ValidationError as error:
        causes = (f"QUEUELEDGER_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise InputError("; ".join(causes)) from None
