"""Kubernetes objects that show only what a test varies, and the writes a kubelet would make."""

import uuid

from queueledger.domain.instants import instant_text
from queueledger.kube.resources import (
    NAMESPACES,
    NODES,
    POD_GROUPS,
    PODS,
    RESOURCE_CLAIMS,
    ROLE_BINDINGS,
    ROLES,
    Resource,
)

GPU = "nvidia.com/gpu"
DEVICE_CLASS = "gpu.nvidia.com"
DEVICE = f"deviceclass/{DEVICE_CLASS}"

SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")


def unique(stem):
    return f"{stem}-{uuid.uuid4().hex[:8]}"


async def create_namespace(cluster, name, tenant=None):
    labels = {"queueledger.io/tenant": tenant} if tenant else {}
    await cluster.create(NAMESPACES, {"metadata": {"name": name, "labels": labels}})
    return name


async def remove_namespace(cluster, name):
    """Empty and finalize it, as the namespace controller would."""
    for resource in (PODS, POD_GROUPS, ROLE_BINDINGS):
        await cluster.request("DELETE", resource.path(name), {"gracePeriodSeconds": 0})
    await cluster.delete(NAMESPACES, name)
    ending = await cluster.get(NAMESPACES, name)
    await cluster.replace(NAMESPACES, {**ending, "spec": {"finalizers": []}}, "finalize")


async def create_group(cluster, namespace, name, queue="default", phase=None, **spec):
    body = {
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"minMember": 1, "queue": queue, **spec},
        **({"status": {"phase": phase}} if phase else {}),
    }
    return await cluster.create(POD_GROUPS, body)


def pod(namespace, name, requests, *, group=None, node="node-1", **spec):
    resources = {"requests": requests, "limits": requests}
    return {
        "metadata": {
            "namespace": namespace,
            "name": name,
            "annotations": {"scheduling.k8s.io/group-name": group} if group else {},
        },
        "spec": {
            "schedulerName": "volcano",
            "nodeName": node,
            "containers": [{"name": "main", "image": "none", "resources": resources}],
            **spec,
        },
    }


def pod_status(start, end=None, phase=None):
    """Bound at `start` and, if given, over at `end`."""
    state = {"running": {"startedAt": instant_text(start)}}
    if end is not None:
        state = {
            "terminated": {"exitCode": int(phase == "Failed"), "finishedAt": instant_text(end)}
        }
    container = {"name": "main", "image": "none", "imageID": "", "ready": False, "restartCount": 0}
    scheduled = {"type": "PodScheduled", "status": "True"}
    return {
        "phase": phase or ("Running" if end is None else "Succeeded"),
        "conditions": [{**scheduled, "lastTransitionTime": instant_text(start)}],
        "containerStatuses": [{**container, "state": state}],
    }


async def set_pod_status(cluster, namespace, name, status):
    await cluster.patch(PODS, name, {"status": status}, namespace=namespace, subresource="status")


async def run_pod(cluster, namespace, name, requests, start, end=None, *, phase=None, **options):
    """Create a pod that has been bound since `start`, which may be long ago."""
    await cluster.create(PODS, pod(namespace, name, requests, **options))
    await set_pod_status(cluster, namespace, name, pod_status(start, end, phase))


async def token_of(cluster, account, namespace="default"):
    """The token of a new service account, which has no rights."""
    await cluster.create(SERVICE_ACCOUNTS, {"metadata": {"namespace": namespace, "name": account}})
    path = SERVICE_ACCOUNTS.path(namespace, account, "token")
    return (await cluster.request("POST", path, {"spec": {}}))["status"]["token"]


async def tenant_token(cluster, *namespaces):
    """The token of someone who may read usage in these namespaces only."""
    account = unique("tenant")
    rule = {"apiGroups": ["queueledger.io"], "resources": ["namespaceusages"], "verbs": ["get"]}
    for namespace in namespaces:
        metadata = {"namespace": namespace, "name": account}
        await cluster.create(ROLES, {"metadata": metadata, "rules": [rule]})
        binding = {
            "metadata": metadata,
            "roleRef": {"apiGroup": ROLES.group, "kind": "Role", "name": account},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": account}],
        }
        await cluster.create(ROLE_BINDINGS, binding)
    return await token_of(cluster, account)


async def create_node(cluster, labels=None, annotations=None, capacity=None, name=None):
    metadata = {"name": name or unique("node"), "labels": labels, "annotations": annotations}
    await cluster.create(NODES, {"metadata": metadata, "status": {"capacity": capacity}})
    return metadata["name"]


def owned_by(owner):
    """The metadata of an object whose controller is `owner`."""
    named = {key: owner["metadata"][key] for key in ("name", "uid")}
    reference = {**named, "apiVersion": owner["apiVersion"], "kind": owner["kind"]}
    return {"ownerReferences": [{**reference, "controller": True}]}


def devices(count=1, device_class=DEVICE_CLASS, **more):
    """A request of a ResourceClaim."""
    return {"name": "gpus", "exactly": {"deviceClassName": device_class, "count": count, **more}}


async def create_claim(cluster, namespace, name, *requests, kind=RESOURCE_CLAIMS):
    metadata = {"namespace": namespace, "name": name}
    body = {"metadata": metadata, "spec": {"devices": {"requests": list(requests)}}}
    return await cluster.create(kind, body)


async def reserve_claim(cluster, namespace, name, pods, results, kind=RESOURCE_CLAIMS, **more):
    """As a scheduler does: `results` names the request that each device answers."""
    allocated = [
        {"request": request, "driver": DEVICE_CLASS, "pool": "pool", "device": f"gpu-{n}", **more}
        for n, request in enumerate(results)
    ]
    consumers = [
        {"resource": "pods", **{key: each["metadata"][key] for key in ("name", "uid")}}
        for each in pods
    ]
    status = {"allocation": {"devices": {"results": allocated}} if results else None}
    change = {"status": {**status, "reservedFor": consumers}}
    await cluster.patch(kind, name, change, namespace=namespace, subresource="status")


def claiming(*names):
    """The part of a pod's spec that uses these ResourceClaims."""
    return {"resourceClaims": [{"name": name, "resourceClaimName": name} for name in names]}
