"""The metadata that every kind has, and the allow-lists that trim it."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from operator import attrgetter
from typing import Any

import msgspec

from queueledger.domain.accounting.facts import Quantities, Texts
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_of
from queueledger.domain.quantities import MAX_UNITS, NANO, Resources, decimal_texts, parse_resources

MAX_NAME = 253
MAX_TEXT = 1024
_MAX_PROBLEMS = 10
_MAX_AMOUNT = MAX_UNITS * NANO

GROUP_ANNOTATION = "scheduling.k8s.io/group-name"

_KEPT_ANNOTATIONS = frozenset(
    [
        GROUP_ANNOTATION,
        "sla-waiting-time",
        "scheduling.volcano.sh/group-name",
        "scheduling.volcano.sh/group-min-member",
        "scheduling.volcano.sh/group-min-resources",
        "scheduling.volcano.sh/queue-name",
        "volcano.sh/sla-waiting-time",
        "volcano.sh/hierarchy",
        "volcano.sh/hierarchy-weights",
        "volcano.sh/closed-by-parent",
        "volcano.sh/preemptable",
        "volcano.sh/cooldown-time",
        "volcano.sh/revocable-zone",
        "volcano.sh/jdb-min-available",
        "volcano.sh/jdb-max-unavailable",
        "volcano.sh/numa-topology-policy",
        "volcano.sh/topology-decision",
        "volcano.sh/qos-level",
        "queueledger.io/allowed-namespaces",
        "queueledger.io/mirror-of",
    ]
)

_time = attrgetter("time")


class Wire(msgspec.Struct, rename="camel", gc=False):
    """Part of an object as the API server sends it. Fields that are not named are never decoded."""


class Owner(Wire):
    name: str
    api_version: str = ""
    kind: str = ""
    uid: str = ""
    controller: bool = False


class Manager(Wire):
    manager: str = ""
    time: str = ""


class Metadata(Wire):
    name: str
    uid: str
    resource_version: str
    creation_timestamp: datetime
    namespace: str = ""
    generation: int = 0
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    labels: Texts = {}
    annotations: Texts = {}
    owner_references: tuple[Owner, ...] = ()
    managed_fields: tuple[Manager, ...] = ()

    def kept_labels(self, allowed: Iterable[str]) -> Texts:
        return {key: self.labels[key] for key in allowed if key in self.labels}

    def kept_annotations(self) -> Texts:
        kept = sorted(_KEPT_ANNOTATIONS.intersection(self.annotations))
        return {key: clean(self.annotations[key], MAX_TEXT) for key in kept}

    def deletion_at(self) -> Instant | None:
        return instant_of(self.deletion_timestamp) if self.deletion_timestamp else None

    def controller(self) -> Owner | None:
        for owner in self.owner_references:
            if owner.controller:
                return owner
        return None

    def last_manager(self) -> str:
        latest = max(reversed(self.managed_fields), key=_time, default=None)
        return clean(latest.manager) if latest else ""


class CustomObject(Wire):
    """An object of a kind with no type of its own here. Its schema differs by version."""

    metadata: Metadata
    spec: dict[str, Any] = {}
    status: dict[str, Any] = {}


def clean(text: str, limit: int = MAX_NAME) -> str:
    """Truncate free text and replace NUL, which PostgreSQL cannot store."""
    return text[:limit].replace("\0", "\ufffd")


def readable(quantities: Mapping[str, object] | None, field: str, problems: list[str]) -> Resources:
    """Parse a quantity map. An invalid entry is reported and left out."""
    try:
        resources = parse_resources(quantities, field)
    except InputError:
        resources = {}
        for name, quantity in (quantities or {}).items():
            try:
                resources |= parse_resources({name: quantity}, field)
            except InputError as error:
                if len(problems) < _MAX_PROBLEMS:
                    problems.append(clean(str(error), MAX_TEXT))
    return resources


def capped(resources: Resources, problems: list[str]) -> Resources:
    """A sum or product of valid quantities can exceed the limit, and the fold refuses such a fact.

    The pod would then be free, so the amount is lowered to the limit and reported.
    """
    if max(resources.values(), default=0) <= _MAX_AMOUNT:
        return resources
    over = sorted(name for name, amount in resources.items() if amount > _MAX_AMOUNT)
    for name in over:
        problem = f"the total of {clean(name)} is more than the limit of 1e30"
        if len(problems) < _MAX_PROBLEMS and problem not in problems:
            problems.append(problem)
    return resources | dict.fromkeys(over, _MAX_AMOUNT)


def quantities_of(
    given: Mapping[str, object] | None, field: str, problems: list[str]
) -> Quantities:
    texts = decimal_texts(readable(given, field, problems))
    return {clean(name): text for name, text in texts.items()}
