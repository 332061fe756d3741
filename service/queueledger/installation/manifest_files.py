"""Reading the manifests that `install` shares with the Helm chart."""

from dataclasses import replace
from pathlib import Path

import yaml

from queueledger.kube.client import Object
from queueledger.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    CRDS,
    MUTATING_POLICIES,
    MUTATING_POLICY_BINDINGS,
    MUTATING_WEBHOOKS,
    POLICIES,
    POLICY_BINDINGS,
    ROLE_BINDINGS,
    ROLES,
    VALIDATING_WEBHOOKS,
    Resource,
)

MANAGER = "queueledger-install"
_ROOT = Path(__file__).parent / "manifests"
_KINDS = (
    CLUSTER_ROLE_BINDINGS,
    ROLES,
    ROLE_BINDINGS,
    CRDS,
    CLUSTER_ROLES,
    POLICIES,
    POLICY_BINDINGS,
    MUTATING_POLICIES,
    MUTATING_POLICY_BINDINGS,
    MUTATING_WEBHOOKS,
    VALIDATING_WEBHOOKS,
)


def manifests(folder: str) -> list[Object]:
    paths = sorted((_ROOT / folder).glob("*.yaml"))
    return [document for path in paths for document in yaml.safe_load_all(path.read_bytes())]


def bindings() -> dict[str, list[str]]:
    """The ClusterRoles that each of the service's roles needs."""
    return dict(yaml.safe_load((_ROOT / "bindings.yaml").read_bytes()))


def place_of(manifest: Object) -> tuple[str, str]:
    """Its name and namespace."""
    return manifest["metadata"]["name"], manifest["metadata"].get("namespace", "")


def resource_of(manifest: Object) -> Resource:
    resource = next(each for each in _KINDS if each.kind == manifest["kind"])
    return replace(resource, api_version=manifest["apiVersion"])
