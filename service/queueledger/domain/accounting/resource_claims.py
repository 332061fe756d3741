"""ResourceClaims: the devices that a pod holds through them, each charged once.

A claim has no times of its own, so it says only which devices were reserved for which pod. The
pod's record says when they were held. Of the pods that share a claim, the one that was bound first
pays, and when it ends the next takes over.

Both sides leave small records under the claim's name, by which they find each other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from queueledger.domain.accounting.facts import PodFact, ResourceClaimFact
from queueledger.domain.accounting.held_resources import ChangeTime, Stretch, held, stretches_of
from queueledger.domain.accounting.holdings import Origin
from queueledger.domain.accounting.pod_lifecycle import CLAIM_PREFIX, bound_at, pod_interval
from queueledger.domain.accounting.records import (
    CLAIM_USE,
    RESERVATION,
    Level,
    Record,
    RecordSelector,
    Span,
    without,
)
from queueledger.domain.instants import CLOCK_SKEW_SECONDS
from queueledger.domain.quantities import Resources, total
from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX

ANY_POD = "*"
"""The consumer of a claim that is allocated, but not to single pods."""
EXTENDED = ""
"""Stands for the device class of a pod's extended resources, if a claim backs them."""


def observe_claim(claim: Record, fact: ResourceClaimFact, when: ChangeTime) -> None:
    """Its removal ends no reservation: deleting a claim takes no device from a running pod."""
    is_same = type(claim.fact) is ResourceClaimFact and claim.fact.allocated == fact.allocated
    known = claim.reserved if is_same else {}
    consumers = (fact.reserved_for or [ANY_POD]) if fact.allocated else []
    since = max(when.earliest, claim.created)
    if when.after_lost_history and not is_same:
        # A reservation from before a restore of etcd must keep its own record.
        since = max([since, *(each + 1 for each in claim.reserved.values())])
    claim.reserved = {each: known.get(each, since) for each in consumers}


def reservations(claim: Record) -> dict[str, Record]:
    """By UID, a record for each pod that the claim is reserved for now."""
    assert isinstance(claim.fact, ResourceClaimFact)
    found = {}
    for consumer, since in claim.reserved.items():
        uid = f"{claim.uid}#{consumer}#{since}"
        fact = ResourceClaimFact(allocated=claim.fact.allocated, reserved_for=[consumer])
        fact.drivers = claim.fact.drivers
        found[uid] = Record(
            claim.cluster, uid, RESERVATION, claim.namespace, claim.name, since, fact
        )
    return found


def claim_uses(pod: Record) -> dict[str, Record]:
    """By UID, a record for each claim of a bound pod, of when the pod held it."""
    start, end, _ = interval = pod_interval(pod)
    found = {}
    for name in _claim_names(pod):
        uid = f"{pod.uid}#{name}"
        use = found[uid] = Record(
            pod.cluster, uid, CLAIM_USE, pod.namespace, name, start, PodFact()
        )
        use.scheduled, use.until, spans = bound_at(pod), max(end, bound_at(pod)), use.spans
        if pod.rules > 2:
            use.rules = pod.rules
        for first, last, level, _ in stretches_of(pod.levels, *interval):
            if CLAIM_PREFIX + name in level.resources:
                spans.append((spans.pop()[0] if spans and spans[-1][1] == first else first, last))
    return found


def pod_of(record: Record) -> str:
    """The UID of the pod that a use or a reservation is about."""
    if isinstance(record.fact, ResourceClaimFact):
        return record.fact.reserved_for[0]
    return record.uid.removesuffix(f"#{record.name}")


def uses_claims(pod: Record) -> bool:
    return bool(_claim_names(pod))


def claim_context(pod: Record) -> Iterator[RecordSelector]:
    since = pod_interval(pod)[0] - CLOCK_SKEW_SECONDS
    for name in _claim_names(pod):
        for kind in (RESERVATION, CLAIM_USE):
            yield RecordSelector(pod.cluster, pod.namespace, kind, name, since)


def _claim_names(pod: Record) -> list[str]:
    return pod.fact.claims if type(pod.fact) is PodFact and pod.levels else []


class Claims:
    """Finds pods' devices, given at least the records that `claim_context` asked for."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
        self._reservations: dict[tuple[str, str, str, str], list[Record]] = defaultdict(list)

    def add(self, record: Record) -> None:
        """A use or a reservation, in order of creation."""
        claim = record.cluster, record.namespace, record.name
        if record.kind == CLAIM_USE:
            self._uses[claim].append(record)
        else:
            self._reservations[*claim, pod_of(record)].append(record)

    def with_devices(self, pod: Record, stretches: Iterable[Stretch]) -> Iterator[Stretch]:
        """The pod's stretches, with the devices that it pays for in place of its claims."""
        assert isinstance(pod.fact, PodFact)
        uses = (use for use in claim_uses(pod).values() if use.name != pod.fact.extended_claim)
        paid = [each for use in uses for each in self._paid(use)]
        for start, end, level, origin in stretches:
            own = {k: v for k, v in level.resources.items() if not k.startswith(CLAIM_PREFIX)}
            cuts = {at for span, _ in paid for at in span if start < at < end}
            for first, last in pairwise([start, *sorted(cuts), end]):
                devices = (each for span, each in paid if span[0] <= first < span[1])
                if resources := total([own, *devices]):
                    yield first, last, Level(resources), origin if last == end else Origin.OBSERVED

    def drivers_of(self, pod: Record) -> dict[str, str]:
        """The driver of each device class that the pod holds."""
        assert isinstance(pod.fact, PodFact)
        drivers = {}
        for use in claim_uses(pod).values():
            for _, reservation in self._held(use, use):
                claim = reservation.fact
                assert isinstance(claim, ResourceClaimFact)
                for name in claim.allocated:
                    device_class = name.rpartition(DEVICE_CLASS_PREFIX)[2]
                    drivers[device_class] = claim.drivers.get(device_class, device_class)
                    if use.name == pod.fact.extended_claim:
                        drivers[EXTENDED] = drivers[device_class]
        return drivers

    def _paid(self, use: Record) -> Iterator[tuple[Span, Resources]]:
        """The parts of a use in which no pod that was bound earlier held the same claim."""
        for span, reservation in self._held(use, use):
            assert isinstance(reservation.fact, ResourceClaimFact)
            parts, claim = [span], _claim_of(reservation)
            for other in self._uses[use.cluster, use.namespace, use.name]:
                # Stopping once nothing is left keeps many pods on one claim from being quadratic.
                if not parts or other.created > use.created:
                    break
                if other.until > use.created and (other.created, other.uid) < (
                    use.created,
                    use.uid,
                ):
                    earlier = self._held(other, use)
                    parts = without(parts, (at for at, each in earlier if _claim_of(each) == claim))
            for part in parts:
                yield part, held(reservation.fact.allocated, "allocated")

    def _held(self, use: Record, window: Record) -> Iterator[tuple[Span, Record]]:
        """When a pod held the claim, and by which of the reservations that touch `window`."""
        claim = use.cluster, use.namespace, use.name
        for consumer in (pod_of(use), ANY_POD):
            if found := [
                each
                for each in self._reservations.get((*claim, consumer), ())
                if each.until >= window.created - CLOCK_SKEW_SECONDS
                and each.created - CLOCK_SKEW_SECONDS <= window.until
            ]:
                break
        for start, end in use.spans if found else ():
            # A binding that failed, or that a restore of etcd undid, leaves an earlier one.
            before = min(end, max(start, use.scheduled or 0) + CLOCK_SKEW_SECONDS)
            reservation = next((each for each in found[::-1] if each.created < before), found[0])
            if end < use.spans[-1][0]:
                # A restore followed, and what was reserved after it may be dated as early as this.
                reservation = next((each for each in found if each.until > start), reservation)
                # One that ended before the pod ran again is its own, however late it was seen.
                revived = next(at for at, _ in use.spans if at >= end)
                is_own = use.rules > 2 and reservation.until < revived
                if reservation.created >= end and not is_own:
                    continue  # Its own was lost, and may have been smaller.
            # A pod that was created with its node can wait long for its devices.
            if reservation.created - CLOCK_SKEW_SECONDS > (use.scheduled or 0):
                start = max(start, reservation.created)
            if start < end:
                yield (start, end), reservation


def _claim_of(reservation: Record) -> str:
    return reservation.uid.partition("#")[0]
