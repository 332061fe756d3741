"""Kubernetes Events."""

from queueledger.kube.client import Object
from queueledger.kube.resources import Resource


def event_about(
    resource: Resource, obj: Object, kind: str, reason: str, message: str, now: str
) -> Object:
    """Without its own metadata. `kind` is Normal or Warning."""
    metadata = obj["metadata"]
    return {
        "involvedObject": {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            **{key: metadata[key] for key in ("namespace", "name", "uid") if key in metadata},
        },
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": "queueledger"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
