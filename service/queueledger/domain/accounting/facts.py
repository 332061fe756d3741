"""Facts: the allow-listed fields of an object, which is all of it that we ever store.

Quantities are decimal strings in base units and times are instants. A field at its default is
left out of the JSON, so adding a field with a default keeps old events readable.
"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from queueledger.domain.instants import FOREVER

# The bounds keep any readable event within PostgreSQL's limits on integers and index keys.
Short = Annotated[str, Meta(max_length=63)]
Name = Annotated[str, Meta(max_length=317)]
Time = Annotated[int, Meta(ge=0, le=FOREVER)]
Quantities = dict[Name, str]
Texts = dict[str, str]


class Data(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """The JSON conventions of everything that is stored."""


class _Fact(Data, tag_field="kind", tag=lambda name: name.removesuffix("Fact")):
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.kind = cls.__name__.removesuffix("Fact")


class Condition(Data):
    """Without its timestamps, which the scheduler rewrites in every cycle."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class PodFact(_Fact):
    requests: Quantities = {}
    group: Name = ""
    phase: Short = "Pending"
    node: Name = ""
    node_class: Short = ""
    scheduled_at: Time | None = None
    finished_at: Time | None = None
    """The end of its last container, once the pod is over and the kubelet has said."""
    deletion_at: Time | None = None
    grace_seconds: int = 0
    labels: Texts = {}
    annotations: Texts = {}
    shares: Quantities = {}
    """Its grant of shared GPUs. Each entry is charged in place of the request of that name."""
    claims: list[Name] = []
    """The names of its ResourceClaims."""
    extended_claim: Name = ""
    """The one among them that backs its extended resources, which `requests` has already."""
    controller: Name = ""
    workload: Name = ""
    """Its top-level owner as `<kind>/<name>`, if it has a controller."""
    invented: int = 0
    """How many invented resources are summed as `(other)`."""
    user: Name = ""
    """Who submitted its workload, if admission proves that."""
    disruption: Short = ""
    """The `EndReason` that its status announces. It may yet run on."""
    end_reason: Short = ""
    """Once it is over or being deleted, the `EndReason` that this version of it shows."""


class ResourceClaimFact(_Fact):
    requested: Quantities = {}
    """What Volcano counts against a queue before it allocates the claim."""
    allocated: Quantities = {}
    reserved_for: list[Short] = []
    """The UIDs of its pods. None are listed if it is reserved for anything else."""
    drivers: dict[Name, Name] = {}
    """The driver of each allocated device class, unless it has the class's name."""


class PodGroupFact(_Fact):
    queue: Name
    phase: Short = ""
    job: Name = ""
    """Its controller's name, else its own."""
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    min_resources: Quantities = {}
    priority_class: str = ""
    conditions: list[Condition] = []
    labels: Texts = {}
    annotations: Texts = {}
    queue_is_missing: bool = False
    workload: Name = ""
    """Its top-level owner, else itself, as `<kind>/<name>`."""
    invented: int = 0
    """How many invented resources are summed as `(other)`."""
    user: Name = ""
    """Who submitted its workload, if admission proves that."""


class _AnyQueueFact(_Fact):
    parent: Name = ""
    """In the ledger's spelling: a Queue's name or `<namespace>/<name>`."""
    capability: Quantities = {}
    deserved: Quantities = {}
    guarantee: Quantities = {}
    reclaimable: bool | None = None
    priority: int = 0
    dequeue_strategy: str = ""
    state: str = ""
    reserved_nodes: list[str] = []
    reservation: Quantities = {}
    labels: Texts = {}
    annotations: Texts = {}

    @property
    def effective_parent(self) -> str:
        return self.parent


class ExtendCluster(Data):
    name: str = ""
    weight: int = 0
    capacity: Quantities = {}


class QueueFact(_AnyQueueFact):
    weight: int = 1
    extend_clusters: list[ExtendCluster] = []
    allowed_namespaces: list[str] = []


class GrantFact(Data):
    parent: Name
    guarantee: Quantities = {}


class NamespaceQueueFact(_AnyQueueFact):
    desired_state: str = ""
    conditions: list[Condition] = []
    mirror: str = ""
    granted: GrantFact | None = None
    deletion_at: Time | None = None

    @property
    def effective_parent(self) -> str:
        """The parent that it asks for counts only until it has been granted one."""
        return self.granted.parent if self.granted else self.parent


class NamespaceFact(_Fact):
    tenant: Short
    labels: Texts = {}
    annotations: Texts = {}
    deletion_at: Time | None = None


class NodeCapacity(Data):
    allocatable: Quantities = {}
    """In the units that pods are charged in, so a shared GPU counts as one card."""
    shared: list[Name] = []
    """The resources of which pods' shares can add up to more than there is."""
    cordoned: bool = False
    not_ready: bool = False
    ready_changed_at: Time = 0


class NodeFact(_Fact):
    node_class: Short = ""
    byte_resources: list[Name] = []
    """What it offers in bytes, other than the well-known resources."""
    capacity: NodeCapacity | None = None


class ResourceSliceFact(_Fact):
    """The devices that a driver offers on one Node. It is copied to each partition."""

    node: Name
    pool: Annotated[str, Meta(min_length=1, max_length=317)]
    generation: int = 0
    devices: Quantities = {}
    shared: list[Name] = []


class CapacityStartFact(_Fact):
    """Every Node's capacity is recorded from this object's creation. Each partition has a copy."""


class ResourceUnitFact(_Fact):
    """A Node has offered the resource of this name in bytes. Cluster-scoped, and never removed."""


class ResourceOfferFact(_Fact):
    """A Node or a device driver has offered the resource of this name. It is never removed."""


class NodeClassFact(_Fact):
    """A Node's class and capacity, copied to each partition, since the fold reads no other."""

    node_class: Short = ""
    capacity: NodeCapacity | None = None


class _SpecFact(_Fact):
    """One of our own kinds, whose spec holds nothing private."""

    spec: dict[str, Any]
    author: str = ""


class RateCardFact(_SpecFact):
    pass


class BudgetFact(_SpecFact):
    pass


class AdjustmentFact(_SpecFact):
    pass


class ImportFact(_Fact):
    """One row of backfilled history."""

    queue: Name
    start: Time
    end: Time
    resources: Quantities
    tenant: Short = ""
    node_class: Short = ""
    author: str = ""
    import_id: Short = ""
    """Empty in a row from version 0.1 or 0.2."""
    job_id: Name = ""
    """Tells apart rows that share a name, such as the tasks of an array."""
    voided_by: str | None = None
    """Who withdrew the row, which then holds nothing."""


class _WholeImportFact(_Fact):
    """Cluster-scoped, and named by the import's id. It says whose usage the rows changed."""

    author: str
    start: Time
    end: Time
    tenants: list[Short]


class ImportFileFact(_WholeImportFact):
    """It goes on the log with the import's first rows."""

    file: Name = ""


class ImportVoidFact(_WholeImportFact):
    """It goes on the log with the first of the events that withdraw the import's rows."""

    reason: str


class AccountActivity(Data, array_like=True):
    """How much one account's jobs used one kind of GPU. The lists have an entry for each job."""

    tenant: Short
    namespace: Short
    namespace_uid: Short
    queue: Name
    node_class: Short
    resource: Name
    jobs: list[Name]
    workloads: list[Name]
    """`<kind>/` stands for the workload of that kind which has the job's name."""
    sampled: list[Time]
    """The allocated GPU-seconds for which there were samples."""
    used: list[Time]


class GpuActivityFact(_Fact):
    """An hour of GPU activity in some of a cluster's namespaces. It is never billed."""

    start: Time
    end: Time
    accounts: list[AccountActivity]


class UsageChange(Data):
    """How much more of a resource a correction bills at one price; less, if negative."""

    cluster: str
    basis: str
    resource: str
    per_hour: str
    unit: str
    usage: str
    imported: str
    """The part of `usage` that was imported."""


class Share(Data):
    """The working of a tenant's part of a shared cost: `pool` x `weight` / `total_weight`."""

    cost: str
    """What is shared: idle, unavailable, system, fixed or true-up."""
    pool: str
    by: str
    weight: str
    total_weight: str
    weight_unit: str
    name: str = ""
    """Of a fixed amount."""


class StatementLineFact(Data):
    """One line of a statement. Usage is in base units x seconds."""

    type: Literal["usage", "shared", "correction", "adjustment"]
    month: str
    """The month that it is for; that of a correction or an adjustment may be an earlier one."""
    start: Time
    end: Time
    amount: str
    cluster: str = ""
    namespace: str = ""
    queue: str = ""
    node_class: str = ""
    basis: str = ""
    resource: str = ""
    usage: str = ""
    estimated: str = ""
    imported: str = ""
    card: str = ""
    per_hour: str = ""
    unit: str = ""
    adjustment: str = ""
    author: str = ""
    reason: str = ""
    tags: Texts = {}
    """The recorded labels of its Namespace."""
    changes: list[UsageChange] = []
    """What a correction is made of."""
    share: Share | None = None
    """On a shared line, and on a correction of one."""


class StatementFact(_Fact):
    """A tenant's statement or, on the log, a part of one. It counts only if its close does."""

    tenant: Short
    lines: list[StatementLineFact]
    tenures: list[tuple[str, str]] = []
    """The cluster and UID of each namespace whose usage it covers."""
    part: int = 0
    cost_center: str = ""

    @property
    def size(self) -> int:
        return len(self.lines) + len(self.tenures)


class CutPoint(Data):
    """How much of one partition a close had read."""

    partition: int
    sequence: int
    next_offset: int
    head: str


class SnapshotFact(_Fact):
    """A part of a close's snapshot, under the close's id. Its bytes are beside it in the event."""

    part: int = 0


class SnapshotInfo(Data):
    version: int
    since: Time
    """The snapshot has all usage from this time on."""
    size: int
    sha256: str
    writer: Short = ""
    """The version of queueledger that took it. Another may keep other things in its records."""


class MonthFingerprint(Data, array_like=True):
    """Hashes of what a month's bill was worked out from."""

    inputs: str
    real_names: str
    """Empty unless some usage was waived because its resource was not among them."""


class CloseFact(_Fact):
    """It follows its statements on the log. Only the first close of each number counts."""

    number: int
    id: Short
    month: Short
    zone: Name
    start: Time
    end: Time
    currency: Short
    cut: list[CutPoint]
    gaps: list[tuple[str, Time, Time]] = []
    quarantined: int = 0
    closed: Time = 0
    author: str = ""
    unknown_losses: list[tuple[str, Time, Time]] | None = None
    """The `gaps` in which holders may have come and gone unseen. None in an older close."""
    sizes: dict[Short, int] = {}
    """By tenant, the `size` of its statement, which shows whether a part has been lost."""
    byte_resources: list[Name] | None = None
    """The `Units.names` that it was priced with. None in a close by version 0.1."""
    overfull: list[tuple[str, str]] = []
    """The cluster and name of each namespace whose invented resources its lines sum."""
    billing_rules: int = 1
    """The rules that it was computed by, and is replayed by. Those of 0.1 and 0.2 are 1."""
    issuer: str = ""
    cost_center_label: str = ""
    skipped: list[Short] = []
    """The earlier months with something to bill that it was the first to leave open."""
    snapshot: SnapshotInfo | None = None
    """Of the ledger at its cut."""
    final_through: Short = ""
    """It corrects no month up to this one, and nor does any later close."""
    follows: str = ""
    """A hash of the earlier closes' ids. Empty before version 0.4, like the next two fields."""
    fingerprints: dict[Short, MonthFingerprint] = {}
    """Of its own month, and of each earlier one that it found touched."""
    adjustments: list[str] = []
    """A hash of each Adjustment that it billed, or that was billed and no earlier close lists."""


class ExpiryFact(_Fact):
    """The log up to a close's cut has moved to archives. Each partition has a copy."""

    month: Short
    close_id: Short
    end: Time
    """The month's end, from which on detail is kept."""
    cut: list[CutPoint]
    """The close's, but with the offsets that the next events had at the expiry."""
    first: str
    """The head of partition 0 after its next event, by which a topic that begins there is known."""
    reached: list[CutPoint]
    """The log's end when the totals were taken. It ties the events in between to the cut."""
    recorded: Time
    """Nothing that has expired was recorded, or changed by a later event, after this second."""
    first_start: Time
    """When the ledger's earliest holding began."""
    archives: list[tuple[Time, Name]]
    """Each archive so far, after the end of its last month."""
    archive_hash: str
    """The SHA-256 of the last of them."""
    opening_hash: str


Fact = (
    PodFact
    | ResourceClaimFact
    | PodGroupFact
    | QueueFact
    | NamespaceQueueFact
    | NamespaceFact
    | NodeClassFact
    | NodeFact
    | ResourceSliceFact
    | CapacityStartFact
    | ResourceUnitFact
    | ResourceOfferFact
    | RateCardFact
    | BudgetFact
    | AdjustmentFact
    | ImportFact
    | ImportFileFact
    | ImportVoidFact
    | GpuActivityFact
    | StatementFact
    | SnapshotFact
    | CloseFact
    | ExpiryFact
)
