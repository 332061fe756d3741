"""A Pod's fact. Only the fields named here are decoded, so env and args never reach memory."""

from collections.abc import Callable
from datetime import datetime

from queueledger.collector.gpu_sharing import GPU, PodShares, on_every_vgpu
from queueledger.collector.metadata import GROUP_ANNOTATION, Metadata, Wire, clean, readable
from queueledger.collector.nodes import NodeInfo
from queueledger.domain.facts import PodFact, Texts
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.quantities import Resources, decimal_texts, largest, total
from queueledger.domain.references import DEVICE_CLASS_PREFIX
from queueledger.settings import Settings

# Asks for devices of a class as an extended resource.
_IMPLICIT_CLASS = "deviceclass.resource.kubernetes.io/"


class Requirements(Wire):
    requests: Texts = {}


class Container(Wire):
    name: str
    resources: Requirements | None = None
    restart_policy: str = ""


class ClaimReference(Wire):
    resource_claim_name: str = ""


class Spec(Wire):
    containers: list[Container]
    init_containers: list[Container] = []
    node_name: str = ""
    scheduler_name: str = ""
    overhead: Texts = {}
    resource_claims: list[ClaimReference] = []
    resources: Requirements | None = None


class Terminated(Wire):
    exit_code: int = 0
    finished_at: datetime | None = None


class Running(Wire):
    pass


class State(Wire):
    running: Running | None = None
    terminated: Terminated | None = None


class ContainerStatus(Wire):
    name: str
    state: State
    resources: Requirements | None = None
    allocated_resources: Texts = {}


class PodCondition(Wire):
    type: str
    status: str
    reason: str = ""
    last_transition_time: datetime | None = None


class Status(Wire):
    phase: str = "Pending"
    conditions: list[PodCondition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    resources: Requirements | None = None
    allocated_resources: Texts = {}
    resource_claim_statuses: list[ClaimReference] = []
    extended_resource_claim_status: ClaimReference | None = None


class Pod(Wire):
    metadata: Metadata
    spec: Spec
    status: Status


def pod_fact(
    pod: Pod, node: NodeInfo, workload: str, settings: Settings, problems: list[str]
) -> PodFact:
    metadata, status = pod.metadata, pod.status
    deletion, controller = metadata.deletion_timestamp, metadata.controller()
    requests = effective_request(pod, on_every_vgpu, problems)
    shares = _shares(pod, requests, node, settings) if pod.spec.node_name else {}
    # A static pod's mirror takes the static pod's times, which an earlier mirror was charged for.
    is_mirror = controller is not None and controller.kind == "Node"
    fact = PodFact(
        requests=decimal_texts(requests),
        group=clean(metadata.annotations.get(GROUP_ANNOTATION, "")),
        phase=clean(status.phase, 63),
        node=pod.spec.node_name,
        node_class=node.node_class,
        scheduled_at=None if is_mirror else _scheduled_at(status),
        finished_at=_finished_at(pod) if status.phase in ("Succeeded", "Failed") else None,
        deletion_at=None if deletion is None else instant_of(deletion),
        grace_seconds=metadata.deletion_grace_period_seconds,
        labels=metadata.kept_labels(settings.labels),
        annotations=metadata.kept_annotations(),
        shares=decimal_texts(shares),
        controller=clean(controller.name) if controller else "",
        workload=workload,
    )
    if pod.spec.resource_claims or status.extended_resource_claim_status:
        extended = status.extended_resource_claim_status or ClaimReference()
        named = (*pod.spec.resource_claims, *status.resource_claim_statuses, extended)
        fact.claims = sorted({each.resource_claim_name for each in named} - {""})
        fact.extended_claim = extended.resource_claim_name
    return fact


def _shares(pod: Pod, requests: Resources, node: NodeInfo, settings: Settings) -> Resources:
    """What is charged in place of some requests. Zero charges nothing."""
    metadata, spec = pod.metadata, pod.spec
    # Such a pod only keeps a card for the pods that share it, and they pay.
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
    return name.replace(_IMPLICIT_CLASS, DEVICE_CLASS_PREFIX)


def effective_request(
    pod: Pod, held: Callable[[Resources], Resources], problems: list[str]
) -> Resources:
    """What the scheduler sets aside: the most that the pod needs at any one time, and overhead.

    `held` gives what one container holds for its request.
    """
    spec, status = pod.spec, pod.status
    states = {
        each.name: each for each in status.container_statuses + status.init_container_statuses
    }
    infeasible = any(
        (condition.type, condition.reason) == ("PodResizePending", "Infeasible")
        for condition in status.conditions
    )

    def sized(asked: Texts, state: ContainerStatus | Status | None, field: str) -> Resources:
        if state is None or state.resources is None:
            return readable(asked, field, problems)
        # During a resize it holds the larger of old and new. Only some resources can be resized.
        actual = [state.resources.requests, state.allocated_resources]
        if infeasible:
            asked = {name: value for name, value in asked.items() if name not in actual[0]}
        distinct = [asked, *(each for each in actual if each != asked)]
        return largest(readable(each, field, problems) for each in distinct)

    def request(container: Container) -> Resources:
        asked = container.resources.requests if container.resources else {}
        field = f"spec.containers[{container.name}].resources.requests"
        return held(sized(asked, states.get(container.name), field))

    sidecars: Resources = {}
    steps = []
    for container in spec.init_containers:
        steps.append(total([sidecars, request(container)]))
        if container.restart_policy == "Always":
            sidecars = steps[-1]
    needed = total([sidecars, *map(request, spec.containers)])
    if steps:
        needed = largest([needed, *steps])
    if spec.resources:
        whole = sized(spec.resources.requests, status, "spec.resources.requests")
        needed |= {name: whole[name] for name in spec.resources.requests if name in whole}
    if spec.overhead:
        needed = total([needed, readable(spec.overhead, "spec.overhead", problems)])
    return needed


def _scheduled_at(status: Status) -> Instant | None:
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
