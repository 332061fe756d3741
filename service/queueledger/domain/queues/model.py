"""The types from which quota is granted: requests, grants, cluster Queues and conditions."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from queueledger.domain.quantities import Resources
from queueledger.domain.queues.limits import Limits
from queueledger.domain.queues.namespace_limits import NAMESPACE_LIMITS
from queueledger.domain.queues.references import CLUSTER_PREFIX

ROOT = "root"
OPEN = "Open"
CLOSING = "Closing"
CLOSED = "Closed"

PHASES = ("pending", "inqueue", "running", "completed", "unknown")
"""The fields of a queue's status that count its PodGroups."""
ACTIVE_GROUP_PHASES = ("Inqueue", "Running", "Unknown")
"""Those in which a PodGroup reserves resources, or its pods hold them."""
ENDED_GROUP_PHASES = ("Completed",)
# An Aborted Job can be resumed.
ENDED_JOB_PHASES = ("Completed", "Failed", "Terminated")

ALLOWED_NAMESPACES = "queueledger.io/allowed-namespaces"
# Volcano's own, so that its controller can finish a deletion if it takes the CRD over.
FINALIZER = "scheduling.volcano.sh/namespacequeue-protection"


LAST_GRANT_STAYS = "Its last granted spec stays in force"
"""Ends the message of a queue that still takes work while its edit is refused."""


class ConditionReason(StrEnum):
    # Volcano's own.
    READY = "Ready"
    NAMESPACE_ALLOWED = "NamespaceAllowed"
    INVALID_PARENT = "InvalidParentReference"
    PARENT_NOT_FOUND = "ParentNotFound"
    CYCLE = "HierarchyCycle"
    TOO_DEEP = "HierarchyDepthExceeded"
    NOT_ALLOWED = "NamespaceNotAllowed"
    PARENT_NOT_AUTHORIZED = "ParentNotAuthorized"
    PARENT_NOT_READY = "ParentNotReady"
    DUPLICATE_ATTACHMENT = "DuplicateClusterAttachment"
    CONSTRAINT_VIOLATION = "ParentConstraintViolation"
    REQUIRES_DRAIN = "ParentChangeRequiresDrain"
    CLOSING = "QueueClosing"
    CLOSED = "QueueClosed"
    # Those that only mirroring has.
    UNSUPPORTED = "HierarchyUnsupported"
    INVALID_RESOURCES = "InvalidResources"
    TOO_MANY = "QueueLimitExceeded"
    PARENT_IN_USE = "ParentHasWorkloads"
    MIRROR_CONFLICT = "MirrorConflict"
    MIRROR_PENDING = "MirrorPending"
    # Those of the condition LimitsEnforced, which can also be UNSUPPORTED.
    ENFORCED = "Enforced"
    GUARANTEE_UNENFORCED = "GuaranteeNotEnforced"
    SHARE_UNENFORCED = "ShareNotEnforced"


@dataclass(frozen=True, slots=True)
class ConditionCause:
    reason: ConditionReason
    message: str


@dataclass(frozen=True, slots=True)
class QueueRequest:
    """What a NamespaceQueue asks for. `parent` is in the syntax of `spec.parent`."""

    name: str
    parent: str
    limits: Limits = field(default_factory=Limits)
    priority: int | None = None
    reclaimable: bool | None = None
    dequeue: str = "traverse"
    closed: bool = False
    deleting: bool = False
    created: str = ""
    invalid: str = ""
    """Why its limits cannot be used, whatever the parent."""


@dataclass(frozen=True, slots=True)
class SchedulingPolicy:
    """How a queue is scheduled, apart from its limits."""

    priority: int = 0
    reclaimable: bool = True
    dequeue: str = "traverse"
    affinity: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Grant:
    """What is in force for a NamespaceQueue. A namespace's grants always form valid trees."""

    parent: str
    limits: Limits = field(default_factory=Limits)
    policy: SchedulingPolicy = SchedulingPolicy()


Grants = Mapping[str, Grant]


@dataclass(frozen=True, slots=True)
class ClusterQueue:
    """An administrator's Queue."""

    name: str
    parent: str = ROOT
    limits: Limits = field(default_factory=Limits)
    policy: SchedulingPolicy = SchedulingPolicy()
    allowed: frozenset[str] = frozenset()
    state: str = OPEN
    invalid: str = ""
    weight: int = 1
    created: str = field(default="", compare=False)
    caps: Mapping[str, Limits] = field(default_factory=dict)
    """By namespace, or `*`: the most that it may take."""
    invalid_caps: str = ""

    def allows(self, namespace: str) -> bool:
        return self.name != ROOT and ("*" in self.allowed or namespace in self.allowed)


@dataclass(frozen=True, slots=True)
class ClusterParent:
    """A cluster Queue as a parent for one namespace."""

    queue: ClusterQueue
    ancestors: tuple[ClusterQueue, ...] = ()
    """Nearest first, without the root."""
    taken: Limits = field(default_factory=Limits)
    """What other namespaces and the administrator's own children hold of it."""
    unsealed: str = ""
    """Why it may not have children yet."""

    @property
    def caps_unreadable(self) -> str:
        """For tenants, so it quotes nothing: the annotation names other namespaces."""
        if not self.queue.invalid_caps:
            return ""
        return (
            f'Queue "{self.queue.name}" grants nothing new until an administrator corrects its '
            f"annotation {NAMESPACE_LIMITS}"
        )

    @property
    def capabilities(self) -> list[tuple[str, Resources]]:
        chain = (self.queue, *self.ancestors)
        return [(CLUSTER_PREFIX + queue.name, queue.limits.capability) for queue in chain]


@dataclass(frozen=True, slots=True)
class QuotaContext:
    """Everything outside a namespace that its grants depend on."""

    namespace: str
    cluster_parents: Mapping[str, ClusterParent]
    """By reference (`cluster/<name>`), those that exist."""
    busy: Container[str] = frozenset()
    """The NamespaceQueues that unfinished PodGroups or Jobs name."""
    foreign: Container[str] = frozenset()
    """The names of Queues that are not mirrors."""
    unsupported: str = ""
    max_depth: int = 5
    max_queues: int = 100


@dataclass(frozen=True, slots=True)
class QueueVerdict:
    authorized: ConditionCause
    ready: ConditionCause
    state: str
    serving: bool
    """Whether it takes work. It does under its last grant while an edit does not fit."""
    refusal: ConditionCause | None = None
    """Why its spec is not in force."""


@dataclass(frozen=True, slots=True)
class Decision:
    grants: Grants
    verdicts: Mapping[str, QueueVerdict]


def is_cluster(parent: str) -> bool:
    return parent.startswith(CLUSTER_PREFIX)


def counted_as(phase: str) -> str:
    """The one of `PHASES` that counts a PodGroup in this phase."""
    return phase.lower() if phase.lower() in PHASES else "unknown"
