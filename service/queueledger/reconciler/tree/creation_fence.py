"""The reconciler's side of the policy `queueledger-fence`.

A creation cannot be a compare-and-swap, and a frozen leader may send one at any later time. So each
new mirror names the version of the QueueGrant that it was planned from, and the API server refuses
it once that has changed.
"""

import re
from http import HTTPStatus

from queueledger.domain.queues.mirrors import MANAGED_BY
from queueledger.domain.queues.model import ROOT
from queueledger.kube.client import ApiError, Cluster, Object
from queueledger.kube.resources import QUEUES

PLANNED_FROM = "queueledger.io/planned-from"
_DENIAL = re.compile(r"its QueueGrant is now at version (\d+)")


def planned_from(namespace: str, version: int) -> Object:
    return {PLANNED_FROM: f"{namespace}/{version}"}


def version_in(error: ApiError) -> int | None:
    """The QueueGrant's version, if the error is the policy's denial."""
    return int(found[1]) if (found := _DENIAL.search(error.message)) else None


async def enforced_version(cluster: Cluster, namespace: str) -> int | None:
    """The version of a QueueGrant in the policy's cache. None if the policy is not in force."""
    metadata = {
        "name": "queueledger-dry-run",
        "labels": MANAGED_BY,
        "annotations": planned_from(namespace, 0),
    }
    body = {"apiVersion": QUEUES.api_version, "kind": QUEUES.kind, "metadata": metadata}
    body["spec"] = {"parent": ROOT, "weight": 1}
    try:
        await cluster.request("POST", QUEUES.path(), body, params={"dryRun": "All"})
    except ApiError as error:
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        return version_in(error)
    return None
