"""What a response's gaps mean for its figures, in the same words everywhere."""

from collections.abc import Mapping, Sequence
from typing import Any

BEFORE_RECORDING = "Before that, there are only imports and the pods that were still running."


def loss_note(gaps: Sequence[Mapping[str, Any]]) -> str:
    """A sentence to follow the count of gaps. An earlier version's close does not say."""
    if not gaps or "loss_unknown" not in gaps[0]:
        return ""
    unknown = sum(gap["loss_unknown"] for gap in gaps)
    if not unknown:
        return f"Nothing can have come and gone unseen in {'it' if len(gaps) == 1 else 'them'}."
    where = "it" if len(gaps) == 1 else f"{unknown} of them"
    return (
        f"The loss is unknown: pods or jobs may have come and gone unseen in {where}. "
        "Their usage is in no figure here, not even the estimated one."
    )


def loss_column(document: Mapping[str, Any]) -> dict[str, str]:
    """The title and cells of the last column of a CSV file, which has it only if it applies."""
    return {"loss": "unknown"} if document.get("loss_unknown") else {}
