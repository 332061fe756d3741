"""The facts of Namespaces and custom resources, from any version of Volcano's schemas."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from queueledger.collector.metadata import (
    MAX_TEXT,
    CustomObject,
    clean,
    quantities_of,
)
from queueledger.domain.accounting.facts import (
    AdjustmentFact,
    BudgetFact,
    Condition,
    ExtendCluster,
    GrantFact,
    NamespaceFact,
    NamespaceQueueFact,
    PodGroupFact,
    QueueFact,
    RateCardFact,
)
from queueledger.domain.queues.references import AUTHOR_ANNOTATION, QueueRef, tenant_of

MAX_TASKS = 256
"""The entries of `minTaskMember` that are recorded. No charge depends on them."""

# Volcano's controller leaves a queue's guarantee in force in these states.
_NATIVE_GRANTED = ("Ready", "QueueClosing", "QueueClosed")


def pod_group_fact(
    group: CustomObject, queue: str, labels: Iterable[str], problems: list[str]
) -> PodGroupFact:
    metadata, spec = group.metadata, group.spec
    controller = metadata.controller()
    tasks = islice(spec.get("minTaskMember", {}).items(), MAX_TASKS)
    return PodGroupFact(
        queue=queue,
        phase=clean(group.status.get("phase", ""), 63),
        job=clean(controller.name) if controller else metadata.name,
        min_member=spec.get("minMember", 0),
        min_task_member={clean(name): count for name, count in tasks},
        min_resources=quantities_of(spec.get("minResources"), "spec.minResources", problems),
        priority_class=clean(spec.get("priorityClassName", "")),
        conditions=_conditions(group),
        labels=metadata.kept_labels(labels),
        annotations=metadata.kept_annotations(),
    )


def queue_fact(queue: CustomObject, labels: Iterable[str], problems: list[str]) -> QueueFact:
    spec = queue.spec
    return QueueFact(
        **_queue_fields(queue, labels, problems),
        parent=clean(spec.get("parent", "")),
        weight=spec.get("weight", 1),
        extend_clusters=[
            ExtendCluster(
                clean(each.get("name", "")),
                each.get("weight", 0),
                quantities_of(each.get("capacity"), "spec.extendClusters.capacity", problems),
            )
            for each in spec.get("extendClusters", ())
        ],
        allowed_namespaces=[clean(name) for name in spec.get("allowedNamespaces", ())],
    )


def namespace_queue_fact(
    queue: CustomObject, native: bool, labels: Iterable[str], problems: list[str]
) -> NamespaceQueueFact:
    """In native mode Volcano's controller grants, and says so only through `Ready`."""
    namespace = queue.metadata.namespace
    fact = NamespaceQueueFact(
        **_queue_fields(queue, labels, problems),
        parent=str(QueueRef.from_parent(namespace, clean(queue.spec.get("parent", "")))),
        desired_state=clean(queue.spec.get("state", "")),
        conditions=_conditions(queue),
        mirror=clean(queue.status.get("mirror", "")),
        deletion_at=queue.metadata.deletion_at(),
    )
    if (granted := queue.status.get("granted")) is not None:
        fact.granted = GrantFact(
            str(QueueRef.from_parent(namespace, clean(granted.get("parent", "")))),
            quantities_of(granted.get("guarantee"), "status.granted.guarantee", problems),
        )
    elif native and any(
        each.type == "Ready" and each.reason in _NATIVE_GRANTED for each in fact.conditions
    ):
        fact.granted = GrantFact(fact.parent, fact.guarantee)
    return fact


def namespace_fact(namespace: CustomObject, labels: Iterable[str]) -> NamespaceFact:
    metadata = namespace.metadata
    tenant = tenant_of(metadata.name, metadata.labels)
    return NamespaceFact(
        tenant, metadata.kept_labels(labels), metadata.kept_annotations(), metadata.deletion_at()
    )


def spec_fact(
    kind: type[RateCardFact | BudgetFact | AdjustmentFact], own: CustomObject
) -> RateCardFact | BudgetFact | AdjustmentFact:
    author = clean(own.metadata.annotations.get(AUTHOR_ANNOTATION, ""))
    return kind(_without_nul(own.spec), author)


def _queue_fields(
    queue: CustomObject, labels: Iterable[str], problems: list[str]
) -> dict[str, Any]:
    spec = queue.spec
    guarantee = spec.get("guarantee", {}).get("resource")
    reservation = queue.status.get("reservation", {})
    return {
        "capability": quantities_of(spec.get("capability"), "spec.capability", problems),
        "deserved": quantities_of(spec.get("deserved"), "spec.deserved", problems),
        "guarantee": quantities_of(guarantee, "spec.guarantee.resource", problems),
        "reclaimable": spec.get("reclaimable"),
        "priority": spec.get("priority", 0),
        "dequeue_strategy": clean(spec.get("dequeueStrategy", "")),
        "state": clean(queue.status.get("state", "")),
        "reserved_nodes": [clean(node) for node in reservation.get("nodes", ())],
        "reservation": quantities_of(
            reservation.get("resource"), "status.reservation.resource", problems
        ),
        "labels": queue.metadata.kept_labels(labels),
        "annotations": queue.metadata.kept_annotations(),
    }


def _conditions(holder: CustomObject) -> list[Condition]:
    return [
        Condition(*(clean(each.get(name, ""), MAX_TEXT) for name in Condition.__struct_fields__))
        for each in holder.status.get("conditions", [])[-8:]
    ]


def _without_nul(value: Any) -> Any:
    if isinstance(value, dict):
        return {clean(key): _without_nul(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_nul(each) for each in value]
    return clean(value, 4 * MAX_TEXT) if isinstance(value, str) else value
