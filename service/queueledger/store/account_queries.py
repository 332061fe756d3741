"""Listing accounts: their names, and those that a query would read, to run it in parts."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.store.database import Connection
from queueledger.store.tables import accounts
from queueledger.store.usage_queries import UsageQuery, conditions

_PAGE = 5000


class AccountRow(NamedTuple):
    id: int
    cluster: str
    tenant: str
    namespace: str
    namespace_uid: str
    queue: str


async def accounts_of(connection: Connection, query: UsageQuery) -> list[AccountRow]:
    """Without those that sum all of a namespace's queues."""
    statement = (
        select(*accounts.c[AccountRow._fields])
        .where(accounts.c.queue != "", *conditions(query))
        .order_by(accounts.c.id)
        .limit(_PAGE)
    )
    found: list[AccountRow] = []
    while True:
        after = accounts.c.id > (found[-1].id if found else 0)
        page = (await connection.execute(statement.where(after))).all()
        found += map(AccountRow._make, page)
        if len(page) < _PAGE:
            return found


async def account_names(
    connection: Connection, scopes: Sequence[TenantScope] | None, *fields: str
) -> list[tuple[str, ...]]:
    """The combinations of these fields among the accounts that a queue has."""
    allowed = conditions(UsageQuery((), scopes=scopes))
    statement = select(*accounts.c[fields]).where(accounts.c.queue != "", *allowed).distinct()
    return list(map(tuple, await connection.execute(statement)))
