"""The public keys, and whether a month's statements are as the service signed them."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter

from queueledger.api.backend import Backend, WithBackend, WithCaller
from queueledger.api.usage_models import UsageModel
from queueledger.billing.signature_check import check_month
from queueledger.domain.errors import NotFoundError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_window
from queueledger.signing.close_signature import ForgeryError
from queueledger.signing.key_stores import KeyStoreError
from queueledger.signing.keyring import Keyring
from queueledger.signing.keys import key_id
from queueledger.store.database import Connection

logger = logging.getLogger(__name__)
router = APIRouter(tags=["signatures"])

_DETAILS = {
    "valid": "The statements are as the service signed them, with the key {key}.",
    "unsigned": "This close has no signature, so the service cannot show that it is unchanged.",
    "unknown-key": "This close is signed with the key {key}, which the service does not know, "
    "so it cannot show that the close is its own.",
    "unchecked": "The service cannot read its keys, so it cannot show that this close is its own.",
}


class Signature(UsageModel):
    status: Literal["valid", "unsigned", "unknown-key", "unchecked", "invalid"]
    key: str | None
    """The id of the key that signed."""
    detail: str

    def headers(self) -> dict[str, str]:
        """A statement's body stays the same for ever, so its status goes beside it."""
        warning = {} if self.status == "valid" else {"Queueledger-Warning": self.detail}
        return {"Queueledger-Signature": self.status, **warning}


class Key(UsageModel):
    id: str
    state: Literal["current", "retired"]
    pem: str


class Keys(UsageModel):
    keys: list[Key]


@router.get("/audit/keys", response_model=Keys)
async def public_keys(backend: WithBackend, caller: WithCaller) -> dict[str, Any]:
    """The public keys that closes are signed with, oldest first. Any caller may have them."""
    return (await backend.keys.load_or_create()).document()


@router.get("/statements/{month}/signature")
async def signature(backend: WithBackend, caller: WithCaller, month: str) -> Signature:
    """Whether the signature holds for those of a month's statements that are the caller's."""
    month_window(month, zone_named("UTC"))
    visible = await backend.access.visible(caller)
    tenants = None if visible is None else sorted({scope.tenant for scope in visible.values()})
    keyring = await keyring_if_readable(backend)
    try:
        async with backend.database.snapshot() as ledger:
            found = await check_signature(ledger, keyring, month, tenants)
    except ForgeryError as error:
        return Signature(status="invalid", key=None, detail=str(error))
    if found is None:
        raise NotFoundError(f"{month} is not closed")
    return found


async def keyring_if_readable(backend: Backend) -> Keyring | None:
    """Bills and backups must not wait for the keyring. Their readers are told that it was away."""
    try:
        return await backend.keys.load()
    except KeyStoreError as error:
        logger.warning("%s", error)
        return None


async def check_signature(
    ledger: Connection, keyring: Keyring | None, month: str, tenants: Sequence[str] | None
) -> Signature | None:
    """None if the month is open. Raises `ForgeryError`."""
    if (checked := await check_month(ledger, keyring or Keyring(), month, tenants)) is None:
        return None
    key = key_id(checked.key) if checked.key else None
    status = "unchecked" if keyring is None else checked.status
    return Signature(status=status, key=key, detail=_DETAILS[status].format(key=key))
