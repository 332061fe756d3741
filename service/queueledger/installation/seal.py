"""The policy that keeps workloads off the parents of NamespaceQueues."""

import json
from collections.abc import Iterable

from queueledger.cluster.client import Object
from queueledger.installation.files import manifests

SEAL_POLICY = "queueledger-sealed"
SEAL_MARK = "is a parent of NamespaceQueues and takes no workloads"
"""Part of the message with which it refuses."""


def seal_policy(sealed: Iterable[str]) -> Object:
    (policy,) = manifests("seal")
    policy["spec"]["variables"][0]["expression"] = json.dumps(sorted(sealed))
    return policy


def sealed_in(policy: Object) -> set[str]:
    try:
        return set(json.loads(policy["spec"]["variables"][0]["expression"]))
    except (LookupError, ValueError, TypeError):
        return set()
