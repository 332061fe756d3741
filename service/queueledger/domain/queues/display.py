"""How a queue's state and fullness are shown, the same in every listing."""

import math
from collections.abc import Collection, Iterable
from fractions import Fraction

from queueledger.domain.accounting.facts import Condition
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.model import LAST_GRANT_STAYS, OPEN

PARTIAL_NOTE = "* Other tenants also use this queue. The counts and allocation are only yours."


def display_state(state: str, conditions: Iterable[Condition], *, in_force: bool) -> str:
    """A NamespaceQueue's own state stays Open while it is not ready."""
    ready = next((each for each in conditions if each.type == "Ready"), None)
    if not in_force:
        return "NotReady"
    if state != OPEN or ready is None or ready.status == "True":
        return state
    return "EditRefused" if ready.message.endswith(LAST_GRANT_STAYS) else "NotReady"


def fullness(
    allocated: Resources, capability: Resources, resources: Collection[str] = ()
) -> Fraction | float | None:
    """The largest share of its capability that it holds of these resources, or of any."""
    shares = (
        Fraction(allocated.get(name, 0), most) if most else math.inf if allocated.get(name) else 0
        for name, most in capability.items()
        if not resources or name in resources
    )
    return max(shares, default=None)


def exceeded(allocated: Resources, capability: Resources) -> list[str]:
    return sorted(name for name, most in capability.items() if allocated.get(name, 0) > most)
