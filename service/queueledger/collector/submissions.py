"""Reads the annotation in which admission names the user who submitted a workload."""

from typing import NamedTuple

from queueledger.collector.metadata import Metadata, clean
from queueledger.domain.authors import SUBMITTED_BY, SubmittedBy
from queueledger.domain.instants import Instant, instant_of


class Submission(NamedTuple):
    """It is true if the policy was in force when the object was `created`."""

    user: str
    created: Instant


def submission_of(kind: str, metadata: Metadata) -> Submission | None:
    if not (text := metadata.annotations.get(SUBMITTED_BY)):
        return None
    created = instant_of(metadata.creation_timestamp)
    found = SubmittedBy.read(text, kind, created)
    return Submission(clean(found.user), created) if found else None
