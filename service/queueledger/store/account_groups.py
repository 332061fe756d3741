"""Accounts in numbered groups. Many rows sum faster by a number than by their account's names."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, func, literal_column, select
from sqlalchemy.types import NullType

from queueledger.store.database import Connection, array_literal, driver_of
from queueledger.store.result_size import SMALL_ROWS, expect_large
from queueledger.store.tables import accounts

# An account is never changed or removed, so one table of one running server has the same accounts
# while it has as many. A rebuild, or a ledger of the past, has another table. The rows' places show
# an edit by hand.
_VERSION = """
SELECT pg_postmaster_start_time()::text, pg_relation_filepath('accounts'), count(*),
    sum(hashtid(ctid))
FROM accounts
"""


@dataclass(frozen=True)
class AccountGroups:
    names: Sequence[tuple[str, ...]]
    """Of each group, in order."""
    members: Mapping[int, int]
    """The number of each account's group, by the account's id."""

    @cached_property
    def below(self) -> int:
        """The id before the lowest."""
        return min(self.members) - 1

    @cached_property
    def numbers(self) -> list[int]:
        """The group of each id after `below`, or -1."""
        ids = range(self.below + 1, max(self.members) + 1)
        return [self.members.get(id, -1) for id in ids]

    @cached_property
    def numbers_text(self) -> str:
        return array_literal(self.numbers)


async def accounts_version(connection: Connection) -> tuple[object, ...]:
    """Equal only for snapshots that have the same accounts, with the same ids."""
    [row] = await (await driver_of(connection)).fetch(_VERSION)
    return tuple(row)


async def load_groups(
    connection: Connection,
    keys: Sequence[ColumnElement[str]],
    places: Sequence[int],
    conditions: Sequence[ColumnElement[bool]],
) -> AccountGroups:
    """A group's names are the keys at `places`. At the place -1 the name is empty."""
    statement = (
        select(*keys, func.array_agg(accounts.c.id, type_=NullType()))
        .where(*conditions)
        # By position, since PostgreSQL cannot tell that two bound parameters are equal.
        .group_by(*(literal_column(str(number + 1)) for number in range(len(keys))))
    )
    groups = (await connection.execute(statement.limit(SMALL_ROWS + 1))).all()
    if len(groups) > SMALL_ROWS:
        await expect_large()
        groups = (await connection.execute(statement)).all()
    groups = sorted(groups, key=itemgetter(slice(-1)))
    members: dict[Any, int] = {
        id: number for number, group in enumerate(groups) for id in group[-1] or ()
    }
    values = ([*map(sys.intern, group[:-1]), ""] for group in groups)
    return AccountGroups([tuple([each[at] for at in places]) for each in values], members)
