"""Words for what holds the room, for the CLI and the console alike."""

from collections.abc import Mapping
from typing import Any

from queueledger.domain.units import readable_quantity

_WORDS = {
    "PodGroup": "{}",
    "Queue": "queue {}",
    "Namespace": "namespace {}",
    "Guarantees": "other queues' guarantees",
    "Other": "other work",
}


def holders_text(cause: Mapping[str, Any]) -> str:
    """`cause` is from the API's response."""
    return ", ".join(
        f"{_WORDS[each['kind']].format(each.get('job') or each['name'])} "
        f"({readable_quantity(each['amount'])})"
        for each in cause["held_by"]
    )
