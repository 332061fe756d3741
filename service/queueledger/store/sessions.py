"""The table of the console's sign-ins."""

from sqlalchemy import delete, insert, select

from queueledger.domain.instants import Instant
from queueledger.store.database import Database
from queueledger.store.tables import sessions

_MOST_OF_ONE_CALLER = 1000


async def add_session(
    database: Database, id: bytes, caller: str, token: bytes, now: Instant, expires: Instant
) -> None:
    """Also deletes expired sessions, and the oldest of a caller who has too many."""
    surplus = (
        select(sessions.c.id)
        .where(sessions.c.caller == caller)
        .order_by(sessions.c.expires.desc())
        .offset(_MOST_OF_ONE_CALLER - 1)
    )
    row = insert(sessions).values(id=id, caller=caller, expires=expires, sealed_token=token)
    async with database.engine.begin() as connection:
        stale = (sessions.c.expires <= now) | sessions.c.id.in_(surplus)
        await connection.execute(delete(sessions).where(stale))
        await connection.execute(row)


async def session_token(
    database: Database, id: bytes, now: Instant, *, remove: bool = False
) -> bytes | None:
    """The encrypted token, unless the session has expired."""
    is_live, token = (sessions.c.id == id) & (sessions.c.expires > now), sessions.c.sealed_token
    query = (
        delete(sessions).where(is_live).returning(token) if remove else select(token).where(is_live)
    )
    async with database.engine.begin() as connection:
        found: bytes | None = await connection.scalar(query)
    return found
