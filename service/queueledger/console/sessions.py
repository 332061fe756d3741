"""Sign-ins, kept in the database so that every replica knows them.

A link or a cookie holds only a random secret. The Kubernetes token is stored encrypted with that
secret, so neither the browser nor the database alone has it.
"""

import base64
import hmac
import secrets
import time
from typing import Literal

from cryptography.fernet import Fernet
from sqlalchemy import ColumnElement, delete, insert, select

from queueledger.store.database import Database
from queueledger.store.tables import sessions

Purpose = Literal["link", "cookie"]

MAX_SECONDS = 12 * 3600
_MOST_OF_ONE_CALLER = 1000


async def deposit(
    database: Database, purpose: Purpose, caller: str, token: str, seconds: int = MAX_SECONDS
) -> str:
    """Keep the token for this long, and give the secret that gets it back."""
    secret, now = secrets.token_urlsafe(32), int(time.time())
    surplus = (
        select(sessions.c.id)
        .where(sessions.c.caller == caller)
        .order_by(sessions.c.expires.desc())
        .offset(_MOST_OF_ONE_CALLER - 1)
    )
    row = insert(sessions).values(
        id=_derived(secret, purpose),
        caller=caller,
        expires=now + seconds,
        sealed_token=_cipher(secret).encrypt(token.encode()),
    )
    async with database.engine.begin() as connection:
        stale = (sessions.c.expires <= now) | sessions.c.id.in_(surplus)
        await connection.execute(delete(sessions).where(stale))
        await connection.execute(row)
    return secret


async def look_up(database: Database, purpose: Purpose, secret: str) -> str | None:
    query = select(sessions.c.sealed_token).where(_is_live(purpose, secret))
    async with database.engine.connect() as connection:
        return _unsealed(secret, await connection.scalar(query))


async def withdraw(database: Database, purpose: Purpose, secret: str) -> str | None:
    """The token, which this secret then never gives again."""
    query = delete(sessions).where(_is_live(purpose, secret)).returning(sessions.c.sealed_token)
    async with database.engine.begin() as connection:
        return _unsealed(secret, await connection.scalar(query))


def _is_live(purpose: Purpose, secret: str) -> ColumnElement[bool]:
    return (sessions.c.id == _derived(secret, purpose)) & (sessions.c.expires > int(time.time()))


def _unsealed(secret: str, sealed: bytes | None) -> str | None:
    return None if sealed is None else _cipher(secret).decrypt(sealed).decode()


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_derived(secret, "key")))


def _derived(secret: str, use: str) -> bytes:
    return hmac.digest(secret.encode(), use.encode(), "sha256")
