"""A queue's capability, deserved share and guarantee."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import (
    MAX_RESOURCE_NAME,
    NANO,
    Resources,
    common,
    largest,
    parse_resources,
    quantity_text,
    quantity_texts,
    remainder,
    total,
)

SHARED: tuple[Literal["deserved", "guarantee"], ...] = ("deserved", "guarantee")
"""The limits that children take out of their parent's. An omitted resource counts as zero."""

_ZERO_IS_UNSET = ("cpu", "memory")


@dataclass(frozen=True, slots=True)
class Limits:
    capability: Resources = field(default_factory=dict)
    deserved: Resources = field(default_factory=dict)
    guarantee: Resources = field(default_factory=dict)

    @classmethod
    def of_spec(cls, spec: Mapping[str, Any]) -> Self:
        """The limits in a Queue's or NamespaceQueue's spec, as Volcano reads them."""
        capability = _amounts(spec.get("capability"), "spec.capability")
        deserved = _amounts(spec.get("deserved"), "spec.deserved")
        guarantee = _amounts(spec.get("guarantee", {}).get("resource"), "spec.guarantee.resource")
        return cls(
            {name: most for name, most in capability.items() if most or name not in _ZERO_IS_UNSET},
            remainder(deserved, {}),
            remainder(guarantee, {}),
        )

    @classmethod
    def of_texts(cls, texts: Mapping[str, Any]) -> Self:
        return cls(*(parse_resources(texts.get(kind), kind) for kind in ("capability", *SHARED)))

    def texts(self) -> dict[str, Any]:
        kinds = ("capability", *SHARED)
        return {kind: quantity_texts(self.of(kind)) for kind in kinds if self.of(kind)}

    def spec(self) -> dict[str, Any]:
        spec = self.texts()
        if self.guarantee:
            spec["guarantee"] = {"resource": spec["guarantee"]}
        return spec

    def of(self, kind: str) -> Resources:
        resources: Resources = getattr(self, kind)
        return resources

    def covers(self, share: Limits) -> bool:
        return not any(remainder(share.of(kind), self.of(kind)) for kind in SHARED)

    def less(self, share: Limits) -> Limits:
        return Limits({}, *(remainder(self.of(kind), share.of(kind)) for kind in SHARED))


def summed(shares: Iterable[Limits]) -> Limits:
    shares = list(shares)
    return Limits({}, *(total(share.of(kind) for share in shares) for kind in SHARED))


def widest(*shares: Limits) -> Limits:
    return Limits({}, *(largest(share.of(kind) for share in shares) for kind in SHARED))


def tightest(capabilities: Iterable[Resources]) -> Resources:
    """The effective capability under all of these; a resource that none names is unlimited."""
    result: Resources = {}
    for capability in capabilities:
        result = result | capability | common(result, capability)
    return result


def check_consistent(limits: Limits) -> None:
    """Raise for limits that Volcano refuses on any Queue."""
    for kind in ("capability", *SHARED):
        for name, amount in limits.of(kind).items():
            if amount % NANO and (name == "pods" or ("/" in name and "kubernetes.io/" not in name)):
                raise InputError(f"{kind}[{name}] is {quantity_text(amount)}; use a whole number")
    for name, amount in limits.guarantee.items():
        if amount > (deserved := limits.deserved.get(name, 0)):
            raise InputError(
                f"guarantee[{name}] is {quantity_text(amount)} but deserved[{name}] is "
                f"{quantity_text(deserved)}; set deserved to at least the guarantee"
            )
    for name, amount in limits.deserved.items():
        if amount > limits.capability.get(name, amount):
            raise InputError(
                f"deserved[{name}] is {quantity_text(amount)} but capability[{name}] is "
                f"{quantity_text(limits.capability[name])}; deserved may not exceed capability"
            )


def _amounts(quantities: Mapping[str, object] | None, path: str) -> Resources:
    """Rounded up as Volcano does, so that a sum which fits here fits there."""
    if long := next((name for name in quantities or () if len(name) > MAX_RESOURCE_NAME), None):
        raise InputError(
            f"{path}: {long[:80]!r} is not a resource; a name has at most "
            f"{MAX_RESOURCE_NAME} characters"
        )
    amounts = parse_resources(quantities, path)
    return {name: amount + -amount % grain(name) for name, amount in amounts.items()}


def grain(resource: str) -> int:
    """The unit in which Volcano counts a resource, in an int64."""
    return NANO if resource in ("memory", "pods") else NANO // 1000
