"""The BudgetBlock, which tells admission whose new workloads to refuse, and until when."""

import time
from collections.abc import Sequence

from queueledger.domain.instants import instant_text
from queueledger.domain.pricing.budgets import BLOCKS, subject_of
from queueledger.kube.client import Cluster, Object
from queueledger.kube.resources import BUDGET_BLOCKS

_MANAGER = "queueledger-budgets"


class BlockWriter:
    def __init__(self, cluster: Cluster, seconds: int) -> None:
        """A block lasts for `seconds`, so one that nobody renews does not outlive its cause."""
        self._cluster = cluster
        self._seconds = seconds
        self._may_exist = True

    async def renew(self, budgets: Sequence[Object]) -> None:
        """These Budgets block, and no others."""
        if not budgets:
            if self._may_exist and await self._cluster.get(BUDGET_BLOCKS, BLOCKS):
                await self._cluster.delete(BUDGET_BLOCKS, BLOCKS)
            self._may_exist = False
            return
        lapses = instant_text(int(time.time()) + self._seconds)
        spec: Object = {}
        # Of several Budgets on one tenant or queue, the user is told of the one that ends last.
        for budget in sorted(budgets, key=lambda each: each["status"]["to"]):
            (kind, name), end = subject_of(budget["spec"]), budget["status"]["to"]
            spec.setdefault(f"{kind}s", {})[name] = {
                "until": min(lapses, end),
                "message": f"the Budget {budget['metadata']['name']} of {kind} {name} is used up; "
                f"new workloads are refused until {end}, or until an administrator raises it",
            }
        self._may_exist = True
        body = {"metadata": {"name": BLOCKS}, "spec": spec}
        await self._cluster.apply(BUDGET_BLOCKS, body, manager=_MANAGER)
