"""The objects that a new sandbox cluster starts with."""

import asyncio
from collections.abc import Iterable
from http import HTTPStatus

import tenacity
import yaml

from queueledger.kube.client import ApiError, Cluster, Object
from queueledger.kube.resources import CONFIG_MAPS, CRDS, NAMESPACES, NODES, QUEUES, Resource
from queueledger.sandbox.crds import VOLCANO_CRDS

MANAGER = "queueledger-sandbox"
VOLCANO_NAMESPACE = "volcano-system"
SCHEDULER_CONFIG_MAP = "volcano-scheduler-configmap"

SCHEDULER_CONFIG = yaml.safe_dump(
    {
        "actions": "enqueue, allocate, backfill",
        "tiers": [
            {"plugins": [{"name": "priority"}, {"name": "gang"}]},
            {
                "plugins": [
                    {"name": "predicates"},
                    {"name": "capacity", "enableHierarchy": True},
                    {"name": "nodeorder"},
                ]
            },
        ],
    }
)


async def populate(cluster: Cluster, crds: Iterable[Object] = VOLCANO_CRDS) -> None:
    """Install `crds`, the scheduler's ConfigMap and, if Queue is among them, the first Queues.

    Objects that exist are left as they are.
    """
    crds = list(crds)
    await install_crds(cluster, crds)
    for name in ("default", VOLCANO_NAMESPACE):
        await ensure(cluster, NAMESPACES, {"metadata": {"name": name}})
    config_map = {
        "metadata": {"name": SCHEDULER_CONFIG_MAP, "namespace": VOLCANO_NAMESPACE},
        "data": {"volcano-scheduler.conf": SCHEDULER_CONFIG},
    }
    await ensure(cluster, CONFIG_MAPS, config_map)
    if any(crd["metadata"]["name"] == QUEUES.crd_name for crd in crds):
        for name, more in (("root", {}), ("default", {"parent": "root"})):
            spec = {"weight": 1, "reclaimable": name != "root", **more}
            if await ensure(cluster, QUEUES, {"metadata": {"name": name}, "spec": spec}):
                # Up to Volcano 1.8 a status must have `allocated`.
                status = {"status": {"state": "Open", "allocated": {}}}
                await cluster.patch(QUEUES, name, status, subresource="status")


async def install_crds(cluster: Cluster, crds: Iterable[Object]) -> None:
    """Create or update `crds`, and wait until their kinds are served."""

    async def install(crd: Object) -> None:
        await cluster.apply(CRDS, crd, manager=MANAGER)
        spec = crd["spec"]
        version = next(version["name"] for version in spec["versions"] if version["served"])
        names = spec["names"]
        await _served(
            cluster, Resource(f"{spec['group']}/{version}", names["kind"], names["plural"])
        )

    await asyncio.gather(*map(install, crds))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ApiError),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)
async def _served(cluster: Cluster, resource: Resource) -> None:
    await cluster.list(resource)


async def ensure(cluster: Cluster, resource: Resource, body: Object) -> bool:
    """Create an object unless it exists. Returns whether it was created."""
    metadata = body["metadata"]
    # Read first, because a create would call webhooks that may not be running yet.
    if await cluster.get(resource, metadata["name"], metadata.get("namespace", "")):
        return False
    try:
        await cluster.create(resource, body)
    except ApiError as error:
        if error.status == HTTPStatus.CONFLICT:
            return False
        raise
    return True


def gpu_node(name: str, product: str, gpus: int = 8) -> Object:
    """A Ready Node with no machine behind it."""
    resources = {"cpu": "128", "memory": "1Ti", "pods": "250", "nvidia.com/gpu": str(gpus)}
    labels = {"kubernetes.io/hostname": name, "nvidia.com/gpu.product": product}
    return {
        "metadata": {"name": name, "labels": labels},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


GPU_NODES = tuple(
    gpu_node(f"{model.lower()}-{number}", f"NVIDIA-{model}")
    for model in ("A100", "H100")
    for number in range(1, 5)
)


async def add_nodes(cluster: Cluster, nodes: Iterable[Object] = GPU_NODES) -> None:
    for node in nodes:
        await ensure(cluster, NODES, node)
