"""The policy that keeps workloads off the parents of NamespaceQueues."""

import json
from collections.abc import Iterable

from queueledger.installation.manifest_files import manifests
from queueledger.kube.client import Object

SEAL_POLICY = "queueledger-sealed"
SEAL_MARK = "is a parent of NamespaceQueues and takes no workloads"
"""A phrase from the policy's denial message, by which a denial is recognised."""


def seal_policy(sealed: Iterable[str]) -> Object:
    (policy,) = manifests("seal")
    policy["spec"]["variables"][0]["expression"] = json.dumps(sorted(sealed))
    return policy


def sealed_in(policy: Object) -> set[str]:
    try:
        return set(json.loads(policy["spec"]["variables"][0]["expression"]))
    except LookupError, ValueError, TypeError:
        return set()
