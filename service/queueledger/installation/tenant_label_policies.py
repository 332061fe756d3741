"""The policies that name whoever changes a tenant label. Not every API server can run them."""

from http import HTTPStatus

from queueledger.installation.manifest_files import manifests
from queueledger.kube.client import ApiError, Cluster, Object
from queueledger.kube.resources import MUTATING_POLICIES, MUTATING_POLICY_BINDINGS

FOLDER = "tenant-label"
_MUTATING = (MUTATING_POLICIES.kind, MUTATING_POLICY_BINDINGS.kind)


async def tenant_label_policies(cluster: Cluster) -> list[Object]:
    """In the API version that the cluster serves; none if it has no MutatingAdmissionPolicy."""
    for version in ("v1", "v1beta1"):
        served = {"apiVersion": f"{MUTATING_POLICIES.group}/{version}"}
        if MUTATING_POLICIES.kind in await _kinds(cluster, served["apiVersion"]):
            return [
                body | served if body["kind"] in _MUTATING else body for body in manifests(FOLDER)
            ]
    return []


async def _kinds(cluster: Cluster, api_version: str) -> set[str]:
    try:
        found = await cluster.request("GET", f"/apis/{api_version}")
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return set()
        raise
    return {each["kind"] for each in found["resources"]}
