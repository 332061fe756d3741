"""Holdings: resources held over [start, end) by one holder, and whose they are."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple, Self

import msgspec

from queueledger.domain.instants import Instant
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.references import tenant_of

NO_JOB = "(none)"
UNKNOWN = "(unknown)"
"""In place of a user or an end reason that was not recorded."""
POD_LABEL_PREFIX = "pod:"
"""In a holding's labels, the prefix of a pod's label whose key its Namespace has too."""
# A holding's labels carry these two dimensions. No Kubernetes label has a colon in its key.
USER_LABEL = ":user"
END_REASON_LABEL = ":end"


class Basis(StrEnum):
    ALLOCATED = "allocated"
    RESERVED = "reserved"
    GUARANTEED = "guaranteed"


class CapacityBasis(StrEnum):
    """The bases of accounts that have no tenant, namespace or queue. Amounts can be negative."""

    CAPACITY = "capacity"
    UNAVAILABLE = "unavailable"
    OVERCOMMITTED = "overcommitted"
    CONTENDED = "contended"
    """What a pod holds of a resource that its Node's pods may exceed together.

    The holding's job is the Node, and its labels say how much the Node has.
    """
    CONTENDED_UNAVAILABLE = "contended-unavailable"


class Origin(StrEnum):
    OBSERVED = "observed"
    ESTIMATED = "estimated"
    """Its end was lost in a gap, so it is the earliest that it can have been."""
    IMPORTED = "imported"


class Account(msgspec.Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """The dimensions by which usage is rolled up."""

    cluster: str
    tenant: str
    namespace: str
    namespace_uid: str
    queue: str
    node_class: str
    basis: str
    """A `Basis` or a `CapacityBasis`."""
    origin: Origin


class TenantScope(NamedTuple):
    """One tenant's time in one namespace: the unit in which a caller may see usage."""

    cluster: str
    namespace_uid: str
    tenant: str

    @classmethod
    def of(cls, cluster: str, metadata: Mapping[str, Any]) -> Self:
        """The current scope of the Namespace with this metadata."""
        return cls(cluster, metadata["uid"], tenant_of(metadata["name"], metadata.get("labels")))


class Holding(msgspec.Struct, array_like=True, gc=False):
    account: Account
    start: Instant
    end: Instant
    job: str
    resources: Resources
    labels: dict[str, str]
    workload: str = ""
    """Empty where only the job is known."""
    quota_offset: Resources = {}
    """What the scheduler counts against the queue beyond `resources`; it may be negative."""


def span_class(start: Instant, end: Instant) -> int:
    """The least c for which the holding is shorter than 4**c seconds.

    Indexed by class and start, the holdings that overlap a window are a few short range scans.
    """
    return ((end - start).bit_length() + 1) // 2


SPAN_CLASSES = range(1, 20)
