"""Converts a Pod to its fact."""

from datetime import datetime

from queueledger.collector.end_reasons import disruption_of, end_reason_of
from queueledger.collector.gpu_sharing import GPU, PodShares
from queueledger.collector.metadata import GROUP_ANNOTATION, capped, clean
from queueledger.collector.nodes import NodeInfo
from queueledger.collector.pod_requests import effective_request, requests_of
from queueledger.collector.pod_schema import ClaimReference, Pod, PodStatus
from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.quantities import Resources, decimal_texts, total
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX
from queueledger.domain.resource_names import IMPLICIT_CLASS_PREFIX
from queueledger.settings import Settings


def pod_fact(
    pod: Pod, node: NodeInfo, workload: str, settings: Settings, problems: list[str]
) -> PodFact:
    metadata, status = pod.metadata, pod.status
    controller = metadata.controller()
    requests, texts = requests_of(pod, problems)
    shares = _shares(pod, requests, node, settings) if pod.spec.node_name else {}
    # A re-created mirror pod has the static pod's start time, which would be charged twice.
    is_mirror = controller is not None and controller.kind == "Node"
    fact = PodFact(
        requests=texts,
        group=clean(metadata.annotations.get(GROUP_ANNOTATION, "")),
        phase=clean(status.phase, 63),
        node=pod.spec.node_name,
        node_class=node.node_class,
        scheduled_at=None if is_mirror else _scheduled_at(status),
        finished_at=_finished_at(pod) if status.phase in ("Succeeded", "Failed") else None,
        deletion_at=metadata.deletion_at(),
        grace_seconds=metadata.deletion_grace_period_seconds,
        labels=metadata.kept_labels(settings.labels),
        annotations=metadata.kept_annotations(),
        shares=decimal_texts(capped(shares, problems)) if shares else {},
        controller=clean(controller.name) if controller else "",
        workload=workload,
    )
    if fact.node:
        fact.disruption = disruption_of(status)
        fact.end_reason = end_reason_of(fact)
    if pod.spec.resource_claims or status.extended_resource_claim_status:
        extended = status.extended_resource_claim_status or ClaimReference()
        named = (*pod.spec.resource_claims, *status.resource_claim_statuses, extended)
        fact.claims = sorted({each.resource_claim_name for each in named} - {""})
        fact.extended_claim = extended.resource_claim_name
    return fact


def backed_by_claim(pod: Pod) -> list[str]:
    """The requests that the scheduler has filled with a driver's devices, and not a Node's."""
    extended = pod.status.extended_resource_claim_status
    mappings = extended.request_mappings if extended else ()
    return [_as_device_class(each.resource_name) for each in mappings]


def _shares(pod: Pod, requests: Resources, node: NodeInfo, settings: Settings) -> Resources:
    """What is charged in place of some requests. Zero charges nothing."""
    metadata, spec = pod.metadata, pod.spec
    # A reservation pod holds a card for the pods that share it, and those pods pay.
    if metadata.namespace in settings.gpu_reservation_namespaces and GPU in requests:
        return {GPU: 0}
    granted = requests
    if PodShares.may_differ(node.sharing, metadata.annotations, requests):
        shares = PodShares(node.sharing, metadata.annotations, spec.scheduler_name)
        least = effective_request(pod, shares.of_container, [])
        granted = shares.of_pod(least, len(spec.init_containers), len(spec.containers))
    if pod.status.extended_resource_claim_status:
        granted = total({_as_device_class(name): amount} for name, amount in granted.items())
    if granted is requests:
        return {}
    names = {*granted, *requests}
    return {name: granted.get(name, 0) for name in names if granted.get(name) != requests.get(name)}


def _as_device_class(name: str) -> str:
    return name.replace(IMPLICIT_CLASS_PREFIX, DEVICE_CLASS_PREFIX)


def _scheduled_at(status: PodStatus) -> Instant | None:
    for condition in status.conditions:
        if condition.type == "PodScheduled" and condition.status == "True":
            return _known(condition.last_transition_time)
    return None


def _finished_at(pod: Pod) -> Instant | None:
    """The last container's end, if the kubelet has accounted for all that ran.

    An init container's end alone does not count: its pod may have waited for an image ever since.
    """
    main, init = pod.status.container_statuses, pod.status.init_container_statuses
    sidecars = {each.name for each in pod.spec.init_containers if each.restart_policy == "Always"}
    all_ran = len(main) >= len(pod.spec.containers) and all(each.state.terminated for each in main)
    init_failed = any(
        each.state.terminated and each.state.terminated.exit_code and each.name not in sidecars
        for each in init
    )
    if not (all_ran or init_failed) or any(each.state.running for each in main + init):
        return None
    ends = [
        _known(each.state.terminated.finished_at) for each in main + init if each.state.terminated
    ]
    return None if None in ends else max((end for end in ends if end is not None), default=None)


def _known(moment: datetime | None) -> Instant | None:
    """A runtime that does not know a time writes the epoch."""
    return (instant_of(moment) or None) if moment else None
