"""How an answer that has no period of its own says that older things have expired."""

from collections.abc import Mapping
from typing import Any

from queueledger.domain.accounting.facts import ExpiryFact
from queueledger.domain.instants import instant_text


def expiry_fields(expiry: ExpiryFact | None) -> dict[str, Any]:
    if expiry is None:
        return {}
    kept = {"through": expiry.month, "detail_since": instant_text(expiry.end)}
    return {"expired": kept | {"archive": expiry.archives[-1][1]}}


def expiry_note(document: Mapping[str, Any], what: str) -> str:
    """Empty if nothing has expired."""
    if not (expired := document.get("expired")):
        return ""
    return (
        f"{what} up to the close of {expired['through']} have expired; they are in the archive "
        f"{expired['archive']} and those before it."
    )


def unless_expired(document: Mapping[str, Any]) -> str:
    """To follow the message that something was not found."""
    return f". {note.removesuffix('.')}" if (note := expiry_note(document, "Objects")) else ""
