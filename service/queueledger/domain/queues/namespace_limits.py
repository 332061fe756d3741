"""An administrator's caps on what each namespace may take of a cluster Queue.

In a cap, a resource that is left out is not limited, even in `deserved` and `guarantee`.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import Resources, common, parse_resources
from queueledger.domain.queues.limits import SHARED, Limits, check_consistent, grain, tightest

NAMESPACE_LIMITS = "queueledger.io/namespace-limits"
EVERY_NAMESPACE = "*"

_KINDS = ("capability", *SHARED)
_EXAMPLE = '{"*": {"capability": {"nvidia.com/gpu": 16}, "deserved": {"nvidia.com/gpu": 8}}}'


def parse_caps(text: str) -> dict[str, Limits]:
    """The annotation's value, by namespace."""
    try:
        entries = json.loads(text or "{}")
    except ValueError, RecursionError:
        entries = None
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise InputError(f"{NAMESPACE_LIMITS} must be JSON such as {_EXAMPLE}")
    return {name: _cap(entry, f'{NAMESPACE_LIMITS}["{name}"]') for name, entry in entries.items()}


def _cap(entry: Mapping[str, object], path: str) -> Limits:
    amounts = {}
    for kind, quantities in entry.items():
        if kind not in _KINDS:
            raise InputError(f'{path} has "{kind}"; use {", ".join(_KINDS)}')
        if not isinstance(quantities, dict):
            raise InputError(f"{path}.{kind} must map resources to quantities")
        # A Queue's spec has the guarantee one level down, and people will copy that.
        nested = quantities.get("resource") if kind == "guarantee" else None
        parsed = parse_resources(
            nested if isinstance(nested, dict) else quantities, f"{path}.{kind}"
        )
        amounts[kind] = {name: amount - amount % grain(name) for name, amount in parsed.items()}
    capability = amounts.get("capability", {})
    if 0 in (capability.get("cpu"), capability.get("memory")):
        raise InputError(f"{path}.capability has 0 cpu or memory, which Volcano reads as no limit")
    try:
        check_consistent(Limits(capability))
    except InputError as error:
        raise InputError(f"{path}.{error}") from None
    return Limits(**amounts)


def cap_for(caps: Mapping[str, Limits], namespace: str) -> Limits:
    """A namespace's own entry overrides that for every namespace, resource by resource."""
    general, own = (caps.get(name, Limits()) for name in (EVERY_NAMESPACE, namespace))
    capability, deserved, guarantee = (general.of(kind) | own.of(kind) for kind in _KINDS)
    deserved = tightest([capability, deserved])
    return Limits(capability, deserved, tightest([deserved, guarantee]))


def within_cap(limits: Limits, cap: Resources, *, is_top: bool) -> Limits:
    """With its capability lowered to the cap, which the top queue gets even if it sets none.

    Volcano refuses a capability below `deserved`, so a share from before the cap is its floor.
    """
    own = limits.capability
    lowered: Resources = (cap if is_top else {}) | common(own, cap)
    floored = {name: max(most, limits.deserved.get(name, 0)) for name, most in lowered.items()}
    return replace(limits, capability=own | floored) if floored else limits
