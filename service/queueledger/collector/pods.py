"""A Pod's fact. Only the fields named here are decoded, so env and args never reach memory."""

from collections.abc import Iterable
from datetime import datetime

from queueledger.collector.metadata import GROUP_ANNOTATION, Metadata, Wire, clean, readable
from queueledger.domain.facts import PodFact, Texts
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.quantities import NANO, Resources, decimal_texts, largest, total

_VGPU_NUMBER = "volcano.sh/vgpu-number"
_PER_VGPU = ("volcano.sh/vgpu-memory", "volcano.sh/vgpu-memory-percentage", "volcano.sh/vgpu-cores")


class Requirements(Wire):
    requests: Texts = {}


class Container(Wire):
    name: str
    resources: Requirements | None = None
    restart_policy: str = ""


class Spec(Wire):
    containers: list[Container]
    init_containers: list[Container] = []
    node_name: str = ""
    scheduler_name: str = ""
    overhead: Texts = {}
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


class Pod(Wire):
    metadata: Metadata
    spec: Spec
    status: Status


def pod_fact(pod: Pod, node_class: str, labels: Iterable[str], problems: list[str]) -> PodFact:
    metadata, status = pod.metadata, pod.status
    deletion = metadata.deletion_timestamp
    return PodFact(
        requests=decimal_texts(effective_request(pod, problems)),
        group=clean(metadata.annotations.get(GROUP_ANNOTATION, "")),
        phase=clean(status.phase, 63),
        node=pod.spec.node_name,
        node_class=node_class,
        scheduled_at=_scheduled_at(status),
        finished_at=_finished_at(pod) if status.phase in ("Succeeded", "Failed") else None,
        deletion_at=None if deletion is None else instant_of(deletion),
        grace_seconds=metadata.deletion_grace_period_seconds,
        labels=metadata.kept_labels(labels),
        annotations=metadata.kept_annotations(),
    )


def effective_request(pod: Pod, problems: list[str]) -> Resources:
    """What the scheduler sets aside: the most that the pod needs at any one time, and overhead."""
    spec, status = pod.spec, pod.status
    states = {
        each.name: each for each in status.container_statuses + status.init_container_statuses
    }
    infeasible = any(
        (condition.type, condition.reason) == ("PodResizePending", "Infeasible")
        for condition in status.conditions
    )

    def request(container: Container) -> Resources:
        asked = container.resources.requests if container.resources else {}
        field = f"spec.containers[{container.name}].resources.requests"
        state = states.get(container.name)
        if state is None or state.resources is None:
            return _with_whole_vgpus(readable(asked, field, problems))
        # During a resize it holds the larger of old and new. Only some resources can be resized.
        actual = [state.resources.requests, state.allocated_resources]
        if infeasible:
            asked = {name: value for name, value in asked.items() if name not in actual[0]}
        distinct = [asked, *(each for each in actual if each != asked)]
        return _with_whole_vgpus(largest(readable(each, field, problems) for each in distinct))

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
        needed |= readable(spec.resources.requests, "spec.resources.requests", problems)
    if spec.overhead:
        needed = total([needed, readable(spec.overhead, "spec.overhead", problems)])
    return needed


def _with_whole_vgpus(request: Resources) -> Resources:
    """vGPU memory and cores are asked for each vGPU, and held on each."""
    count = request.get(_VGPU_NUMBER, 0) // NANO
    if count <= 1:
        return request
    return request | {name: request[name] * count for name in _PER_VGPU if name in request}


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
