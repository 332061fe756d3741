"""The objects that let any user of the cluster find the API and log in to it."""

from queueledger.installation.manifest_files import manifests
from queueledger.kube.client import Object
from queueledger.kube.logins import ROLE, ApiLocation
from queueledger.kube.resources import CLUSTER_ROLES, ROLES

API_SERVICE = "queueledger-api"


def in_cluster(namespace: str, scheme: str = "https") -> ApiLocation:
    return ApiLocation(service=f"{namespace}/{scheme}:{API_SERVICE}:443")


def login_objects(namespace: str, location: ApiLocation) -> list[Object]:
    """In the order of creation: the policy comes before the right to create Logins."""
    bodies = manifests("logins")
    for body in bodies:
        metadata = body["metadata"]
        if "namespace" in metadata:
            metadata["namespace"] = namespace
        if (body["kind"], metadata["name"]) == (CLUSTER_ROLES.kind, ROLE):
            metadata["annotations"] = location.annotations()
        if body["kind"] == ROLES.kind:
            body["rules"][0]["resourceNames"] = [location.proxy_name]
    return [body for body in bodies if location.service or "namespace" not in body["metadata"]]
