"""Reinstalling a CRD that was deleted by mistake."""

from queueledger.installation.crds import install_crds
from queueledger.installation.uninstall import remove_namespace_queues
from queueledger.kube.client import Cluster
from queueledger.kube.crd_mode import Mode, mode_of
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES


async def repair_crds(cluster: Cluster) -> None:
    """Reinstall the CRDs.

    A deletion in progress cannot be cancelled and is blocked by our finalizers, so it is completed
    first.
    """
    crd = await cluster.get(CRDS, NAMESPACE_QUEUES.crd_name)
    metadata = crd["metadata"] if crd and mode_of(crd) is Mode.MIRROR else {}
    if "deletionTimestamp" in metadata:
        await remove_namespace_queues(cluster)
    await install_crds(cluster)
    if "deletionTimestamp" in metadata:
        # Helm recognises its own objects by their labels and annotations.
        kept = {key: metadata.get(key, {}) for key in ("labels", "annotations")}
        await cluster.patch(CRDS, NAMESPACE_QUEUES.crd_name, {"metadata": kept})
