"""Real and invented resource names.

Kubernetes accepts any name with a domain in a pod. A name is real if it is built in, a Node or a
device driver offers it, or a rate or a Budget names it. Any other is invented.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from queueledger.domain.queues.references import DEVICE_CLASS_PREFIX
from queueledger.domain.units import BYTE_PREFIXES, WELL_KNOWN

MAX_INVENTED = 32
"""The invented resource names that one namespace can have recorded."""

OTHER = "(other)"
"""Stands for the invented resources, or the missing queues, that are past a namespace's limit."""
OTHERS = frozenset(prefix + OTHER for prefix in ("", *BYTE_PREFIXES))

IMPLICIT_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
"""Of an extended resource that requests devices of a DeviceClass."""

_BUILT_IN = (
    *("cpu", "pods", "count/pods", "nvidia.com/gpu"),
    # The schedulers that share GPUs account for these without a Node's capacity.
    *(f"nvidia.com/gpu{part}" for part in ("mem", "mem-percentage", "cores")),
    *(f"volcano.sh/vgpu-{part}" for part in ("number", "memory", "memory-percentage", "cores")),
    *(name for name in WELL_KNOWN.names if not name.endswith("*")),
)


def other_for(name: str) -> str:
    """Bytes are summed apart, since a rate for `"*"` prices them by the GiB."""
    if name.startswith(BYTE_PREFIXES):
        return next(each for each in BYTE_PREFIXES if name.startswith(each)) + OTHER
    return OTHER


def real_names(offered_or_named: Iterable[str]) -> frozenset[str]:
    """These and the built-in names, in every spelling."""
    names = {*_BUILT_IN, *offered_or_named}
    names.update(
        [
            IMPLICIT_CLASS_PREFIX + name.removeprefix(DEVICE_CLASS_PREFIX)
            for name in names
            if name.startswith(DEVICE_CLASS_PREFIX)
        ]
    )
    # Volcano writes a PodGroup's minResources as a ResourceQuota counts them.
    return frozenset(prefix + name for name in names for prefix in ("", "requests.", "limits."))


def named_by(spec: Mapping[str, Any]) -> set[str]:
    """The resources in a RateCard's rates or a Budget's limits, even if the rest is invalid."""
    names: list[object] = []
    match spec:
        case {"rates": list(rates)}:
            names += (rate.get("resource") for rate in rates if isinstance(rate, dict))
        case {"limits": {"hours": dict(hours)}}:
            names += hours
    return {name for name in names if isinstance(name, str)}
