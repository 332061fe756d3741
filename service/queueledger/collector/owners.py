"""Finding a workload: the controller at the top of a chain such as Pod, Job, CronJob."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Iterable
from http import HTTPStatus

import msgspec

from queueledger.collector.metadata import Metadata, Owner, Wire, clean
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.resources import Resource
from queueledger.supervision import together

logger = logging.getLogger(__name__)

OWNED_KINDS = {
    "": ("Pod",),
    "apps": ("DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"),
    "argoproj.io": ("Workflow",),
    "batch": ("Job",),
    "batch.volcano.sh": ("Job",),
    "jobset.x-k8s.io": ("JobSet",),
    "kubeflow.org": ("JAXJob", "MPIJob", "PaddleJob", "PyTorchJob", "TFJob", "XGBoostJob"),
    "leaderworkerset.x-k8s.io": ("LeaderWorkerSet",),
    "ray.io": ("RayCluster", "RayJob"),
    "serving.knative.dev": ("Configuration", "Revision", "Service"),
    "sparkoperator.k8s.io": ("SparkApplication",),
}
"""By API group, the controllers that often have one of their own. Any other ends a chain.

The right to read every kind would include Secrets, so the collector's role names just these.
"""

MAX_DEPTH = 8
_REMEMBERED = 50_000
_AT_ONCE = 16
_SECONDS = 5
_METADATA = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}


class _Owned(Wire):
    metadata: Metadata


_decode = msgspec.json.Decoder(_Owned).decode


class Owners:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._workloads: OrderedDict[tuple[str, str], str] = OrderedDict()
        """By namespace and the UID of a controller, the least recently used first."""

    def workload_of(self, metadata: Metadata) -> str:
        """As `<kind>/<name>`; empty if it has no controller."""
        if (owner := metadata.controller()) is None:
            return ""
        return self._workloads.get((metadata.namespace, owner.uid)) or _title(owner)

    async def look_up(self, objects: Iterable[Metadata]) -> None:
        named = {(each.namespace, o.uid): o for each in objects if (o := each.controller())}
        while len(self._workloads) > _REMEMBERED:
            self._workloads.popitem(last=False)
        unknown = {}
        for key, owner in named.items():
            if key in self._workloads:
                self._workloads.move_to_end(key)
            elif _may_be_owned(owner):
                unknown[key] = owner
        waiting = iter(unknown.items())

        async def work() -> None:
            for (namespace, uid), owner in waiting:
                self._workloads[namespace, uid] = _title(await self._top(namespace, owner))

        if unknown:
            await together(*(work() for _ in range(min(len(unknown), _AT_ONCE))))

    async def _top(self, namespace: str, owner: Owner) -> Owner:
        for _ in range(MAX_DEPTH):
            if not (_may_be_owned(owner) and (above := await self._controller(namespace, owner))):
                break
            owner = above
        return owner

    async def _controller(self, namespace: str, owner: Owner) -> Owner | None:
        """A tenant writes the reference, so an owner that cannot be read stops no recording."""
        resource = Resource(owner.api_version, owner.kind, f"{owner.kind.lower()}s")
        path = resource.path(namespace, owner.name)
        try:
            async with (
                asyncio.timeout(_SECONDS),
                await self._cluster.open("GET", path, headers=_METADATA) as response,
            ):
                metadata = _decode(await response.read()).metadata
        except (ApiError, TimeoutError, msgspec.DecodeError) as error:
            if getattr(error, "status", None) != HTTPStatus.NOT_FOUND:
                logger.warning("cannot read the owner %s: %r", path, error)
            return None
        return metadata.controller() if metadata.uid == owner.uid else None


def _may_be_owned(owner: Owner) -> bool:
    group, _, version = owner.api_version.rpartition("/")
    is_a_path = version.isalnum() and owner.name.strip(".") != ""
    return is_a_path and owner.kind in OWNED_KINDS.get(group, ())


def _title(owner: Owner) -> str:
    return f"{clean(owner.kind, 63)}/{clean(owner.name)}"
