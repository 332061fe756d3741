"""Refusing new workloads under an exhausted Budget, from its status alone.

Whatever goes wrong lets work through: a status counts only while the reconciler renews the Lease
that vouches for it, which it does only while the ledger is current.
"""

import time
from collections.abc import Sequence
from datetime import datetime

from queueledger.admission.reviews import Review
from queueledger.domain.pricing.budgets import LEASE, BudgetState, state_of
from queueledger.domain.queues.references import tenant_of
from queueledger.domain.queues.tree import upward
from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer
from queueledger.kube.resources import BUDGETS, LEASES, NAMESPACES, QUEUES
from queueledger.settings import Settings
from queueledger.supervision import together


class BudgetGate:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._budgets = Informer(cluster, BUDGETS)
        self._namespaces = Informer(cluster, NAMESPACES, metadata_only=True)
        self._queues = Informer(cluster, QUEUES, trim=_slim_queue)
        self._leases = Informer(
            cluster, LEASES, namespace=settings.namespace, field_selector=f"metadata.name={LEASE}"
        )

    async def run(self) -> None:
        informers = self._budgets, self._namespaces, self._queues, self._leases
        await together(*(informer.run() for informer in informers))

    def __call__(self, review: Review, queues: Sequence[str]) -> str | None:
        now = int(time.time())
        if not self._is_vouched_for(now):
            return None
        namespace = self._namespaces.get(review.namespace)
        tenant = namespace and tenant_of(review.namespace, namespace["metadata"].get("labels"))
        line = self._up_to_the_root(queues)
        for (_, name), budget in self._budgets.objects.items():
            spec = budget["spec"]
            applies = spec["tenant"] == tenant if "tenant" in spec else spec["queue"] in line
            if applies and state_of(budget, now) is BudgetState.BLOCKING:
                whose = f"tenant {tenant}" if "tenant" in spec else f"queue {spec['queue']}"
                return (
                    f"the Budget {name} of {whose} is used up; new workloads are refused until "
                    f"{budget['status']['to']}, or until an administrator raises it"
                )
        return None

    def _is_vouched_for(self, now: int) -> bool:
        return any(
            abs(now - datetime.fromisoformat(spec["renewTime"]).timestamp())
            <= spec.get("leaseDurationSeconds", 0)
            for lease in self._leases.objects.values()
            if "renewTime" in (spec := lease.get("spec", {}))
        )

    def _up_to_the_root(self, queues: Sequence[str]) -> list[str]:
        above = upward(queues[-1], lambda name: (self._queues.get(name) or {}).get("parent"))
        return [*queues[:-1], *above]


def _slim_queue(queue: Object) -> Object:
    metadata = {key: queue["metadata"][key] for key in ("name", "resourceVersion")}
    return {"metadata": metadata, "parent": queue.get("spec", {}).get("parent", "")}
