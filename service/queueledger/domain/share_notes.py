"""A statement's shared lines, in the same words everywhere."""

from collections.abc import Mapping
from typing import Any

_TITLES = {
    "idle": "idle capacity",
    "unavailable": "unavailable capacity",
    "system": "system namespaces",
    "true-up": "true-up to the cluster's cost",
}


def share_title(share: Mapping[str, Any]) -> str:
    """What is shared, such as `idle capacity`, or a fixed amount's name."""
    return str(share.get("name") or _TITLES.get(share["cost"], share["cost"]))


def share_working(share: Mapping[str, Any]) -> str:
    """Such as `90.00 x 10 / 40 GPU-hours, by allocation`."""
    if share["total_weight"] == "0":
        return "nothing to share"
    how = share["by"] if share["by"] == "evenly" else f"by {share['by']}"
    weights = f"{share['weight']} / {share['total_weight']} {share['weight_unit']}"
    return f"{share['pool']} x {weights}, {how}"


def gap_effect(document: Mapping[str, Any]) -> str:
    """For a month's statements. What went unseen in a gap looks idle, and has no weight."""
    if document.get("has_shares"):
        return "A gap can lower a charge for usage, and so raise a share of other costs."
    return "A gap can lower a charge but never raise it."
