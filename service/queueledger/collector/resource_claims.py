"""Converts a ResourceClaim to its fact. Its devices are named as Volcano names them in a Queue."""

from queueledger.collector.metadata import Metadata, Wire, capped, readable
from queueledger.domain.accounting.facts import ResourceClaimFact, Texts
from queueledger.domain.quantities import NANO, Resources, decimal_texts, total
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX

API_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")


class CapacityRequest(Wire):
    requests: Texts = {}


class DeviceRequest(Wire):
    """A request, an alternative, or what `exactly` holds. Before v1beta2 there is no `exactly`."""

    name: str = ""
    device_class_name: str = ""
    allocation_mode: str = ""
    count: int = 1
    capacity: CapacityRequest | None = None
    exactly: DeviceRequest | None = None
    first_available: list[DeviceRequest] = []


class AllocationResult(Wire):
    request: str
    driver: str = ""
    admin_access: bool = False
    consumed_capacity: Texts = {}


class Devices(Wire):
    requests: list[DeviceRequest] = []
    results: list[AllocationResult] | None = None


class HasDevices(Wire):
    devices: Devices | None = None


class Consumer(Wire):
    resource: str
    uid: str


class ClaimStatus(Wire):
    allocation: HasDevices | None = None
    reserved_for: list[Consumer] = []


class Claim(Wire):
    metadata: Metadata
    spec: HasDevices
    status: ClaimStatus | None = None


def claim_fact(claim: Claim, problems: list[str]) -> ResourceClaimFact:
    classes, requested = {}, []
    for request in claim.spec.devices.requests if claim.spec.devices else ():
        exact = request.exactly or request
        classes[request.name] = exact.device_class_name
        for option in request.first_available:
            classes[f"{request.name}/{option.name}"] = option.device_class_name
        # Volcano counts neither alternatives nor "all devices" against a queue.
        if exact.device_class_name and exact.allocation_mode != "All":
            capacity = exact.capacity.requests if exact.capacity else {}
            each = _device(exact.device_class_name, capacity, problems)
            requested.append({name: amount * exact.count for name, amount in each.items()})
    devices = claim.status.allocation.devices if claim.status and claim.status.allocation else None
    allocated = [
        _device(classes[result.request], result.consumed_capacity, problems)
        for result in (devices and devices.results) or ()
        # Admin access only monitors a device, which stays free for others.
        if not result.admin_access
    ]
    fact = ResourceClaimFact(
        decimal_texts(capped(total(requested), problems)),
        decimal_texts(capped(total(allocated), problems)),
    )
    fact.drivers = {
        classes[result.request]: result.driver
        for result in (devices and devices.results) or ()
        if result.driver not in ("", classes.get(result.request)) and not result.admin_access
    }
    if claim.status and all(each.resource == "pods" for each in claim.status.reserved_for):
        fact.reserved_for = sorted(each.uid for each in claim.status.reserved_for)
    return fact


def _device(device_class: str, capacity: Texts, problems: list[str]) -> Resources:
    name = DEVICE_CLASS_PREFIX + device_class
    parts = readable(capacity, f"the capacity of {name}", problems)
    return {name: NANO, **{f"{part}.{name}": amount for part, amount in parts.items() if amount}}
