"""Reading the manifests that `install` shares with the Helm chart."""

from pathlib import Path

import yaml

from queueledger.kube.client import Object
from queueledger.kube.resources import (
    CLUSTER_ROLES,
    CRDS,
    MUTATING_WEBHOOKS,
    POLICIES,
    POLICY_BINDINGS,
    VALIDATING_WEBHOOKS,
    Resource,
)

MANAGER = "queueledger-install"
_ROOT = Path(__file__).parent / "manifests"


def manifests(folder: str) -> list[Object]:
    paths = sorted((_ROOT / folder).glob("*.yaml"))
    return [document for path in paths for document in yaml.safe_load_all(path.read_bytes())]


def bindings() -> dict[str, list[str]]:
    """The ClusterRoles that each of the service's roles needs."""
    return dict(yaml.safe_load((_ROOT / "bindings.yaml").read_bytes()))


def resource_of(manifest: Object) -> Resource:
    kinds = (CRDS, CLUSTER_ROLES, POLICIES, POLICY_BINDINGS, MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS)
    return next(resource for resource in kinds if resource.kind == manifest["kind"])
