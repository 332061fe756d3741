"""A pod's effective request, as the scheduler works it out."""

from collections.abc import Callable

import msgspec
from cachetools import FIFOCache

from queueledger.collector.gpu_sharing import on_every_vgpu
from queueledger.collector.metadata import capped, readable
from queueledger.collector.pod_schema import Container, ContainerStatus, Pod, PodStatus
from queueledger.domain.accounting.facts import Quantities, Texts
from queueledger.domain.quantities import Resources, decimal_texts, largest, total

_MAX_KEY_BYTES = 2048
_cache: FIFOCache[bytes, tuple[Resources, Quantities]] = FIFOCache(1024)
_encode = msgspec.msgpack.Encoder().encode


def requests_of(pod: Pod, problems: list[str]) -> tuple[Resources, Quantities]:
    """The effective request, as amounts and as text. Cached, since most pods repeat one."""
    spec, status = pod.spec, pod.status
    actual = [
        (each.name, each.resources, each.allocated_resources)
        for each in status.container_statuses + status.init_container_statuses
        if each.resources
    ]
    resized = (actual, status.resources, status.allocated_resources, _is_infeasible(status))
    key = _encode((spec.containers, spec.init_containers, spec.overhead, spec.resources, resized))
    if key in _cache:
        return _cache[key]
    requests = capped(effective_request(pod, on_every_vgpu, problems), problems)
    found = requests, decimal_texts(requests)
    if not problems and len(key) <= _MAX_KEY_BYTES:
        _cache[key] = found
    return found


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
    infeasible = _is_infeasible(status)

    def sized(asked: Texts, state: ContainerStatus | PodStatus | None, field: str) -> Resources:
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
    init_peak: Resources = {}
    for container in spec.init_containers:
        # Only its own resources can peak here. Copying all at each step would be quadratic.
        for name, amount in request(container).items():
            with_sidecars = sidecars.get(name, 0) + amount
            init_peak[name] = max(init_peak.get(name, 0), with_sidecars)
            if container.restart_policy == "Always":
                sidecars[name] = with_sidecars
    needed = total([sidecars, *map(request, spec.containers)])
    if init_peak:
        needed = largest([needed, init_peak])
    if spec.resources:
        whole = sized(spec.resources.requests, status, "spec.resources.requests")
        needed |= {name: whole[name] for name in spec.resources.requests if name in whole}
    if spec.overhead:
        needed = total([needed, readable(spec.overhead, "spec.overhead", problems)])
    return needed


def _is_infeasible(status: PodStatus) -> bool:
    for condition in status.conditions:
        if condition.type == "PodResizePending":
            return condition.reason == "Infeasible"
    return False
