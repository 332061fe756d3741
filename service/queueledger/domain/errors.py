"""Errors whose message is meant for a person."""


class QueueledgerError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class InputError(QueueledgerError, ValueError):
    """What a user or an object gave us cannot be used."""


class ForbiddenError(QueueledgerError):
    """The caller is known but may not do this."""


class NotFoundError(QueueledgerError):
    """There is no such thing, or none that the caller may know of."""


class IntegrityError(QueueledgerError):
    """A copy of the log differs from what was recorded. The message says where."""


class FatalError(QueueledgerError):
    """Retrying cannot help, and going on could give a wrong ledger."""
