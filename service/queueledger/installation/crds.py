"""Installing queueledger's CRDs."""

import asyncio

from queueledger.domain.errors import QueueledgerError
from queueledger.installation.manifest_files import MANAGER, manifests
from queueledger.kube.client import Cluster, Object
from queueledger.kube.crd_mode import Mode, read_mode
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES

_ESTABLISH_SECONDS = 60


async def install_crds(cluster: Cluster) -> Mode:
    """Apply every CRD and wait until it is served. Volcano's own NamespaceQueue CRD is kept."""
    native = await read_mode(cluster) is Mode.NATIVE
    applied = [
        await cluster.apply(CRDS, crd, manager=MANAGER)
        for crd in manifests("crds")
        if not (native and crd["metadata"]["name"] == NAMESPACE_QUEUES.crd_name)
    ]
    for crd in applied:
        await _until_established(cluster, crd["metadata"]["name"])
    return Mode.NATIVE if native else Mode.MIRROR


async def _until_established(cluster: Cluster, name: str) -> None:
    try:
        async with asyncio.timeout(_ESTABLISH_SECONDS):
            while not _is_established(await cluster.get(CRDS, name) or {}):
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise QueueledgerError(
            f"the CRD {name} is not established; see `kubectl describe crd {name}`"
        ) from None


def _is_established(crd: Object) -> bool:
    conditions = crd.get("status", {}).get("conditions") or []
    return any(each["type"] == "Established" and each["status"] == "True" for each in conditions)
