"""Whether the cluster's NamespaceQueue CRD is ours (mirror mode) or Volcano's (native mode)."""

from enum import StrEnum

from queueledger.kube.client import Cluster, Object
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES


class Mode(StrEnum):
    ABSENT = "absent"
    MIRROR = "mirror"
    NATIVE = "native"


def mode_of(crd: Object | None) -> Mode:
    """Told from the schema: a label of ours would survive Volcano's upgrade of the CRD."""
    if crd is None:
        return Mode.ABSENT
    for version in crd["spec"]["versions"]:
        status = version["schema"]["openAPIV3Schema"].get("properties", {}).get("status", {})
        if "mirror" in status.get("properties", {}):
            return Mode.MIRROR
    return Mode.NATIVE


async def read_mode(cluster: Cluster) -> Mode:
    return mode_of(await cluster.get(CRDS, NAMESPACE_QUEUES.crd_name))
