"""Names the user who creates or edits a NamespaceQueue, in the write itself."""

from queueledger.admission.reviews import Answer, Review, annotations_of, set_annotation
from queueledger.domain.authors import CHANGED_BY, ChangedBy, without_authors
from queueledger.kube.client import Object


async def review_change(review: Review) -> Answer:
    """A write that edits nothing keeps the annotation, so applying a manifest again is a no-op."""
    new, old = review.object or {}, review.old_object
    if old and _edited_part(old) == _edited_part(new):
        wanted = annotations_of(old).get(CHANGED_BY)
    else:
        replaced = int(old["metadata"]["resourceVersion"]) if old else 0
        wanted = str(ChangedBy(review.user_info.username, replaced))
    return set_annotation(review, CHANGED_BY, wanted)


def _edited_part(holder: Object) -> object:
    labels = holder["metadata"].get("labels") or {}
    return holder.get("spec"), labels, without_authors(annotations_of(holder))
