"""Names the user who submits a workload. The webhooks' conditions pick the requests."""

import time
from datetime import datetime

from queueledger.admission.reviews import Answer, Review, annotations_of, set_annotation
from queueledger.domain.authors import SUBMITTED_BY, SubmittedBy
from queueledger.domain.instants import instant_of


async def keep_submitter(review: Review) -> Answer:
    """Undo whatever the request does to the annotation."""
    return set_annotation(review, SUBMITTED_BY, annotations_of(review.old_object).get(SUBMITTED_BY))


async def name_submitter(review: Review) -> Answer:
    """For a user who creates an object, or gives another owner to one that a controller made."""
    old, at = review.old_object, int(time.time())
    if old:
        at = instant_of(datetime.fromisoformat(old["metadata"]["creationTimestamp"]))
    value = SubmittedBy(review.kind.kind, at, review.user_info.username)
    return set_annotation(review, SUBMITTED_BY, str(value))
