"""The conditions in an object's status."""

from collections.abc import Mapping
from typing import Any


def condition_of(status: Mapping[str, Any], kind: str) -> dict[str, Any]:
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), {})


def next_condition(
    obj: Mapping[str, Any], kind: str, holds: str, reason: str, message: str, now: str
) -> dict[str, Any]:
    """A condition that keeps its `lastTransitionTime` unless its status changes."""
    before = condition_of(obj.get("status", {}), kind)
    return {
        "type": kind,
        "status": holds,
        "reason": reason,
        "message": message,
        "observedGeneration": obj["metadata"]["generation"],
        "lastTransitionTime": (
            before["lastTransitionTime"] if before.get("status") == holds else now
        ),
    }
