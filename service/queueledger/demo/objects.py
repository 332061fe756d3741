"""The scenario as Kubernetes objects."""

from collections.abc import Iterator

from queueledger.demo import scenario
from queueledger.demo.node_history import SPARE
from queueledger.demo.scenario import A100, DAYS, DEV, H100, TEAM, URGENT, DemoJob, Share, Tenant
from queueledger.domain.instants import DAY, Instant, instant_text
from queueledger.domain.queues.model import ALLOWED_NAMESPACES, ROOT
from queueledger.domain.queues.references import (
    CLUSTER_PREFIX,
    DEFAULT_QUEUE,
    NAMESPACE_PREFIX,
    TENANT_LABEL,
)
from queueledger.kube.client import Object
from queueledger.kube.resources import (
    ADJUSTMENTS,
    BUDGETS,
    JOBS,
    NAMESPACE_QUEUES,
    NAMESPACES,
    NODES,
    QUEUES,
    RATE_CARDS,
    Resource,
)
from queueledger.queue_queries.scheduler_config import PRIORITY_CLASSES
from queueledger.sandbox.initial_objects import gpu_node
from queueledger.sandbox.stand_ins import RUN_SECONDS

GPU = "nvidia.com/gpu"
MEMBER = "member"
"""In each featured tenant's namespace, a service account with the `edit` role."""

_RECORD_USERS = "queueledger.io/record-users"
_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
_BINDINGS = Resource("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings")

Creation = tuple[Resource, Object]


def product(model: str) -> str:
    return f"NVIDIA-{model}"


def node(name: str, model: str) -> Object:
    return gpu_node(name, product(model))


def lasting_objects(tenants: list[Tenant]) -> Iterator[Creation]:
    """The Namespaces and Nodes, whose past is recorded too. No webhook checks them."""
    for tenant in tenants:
        labels = {
            TENANT_LABEL: tenant.name,
            "cost-center": tenant.department,
            _RECORD_USERS: "true",
        }
        yield NAMESPACES, {"metadata": {"name": tenant.name, "labels": labels}}
        for model in (A100, H100):
            yield NODES, node(tenant.node(model), model)
    yield NODES, node(SPARE, A100) | {"spec": {"unschedulable": True}}


def cluster_objects(tenants: list[Tenant], now: Instant) -> Iterator[Creation]:
    """The objects that only an administrator may create. They can be created in any order."""
    for department in sorted({tenant.department for tenant in tenants}):
        members = [tenant for tenant in tenants if tenant.department == department]
        shares = [tenant.queues[TEAM] for tenant in members]
        most = sum(share.capability for share in shares) + 8
        share = Share(most, sum(s.deserved for s in shares), sum(s.guarantee for s in shares))
        allowed = {ALLOWED_NAMESPACES: ",".join(tenant.name for tenant in members)}
        spec = {"parent": ROOT, "weight": 1, **_limits(share)}
        yield QUEUES, {"metadata": {"name": department, "annotations": allowed}, "spec": spec}
    yield PRIORITY_CLASSES, {"metadata": {"name": URGENT}, "value": 1000}
    rates = [
        {"resource": "cpu", "perHour": "0.03"},
        {"resource": "memory", "unit": "1Gi", "perHour": "0.004"},
        {"resource": GPU, "perHour": "2.00"},
        {"resource": GPU, "nodeClass": product(H100), "perHour": "4.10"},
        {"resource": GPU, "basis": "guaranteed", "perHour": "0.25"},
    ]
    since = instant_text(now - now % DAY - (DAYS + 1) * DAY)
    spec = {"currency": "USD", "validFrom": since, "rates": rates}
    yield RATE_CARDS, {"metadata": {"name": "standard"}, "spec": spec}
    yield from _budgets(tenants)
    credit = {
        "tenant": tenants[0].name,
        "month": scenario.last_month(now),
        "amount": "-250.00",
        "reason": "Credit for a run lost to a faulty node",
    }
    yield ADJUSTMENTS, {"metadata": {"name": "faulty-node"}, "spec": credit}


def tenant_objects(tenant: Tenant) -> Iterator[Creation]:
    """The objects in a tenant's namespace. Each queue comes before its children."""
    for name, share in tenant.queues.items():
        parent = CLUSTER_PREFIX + tenant.department if name == TEAM else TEAM
        metadata = {"namespace": tenant.name, "name": name}
        yield NAMESPACE_QUEUES, {"metadata": metadata, "spec": {"parent": parent, **_limits(share)}}
    if tenant.featured:
        metadata = {"namespace": tenant.name, "name": MEMBER}
        yield _ACCOUNTS, {"metadata": metadata}
        role = {"apiGroup": _BINDINGS.group, "kind": "ClusterRole", "name": "edit"}
        subjects = [{"kind": _ACCOUNTS.kind, **metadata}]
        yield _BINDINGS, {"metadata": metadata, "roleRef": role, "subjects": subjects}


def volcano_job(job: DemoJob) -> Object:
    labels = {"project": job.project}
    resources = {kind: requests(job) for kind in ("requests", "limits")}
    template = {
        "metadata": {
            "labels": dict(labels),
            **({"annotations": {RUN_SECONDS: str(job.seconds)}} if job.seconds else {}),
        },
        "spec": {
            "restartPolicy": "Never",
            "nodeSelector": {"nvidia.com/gpu.product": product(job.model)},
            "containers": [{"name": "main", "image": "none", "resources": resources}],
        },
    }
    queue = NAMESPACE_PREFIX + job.queue if job.queue else DEFAULT_QUEUE
    sla = {"annotations": {"volcano.sh/sla-waiting-time": job.sla}} if job.sla else {}
    return {
        "apiVersion": JOBS.api_version,
        "kind": JOBS.kind,
        "metadata": {"namespace": job.tenant.name, "name": job.name, "labels": labels, **sla},
        "spec": {
            "schedulerName": "volcano",
            "queue": queue,
            "minAvailable": job.pods,
            **({"priorityClassName": job.priority_class} if job.priority_class else {}),
            "tasks": [{"name": "worker", "replicas": job.pods, "template": template}],
        },
    }


def _budgets(tenants: list[Tenant]) -> Iterator[Creation]:
    """Some Budgets run out during the month. The blocking one does not, so jobs keep arriving."""
    specs: dict[str, Object] = {
        tenant.name: {"tenant": tenant.name, "limits": {"cost": cost}}
        for tenant, cost in zip(tenants, (24_000, 12_000, 30_000, 16_000), strict=False)
    }
    dev = f"{tenants[0].name}/{DEV}"
    weekly = {"period": "Week", "limits": {"hours": {GPU: 700}}, "action": "Block"}
    specs[dev.replace("/", "-")] = {"queue": dev, **weekly}
    for name, spec in specs.items():
        yield BUDGETS, {"metadata": {"name": name}, "spec": spec}


def requests(job: DemoJob) -> dict[str, str]:
    units = job.gpus or 4
    gpus = {GPU: str(units)} if job.gpus else {}
    return {"cpu": str(8 * units), "memory": f"{64 * units}Gi", **gpus}


def _limits(share: Share) -> Object:
    return {
        "capability": {GPU: str(share.capability)},
        "deserved": {GPU: str(share.deserved)},
        "guarantee": {"resource": {GPU: str(share.guarantee)}},
    }
