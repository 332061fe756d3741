"""What a reader of a past state must be told, the same on the page and at the terminal."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from queueledger.domain.gap_notes import BEFORE_RECORDING


def state_notes(state: Mapping[str, Any], time_text: Callable[[str], str] = str) -> Iterator[str]:
    """`state` is the API's answer."""
    at, asked, since = state["at"], state["requested_at"], state["recording_since"]
    if asked and asked > at:
        yield (
            f"The ledger does not reach {time_text(asked)} yet. "
            f"This is its latest state, at {time_text(at)}."
        )
    if since and at < since:
        yield f"Recording began at {time_text(since)}. {BEFORE_RECORDING}"
