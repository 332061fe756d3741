"""Finding a workload: the controller at the top of a chain such as Pod, Job, CronJob.

The same walk finds who submitted it.
"""

import asyncio
import logging
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from cachetools import TTLCache

from queueledger.collector.metadata import Metadata, Owner, Wire, clean
from queueledger.collector.submissions import Submission, submission_of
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
"""By API group, the controllers that often have a controller. Any other ends a chain.

The right to read every kind would include Secrets, so the collector's role names just these.
"""
TOP_KINDS = {
    "argoproj.io": ("CronWorkflow",),
    "batch": ("CronJob",),
    "batch.volcano.sh": ("CronJob",),
    "flow.volcano.sh": ("JobFlow",),
    "ray.io": ("RayService",),
    "sparkoperator.k8s.io": ("ScheduledSparkApplication",),
    "trainer.kubeflow.org": ("TrainJob",),
}
"""These end a chain, and are read only for their submitter.

The policy `queueledger-submitted-by` must guard every kind in both tables.
"""

MAX_DEPTH = 8
_MAX_CACHED = 50_000
_CONCURRENCY = 16
_TIMEOUT_SECONDS = 5
_RETRY_SECONDS = 60
_MAX_UID = 40
# The API server accepts any text of any length in an owner reference.
_API_VERSION = re.compile(r"(?:([a-z0-9.-]{1,253})/)?v[a-z0-9]{1,62}")
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_METADATA = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}

_Key = tuple[str, str]
"""A controller's namespace and UID."""


class _Owned(Wire):
    metadata: Metadata


_decode = msgspec.json.Decoder(_Owned).decode


class _Workload(NamedTuple):
    title: str
    submission: Submission | None = None


class Owners:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._workloads: OrderedDict[_Key, _Workload] = OrderedDict()
        """The least recently used first."""
        self._incomplete: TTLCache[_Key, _Workload] = TTLCache(_MAX_CACHED, _RETRY_SECONDS)
        """The same, where a request failed on the way up. These expire, so it is tried again."""

    def workload_of(self, metadata: Metadata) -> str:
        """As `<kind>/<name>`; empty if it has no controller."""
        return self._workload(metadata).title

    def submission_of(self, kind: str, metadata: Metadata) -> Submission | None:
        """The lowest one in its chain of owners.

        What a controller makes has none. What a user makes has one, whichever owner it names.
        """
        return submission_of(kind, metadata) or self._workload(metadata).submission

    def _workload(self, metadata: Metadata) -> _Workload:
        if (owner := metadata.controller()) is None:
            return _Workload("")
        key = _key(metadata.namespace, owner)
        return self._workloads.get(key) or self._incomplete.get(key) or _Workload(_title(owner))

    async def look_up(self, objects: Iterable[Metadata]) -> None:
        while len(self._workloads) > _MAX_CACHED:
            self._workloads.popitem(last=False)
        named = {_key(each.namespace, o): o for each in objects if (o := each.controller())}
        unknown = {}
        for key, owner in named.items():
            if key in self._workloads:
                self._workloads.move_to_end(key)
            elif _is_read(owner) and key not in self._incomplete:
                unknown[key] = owner
        waiting = iter(unknown.items())

        async def work() -> None:
            for key, owner in waiting:
                await self._resolve(key, owner)

        if unknown:
            await together(*(work() for _ in range(min(len(unknown), _CONCURRENCY))))

    async def _resolve(self, key: _Key, owner: Owner) -> None:
        """A tenant writes the reference, so an owner that cannot be read stops no recording."""
        namespace, submission = key[0], None
        try:
            for _ in range(MAX_DEPTH):
                if not (_is_read(owner) and (metadata := await self._read(namespace, owner))):
                    break
                submission = submission or submission_of(owner.kind, metadata)
                if not (_is_among(OWNED_KINDS, owner) and (above := metadata.controller())):
                    break
                owner = above
        except (ApiError, TimeoutError, msgspec.DecodeError) as error:
            if getattr(error, "status", None) != HTTPStatus.NOT_FOUND:
                logger.warning(
                    "cannot read the owner %s in %s: %r", _title(owner), namespace, error
                )
                self._incomplete[key] = _Workload(_title(owner), submission)
                return
        self._workloads[key] = _Workload(_title(owner), submission)

    async def _read(self, namespace: str, owner: Owner) -> Metadata | None:
        resource = Resource(owner.api_version, owner.kind, f"{owner.kind.lower()}s")
        path = resource.path(namespace, owner.name)
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            await self._cluster.open("GET", path, headers=_METADATA) as response,
        ):
            metadata = _decode(await response.read()).metadata
        return metadata if metadata.uid == owner.uid else None


def _key(namespace: str, owner: Owner) -> _Key:
    """A real UID has 36 characters. Cutting a longer one bounds the cache's memory."""
    return namespace, owner.uid[:_MAX_UID]


def _is_read(owner: Owner) -> bool:
    return _is_among(OWNED_KINDS, owner) or _is_among(TOP_KINDS, owner)


def _is_among(kinds: Mapping[str, tuple[str, ...]], owner: Owner) -> bool:
    if not (match := _API_VERSION.fullmatch(owner.api_version)):
        return False
    return owner.kind in kinds.get(match[1] or "", ()) and bool(_NAME.fullmatch(owner.name))


def _title(owner: Owner) -> str:
    return f"{clean(owner.kind, 63)}/{clean(owner.name)}"
