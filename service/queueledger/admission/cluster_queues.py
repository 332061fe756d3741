"""Tells an administrator at once what queueledger's annotations on a Queue will do."""

from queueledger.admission.reviews import ALLOW, Answer, Review
from queueledger.domain.queues.converters import cluster_queue_of
from queueledger.domain.queues.opt_in import in_use_warning
from queueledger.kube.client import Cluster
from queueledger.kube.workloads import queue_users


async def review_queue(cluster: Cluster, review: Review) -> Answer:
    queue = cluster_queue_of(review.object or {})
    if queue.invalid_caps:
        return Answer(queue.invalid_caps)
    is_opted_in = review.old_object and not cluster_queue_of(review.old_object).allowed
    if is_opted_in and queue.allowed and (users := (await queue_users(cluster)).get(queue.name)):
        return Answer(warnings=in_use_warning(queue.name, users))
    return ALLOW
