"""An alert as Kubernetes Events: one on the Budget, and one in each namespace that it concerns."""

from http import HTTPStatus

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.pricing.budgets import summary_for
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Object
from queueledger.kube.events import event_about
from queueledger.kube.resources import BUDGETS, EVENTS
from queueledger.supervision import describe

# The only namespace in which Kubernetes accepts the Events of a cluster-scoped object.
_HOME = "default"
_TAKES_NO_EVENTS = HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND
"""The answers for a namespace that is being deleted, or whose quota of Events is used up."""


async def record_events(cache: ClusterCache, budget: Object, alert: Object) -> str | None:
    """Why an Event is missing, if one is. Its name is the alert's, so a repeat adds none."""
    reason = "BudgetExhausted" if alert["threshold"] == 100 else "BudgetThresholdReached"
    name = f"{budget['metadata']['name'][:200].rstrip('.-')}.{alert['id']}"
    failure = None
    for namespace in ("", *_namespaces(cache, budget, alert)):
        # An Event must be in the namespace that it gives for its object.
        about = {"metadata": budget["metadata"] | ({"namespace": namespace} if namespace else {})}
        event = {
            "metadata": {"namespace": namespace or _HOME, "name": name},
            **event_about(BUDGETS, about, "Warning", reason, alert["message"], alert["raisedAt"]),
        }
        try:
            await cache.cluster.create(EVENTS, event)
        except CLUSTER_ERRORS as error:
            status = error.status if isinstance(error, ApiError) else None
            if status != HTTPStatus.CONFLICT and not (namespace and status in _TAKES_NO_EVENTS):
                failure = describe(error)
    return failure


def _namespaces(cache: ClusterCache, budget: Object, alert: Object) -> list[str]:
    """The tenants of a shared Queue see no figures, so they hear only that it is used up."""
    if not alert["tenant"] and alert["threshold"] != 100:
        return []
    return [
        name
        for (_, name), namespace in cache.namespaces.objects.items()
        if (scope := TenantScope.of(cache.settings.cluster_name, namespace["metadata"]))
        and alert["tenant"] in ("", scope.tenant)
        and summary_for(budget, [scope], 0)
    ]
