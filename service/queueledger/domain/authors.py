"""The annotations in which admission names the user who submitted, changed or deleted an object.

The chart's policies and webhooks spell them too.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

CHANGED_BY = "queueledger.io/changed-by"
DELETED_BY = "queueledger.io/deleted-by"
SUBMITTED_BY = "queueledger.io/submitted-by"

_SUBMITTED_BY = re.compile(r"([A-Za-z]+) ([0-9]{1,12}) (.+)", re.DOTALL)
_SUBMISSION_SECONDS = 120
"""Allows for other webhooks' time, and for admission's clock differing from the API server's."""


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


class SubmittedBy(NamedTuple):
    """The value of `SUBMITTED_BY`.

    Controllers copy annotations to what they make, and users copy manifests. The kind and the time
    tie a value to one object, so the policy need not refuse such a copy: it just means nothing.
    """

    kind: str
    at: int
    user: str

    @classmethod
    def read(cls, text: str, kind: str, created: int) -> Self | None:
        """None unless it is about this object, which is exactly when the policy has checked it."""
        match = _SUBMITTED_BY.fullmatch(text)
        if match and match[1] == kind and abs(int(match[2]) - created) <= _SUBMISSION_SECONDS:
            return cls(kind, int(match[2]), match[3])
        return None

    def __str__(self) -> str:
        return f"{self.kind} {self.at} {self.user}"


def without_authors(annotations: Mapping[str, str]) -> dict[str, str]:
    """The annotations that belong in a manifest."""
    return {key: text for key, text in annotations.items() if key not in (CHANGED_BY, DELETED_BY)}
