"""Allocated GPU time = used + idle + unknown."""

from collections.abc import Mapping
from typing import NamedTuple

from queueledger.domain.activity.resources import gpus_among
from queueledger.domain.quantities import NANO, Resources


class Sampled(NamedTuple):
    """In GPU-seconds."""

    seconds: int = 0
    used: int = 0


class Split(NamedTuple):
    """In nano-unit-seconds, like usage."""

    used: Resources
    idle: Resources
    unknown: Resources


def split(allocated: Resources, activity: Mapping[str, Sampled]) -> Split:
    """Only time that was sampled can be idle."""
    parts = Split({}, {}, {})
    for resource, amount in gpus_among(allocated).items():
        seconds, used = activity.get(resource, Sampled())
        # A late event can shorten a holding after its hour was recorded.
        if known := min(seconds * NANO, amount):
            parts.used[resource] = known * used // seconds
            parts.idle[resource] = known - parts.used[resource]
        parts.unknown[resource] = amount - known
    return parts
