"""Listing the accounts that a query would read, so that it can be run in parts."""

from typing import NamedTuple

from sqlalchemy import select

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
