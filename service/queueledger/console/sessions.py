"""Sign-ins, kept in the database so that every replica knows them.

A link or a cookie holds only a random secret. The Kubernetes token, or an ID token's claims, are
stored encrypted with that secret, so neither the browser nor the database alone has them.
"""

import base64
import hmac
import secrets
import time
from typing import Literal

from cryptography.fernet import Fernet

from queueledger.store.database import Database
from queueledger.store.sessions import add_session, session_token

Purpose = Literal["link", "cookie", "oidc"]

MAX_SECONDS = 12 * 3600


async def deposit(
    database: Database, purpose: Purpose, caller: str, token: str, seconds: int = MAX_SECONDS
) -> str:
    """Keep the token for this long, and give the secret that gets it back."""
    secret, now = secrets.token_urlsafe(32), int(time.time())
    encrypted = _cipher(secret).encrypt(token.encode())
    await add_session(database, _derived(secret, purpose), caller, encrypted, now, now + seconds)
    return secret


async def look_up(
    database: Database, purpose: Purpose, secret: str, *, remove: bool = False
) -> str | None:
    found = await session_token(
        database, _derived(secret, purpose), int(time.time()), remove=remove
    )
    return None if found is None else _cipher(secret).decrypt(found).decode()


async def withdraw(database: Database, purpose: Purpose, secret: str) -> str | None:
    """Return the token and end the session, so that the secret works only once."""
    return await look_up(database, purpose, secret, remove=True)


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_derived(secret, "key")))


def _derived(secret: str, use: str) -> bytes:
    return hmac.digest(secret.encode(), use.encode(), "sha256")
