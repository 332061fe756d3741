"""The error that local servers raise."""

from queueledger.domain.errors import FatalError


class ServerError(FatalError):
    """A local server could not be installed or run; the message says why."""
