"""One alert for each threshold and period.

The Event's name is made from those two, so the API server refuses a second one, whether from a
leader that crashed before it wrote the status or from its rival. The status then remembers the
alert for longer than Events are kept.
"""

import logging
import time
from http import HTTPStatus

from queueledger.domain.instants import Instant, instant_text
from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Cluster, Object
from queueledger.kube.events import event_about
from queueledger.kube.resources import BUDGETS, EVENTS
from queueledger.telemetry.metrics import BUDGET_ALERTS

logger = logging.getLogger(__name__)

# Where Kubernetes keeps the Events of cluster-scoped objects. Many can read it, as anyone can the
# metrics, so neither holds an amount, and the counter names no Budget.
_NAMESPACE = "default"


class Alerts:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def expect(self, threshold: int) -> None:
        """Start its series at zero, or the first alert would not show as an increase."""
        BUDGET_ALERTS.add(0, {"threshold": str(threshold)})

    async def send(self, budget: Object, key: str, threshold: int, at: Instant) -> bool:
        """Whether the alert is out, by this call or an earlier one."""
        name, now = budget["metadata"]["name"], instant_text(int(time.time()))
        message = f"{threshold}% of the Budget {name} was used at {instant_text(at)}"
        reason = "BudgetExhausted" if threshold == 100 else "BudgetThresholdReached"
        event = {
            "metadata": {
                "namespace": _NAMESPACE,
                "name": f"{name[:200].rstrip('.-')}.{key}.{threshold}",
            },
            **event_about(BUDGETS, budget, "Warning", reason, message, now),
        }
        try:
            await self._cluster.create(EVENTS, event)
        except CLUSTER_ERRORS as error:
            if isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT:
                return True
            logger.warning("cannot record an alert of the Budget %s: %s", name, error)
            return False
        BUDGET_ALERTS.add(1, {"threshold": str(threshold)})
        logger.warning("%s", message)
        return True
