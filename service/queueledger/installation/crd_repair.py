"""Putting back a CRD that was deleted by mistake."""

from queueledger.installation.crds import install_crds
from queueledger.installation.uninstall import remove_namespace_queues
from queueledger.kube.client import Cluster
from queueledger.kube.crd_mode import Mode, mode_of
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES


async def repair_crds(cluster: Cluster) -> None:
    """A deletion cannot be called off, and our finalizers hold it up, so it is finished first."""
    crd = await cluster.get(CRDS, NAMESPACE_QUEUES.crd_name)
    going = crd["metadata"] if crd and mode_of(crd) is Mode.MIRROR else {}
    if "deletionTimestamp" in going:
        await remove_namespace_queues(cluster)
    await install_crds(cluster)
    if "deletionTimestamp" in going:
        # Helm knows its own objects by these.
        kept = {key: going.get(key, {}) for key in ("labels", "annotations")}
        await cluster.patch(CRDS, NAMESPACE_QUEUES.crd_name, {"metadata": kept})
