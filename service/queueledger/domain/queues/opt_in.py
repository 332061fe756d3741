"""What is said of an opted-in Queue that cannot have children yet.

One that workloads used when it was opted in is left as it is, unsealed. Its QueueTree lists their
namespaces in `status.usedBy`.
"""

from collections.abc import Collection, Mapping
from typing import Any

from queueledger.domain.queues.model import ALLOWED_NAMESPACES
from queueledger.domain.queues.references import REDIRECT_LABEL

USED_BY = "usedBy"

# Tenants read this one in their conditions, so it names no namespace.
IN_USE = (
    "it was opted in while in use, and goes on taking workloads. It opens once it has no PodGroups "
    "or unfinished Jobs, and each namespace that used it has a NamespaceQueue under it. To move "
    "with no downtime, choose another parent"
)

REMEDIES = (
    "To move a team with no downtime, opt in an empty Queue, create a NamespaceQueue with the old "
    f"Queue's name under it, and label the namespace {REDIRECT_LABEL}=true.",
    f"To make this Queue a parent, let it empty, then remove {ALLOWED_NAMESPACES} and add it "
    "again.",
)

_MOST_NAMED = 3


def why_no_children(queue: str, tree_status: Mapping[str, Any]) -> str:
    """From the status of its QueueTree. Empty if it may have children."""
    if tree_status.get("open"):
        return ""
    why = tree_status.get("message") or "it is being sealed"
    return f'Queue "{queue}" takes no children yet: {why}'


def in_use_warning(queue: str, namespaces: Collection[str]) -> list[str]:
    """For an administrator. In several lines, since Kubernetes may cut one at 256 characters."""
    named = ", ".join(f'"{each}"' for each in sorted(namespaces)[:_MOST_NAMED])
    more = f" and {len(namespaces) - _MOST_NAMED} more" if len(namespaces) > _MOST_NAMED else ""
    return [
        f'Queue "{queue}" is in use by namespace {named}{more}, so it goes on taking workloads '
        "and can have no NamespaceQueues yet.",
        *REMEDIES,
    ]
