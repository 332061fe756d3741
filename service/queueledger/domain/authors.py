"""The annotations in which admission names the user who changed or deleted an object.

The chart's policies and webhooks spell them too.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

CHANGED_BY = "queueledger.io/changed-by"
DELETED_BY = "queueledger.io/deleted-by"


class ChangedBy(NamedTuple):
    """The value of `CHANGED_BY`, which differs for each write that sets it."""

    user: str
    replaced: int
    """The resourceVersion that the write replaced, or 0 for a creation."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        user, _, replaced = text.rpartition("@")
        return cls(user, int(replaced)) if user and replaced.isdecimal() else None

    def __str__(self) -> str:
        return f"{self.user}@{self.replaced}"


def without_authors(annotations: Mapping[str, str]) -> dict[str, str]:
    """The annotations that belong in a manifest."""
    return {key: text for key, text in annotations.items() if key not in (CHANGED_BY, DELETED_BY)}
