"""Refusing new workloads in NamespaceQueues while a Budget blocks, from the BudgetBlock alone.

Whatever goes wrong lets work through, since a block lapses unless the reconciler renews it. The
policy `queueledger-budgets` reads the same object, and covers a blocked tenant's other queues.
"""

import time
from collections.abc import Sequence

from queueledger.admission.reviews import Review
from queueledger.domain.instants import instant_text
from queueledger.domain.pricing.budgets import BLOCKS
from queueledger.domain.queues.references import tenant_of
from queueledger.kube.cache import ClusterCache


class BudgetGate:
    def __init__(self, cache: ClusterCache) -> None:
        self._blocks, self._namespaces = cache.budget_blocks, cache.namespaces

    def __call__(self, review: Review, queues: Sequence[str]) -> str | None:
        spec = (self._blocks.get(BLOCKS) or {}).get("spec", {})
        blocks = [spec.get("queues", {}).get(queue) for queue in queues]
        namespace = self._namespaces.get(review.namespace)
        # The policy knows which owners it has admitted, so what has an owner is left to it.
        if namespace and not (review.object or {})["metadata"].get("ownerReferences"):
            tenant = tenant_of(review.namespace, namespace["metadata"].get("labels"))
            blocks.append(spec.get("tenants", {}).get(tenant))
        now = instant_text(int(time.time()))
        return next((each["message"] for each in blocks if each and now < each["until"]), None)
