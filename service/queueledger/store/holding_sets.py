"""The accounts, sets of resources and sets of labels that holdings refer to by id.

A set is found by a hash, so none is too large for the index. Equal sets may be stored more than
once: that way no partition's writer waits for another's. Sets that no holding refers to any more
stay until the tables are derived again.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.holdings import Account
from queueledger.store.database import Driver
from queueledger.store.tables import ACCOUNT_FIELDS

_FIELDS = ", ".join(ACCOUNT_FIELDS)
_ARRAYS = ", ".join(f"${number + 3}::text[]" for number in range(len(ACCOUNT_FIELDS)))


def hash_sql(value: str) -> str:
    """The first 64 bits of the SHA-256 of the value's text."""
    return f"('x' || encode(sha256(convert_to({value}::text, 'UTF8')), 'hex'))::bit(64)::int8"


def _sets(table: str, column: str, texts: str) -> str:
    return f"""
    known_{table} AS MATERIALIZED (
        SELECT *, (
            SELECT id FROM {table} WHERE hash = wanted.hash AND {column} = wanted.value LIMIT 1
        ) AS id
        FROM (
            SELECT number, value, {hash_sql("value")} AS hash
            FROM unnest({texts}::text[]::jsonb[]) WITH ORDINALITY AS given (value, number) OFFSET 0
        ) AS wanted
    ), new_{table} AS (
        INSERT INTO {table} (hash, {column})
        SELECT hash, value FROM known_{table} WHERE id IS NULL ORDER BY number RETURNING id
    )"""


def _ids(table: str) -> str:
    return (
        f"ARRAY(SELECT id FROM known_{table} ORDER BY number),"
        f" ARRAY(SELECT id FROM new_{table} ORDER BY id)"
    )


# A namespace has one partition and so one writer: no two transactions race for an account.
_IDS = f"""
WITH known_accounts AS MATERIALIZED (
    SELECT wanted.*, accounts.id
    FROM unnest({_ARRAYS}) WITH ORDINALITY AS wanted ({_FIELDS}, number)
        LEFT JOIN accounts USING ({_FIELDS})
), new_accounts AS (
    INSERT INTO accounts ({_FIELDS})
    SELECT {_FIELDS} FROM known_accounts WHERE id IS NULL ORDER BY number RETURNING id
), {_sets("resource_sets", "resources", "$1")}, {_sets("label_sets", "labels", "$2")}
SELECT {_ids("accounts")}, {_ids("resource_sets")}, {_ids("label_sets")}
"""


class Ids(NamedTuple):
    """Good for one transaction. The sets are keyed by their JSON."""

    accounts: dict[Account, int]
    resources: dict[bytes, int]
    labels: dict[bytes, int]


async def ids_of(
    driver: Driver,
    accounts: Collection[Account],
    resources: Collection[bytes],
    labels: Collection[bytes],
) -> Ids:
    """Stores those that are new. There must be at least one account."""
    texts = ([each.decode() for each in sets] for sets in (resources, labels))
    fields = zip(*map(msgspec.structs.astuple, accounts), strict=True)
    [row] = await driver.fetch(_IDS, *texts, *fields)
    return Ids(
        _paired(accounts, *row[:2]), _paired(resources, *row[2:4]), _paired(labels, *row[4:])
    )


def _paired[K: Hashable](
    keys: Iterable[K], known: Sequence[int | None], new: Iterable[int]
) -> dict[K, int]:
    unused = iter(new)
    return {key: id or next(unused) for key, id in zip(keys, known, strict=True)}
