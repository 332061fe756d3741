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
from queueledger.kube.informer import Informer


class BudgetGate:
    def __init__(self, cache: ClusterCache, *, follows_budgets: bool = False) -> None:
        """A process that `follows_budgets` need not watch for blocks until a Budget exists."""
        self._cache, self._namespaces = cache, cache.namespaces
        self._blocks: Informer | None = None
        if follows_budgets:
            cache.budgets.subscribe(lambda _before, _after: self._watch_blocks())
        else:
            self._watch_blocks()

    def _watch_blocks(self) -> None:
        self._blocks = self._cache.budget_blocks

    def __call__(self, review: Review, queues: Sequence[str]) -> str | None:
        spec = ((self._blocks and self._blocks.get(BLOCKS)) or {}).get("spec", {})
        blocks = [spec.get("queues", {}).get(queue) for queue in queues]
        namespace = self._namespaces.get(review.namespace)
        # The policy knows which owners it has admitted, so what has an owner is left to it.
        if namespace and not (review.object or {})["metadata"].get("ownerReferences"):
            tenant = tenant_of(review.namespace, namespace["metadata"].get("labels"))
            blocks.append(spec.get("tenants", {}).get(tenant))
        now = instant_text(int(time.time()))
        return next((each["message"] for each in blocks if each and now < each["until"]), None)
