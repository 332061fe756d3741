"""Refusing new workloads under an exhausted Budget, from its status alone.

Whatever goes wrong lets work through: a Budget blocks only while the reconciler renews a Lease,
which it does only while the ledger is up to date.
"""

import time
from collections.abc import Sequence
from datetime import datetime

from queueledger.admission.reviews import Review
from queueledger.domain.pricing.budgets import BudgetState, state_of
from queueledger.domain.queues.references import tenant_of
from queueledger.kube.cache import ClusterCache


class BudgetGate:
    def __init__(self, cache: ClusterCache) -> None:
        self._budgets, self._namespaces = cache.budgets, cache.namespaces
        self._leases = cache.budget_lease

    def __call__(self, review: Review, queues: Sequence[str]) -> str | None:
        now = int(time.time())
        if not self._statuses_are_current(now):
            return None
        namespace = self._namespaces.get(review.namespace)
        tenant = namespace and tenant_of(review.namespace, namespace["metadata"].get("labels"))
        for (_, name), budget in self._budgets.objects.items():
            spec = budget["spec"]
            applies = spec["tenant"] == tenant if "tenant" in spec else spec["queue"] in queues
            if applies and state_of(budget, now) is BudgetState.BLOCKING:
                whose = f"tenant {tenant}" if "tenant" in spec else f"queue {spec['queue']}"
                return (
                    f"the Budget {name} of {whose} is used up; new workloads are refused until "
                    f"{budget['status']['to']}, or until an administrator raises it"
                )
        return None

    def _statuses_are_current(self, now: int) -> bool:
        return any(
            abs(now - datetime.fromisoformat(spec["renewTime"]).timestamp())
            <= spec.get("leaseDurationSeconds", 0)
            for lease in self._leases.objects.values()
            if "renewTime" in (spec := lease.get("spec", {}))
        )
