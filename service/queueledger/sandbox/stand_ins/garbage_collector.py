"""A stand-in for kube-controller-manager's garbage collector and namespace controller."""

from collections import defaultdict
from functools import partial

from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, ObjectKey, key_of
from queueledger.kube.resources import CRON_JOBS, JOBS, NAMESPACES, POD_GROUPS, PODS, Resource
from queueledger.sandbox.stand_ins.base import StandIn

_KINDS = {(kind.api_version, kind.kind): kind for kind in (PODS, POD_GROUPS, JOBS, CRON_JOBS)}
_FOREGROUND = "foregroundDeletion"
_RECHECK_S = 1


class StandInGarbageCollector(StandIn):
    """Empties and removes Terminating namespaces, and deletes workloads whose owners are gone.

    It knows Pods, PodGroups and Volcano's Jobs and CronJobs, as owners and as dependents.
    """

    def __init__(self, cluster: Cluster, *, namespace: str = "") -> None:
        super().__init__(cluster, namespace=namespace)
        self._dependents: defaultdict[str, set[tuple[Resource, ObjectKey]]] = defaultdict(set)
        self._workloads = {
            kind: self._watch(
                Informer(cluster, kind, namespace=namespace, metadata_only=True),
                partial(self._workload_changed, kind),
            )
            for kind in _KINDS.values()
        }
        selector = f"metadata.name={namespace}" if namespace else ""
        self._namespaces = self._watch(
            Informer(cluster, NAMESPACES, field_selector=selector),
            lambda changed: self._soon(self._empty, changed["metadata"]["name"]),
        )

    def _workload_changed(self, kind: Resource, obj: Object) -> None:
        metadata, key = obj["metadata"], key_of(obj)
        if key not in self._workloads[kind].objects:
            for dependent in self._dependents.pop(metadata["uid"], ()):
                self._soon(self._collect, *dependent)
            return
        for owner in metadata.get("ownerReferences", ()):
            self._dependents[owner["uid"]].add((kind, key))
        self._soon(self._collect, kind, key)

    async def _collect(self, kind: Resource, key: ObjectKey) -> None:
        if (obj := self._workloads[kind].objects.get(key)) is None:
            return
        metadata = obj["metadata"]
        namespace, _ = key
        if _FOREGROUND in metadata.get("finalizers", ()) and "deletionTimestamp" in metadata:
            # Continue as a background deletion: dependents are deleted after their owner.
            await self._cluster.drop_finalizer(kind, metadata, _FOREGROUND)
        elif "ownerReferences" in metadata and "deletionTimestamp" not in metadata:
            for owner in metadata["ownerReferences"]:
                if await self._may_exist(owner, namespace):
                    return
            await self._delete(kind, obj)

    async def _may_exist(self, owner: Object, namespace: str) -> bool:
        if (kind := _KINDS.get((owner["apiVersion"], owner["kind"]))) is None:
            return True

        def is_owner(obj: Object | None) -> bool:
            return obj is not None and obj["metadata"]["uid"] == owner["uid"]

        # Watches of different kinds are not ordered, so ask the server whether the owner is gone.
        return is_owner(self._workloads[kind].get(owner["name"], namespace)) or is_owner(
            await self._cluster.get(kind, owner["name"], namespace)
        )

    async def _empty(self, name: str) -> None:
        if not _is_terminating(self._namespaces.get(name)):
            return
        # The cache may still hold a deleted namespace whose name has been reused.
        namespace = await self._cluster.get(NAMESPACES, name)
        if namespace is None or not _is_terminating(namespace):
            return
        emptied = True
        for kind in await self._namespaced_kinds():
            deleted = await self._cluster.request("DELETE", kind.path(name))
            if deleted.get("items") and await self._cluster.list(kind, name):
                emptied = False
        if not emptied:
            self._later(_RECHECK_S, self._empty, name)
        elif namespace["spec"].get("finalizers"):
            await self._cluster.replace(NAMESPACES, {**namespace, "spec": {}}, "finalize")

    async def _namespaced_kinds(self) -> list[Resource]:
        groups = (await self._cluster.request("GET", "/apis"))["groups"]
        paths = ["/api/v1", *(f"/apis/{g['preferredVersion']['groupVersion']}" for g in groups)]
        listings = [await self._cluster.request("GET", path) for path in paths]
        return [
            Resource(listing["groupVersion"], kind["kind"], kind["name"])
            for listing in listings
            for kind in listing["resources"]
            if kind["namespaced"] and "deletecollection" in kind["verbs"]
        ]


def _is_terminating(namespace: Object | None) -> bool:
    return namespace is not None and namespace["status"]["phase"] == "Terminating"
