"""Reading large results in batches, and telling whoever schedules the work that it is large."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Select, select

from queueledger.domain.errors import InputError
from queueledger.store.database import Connection

SMALL_ROWS = 10_000
"""A query that reads more holdings, or returns more rows, is large."""
SMALL_BYTES = 2 * 2**20
"""The same for events and records, which take several times their size once decoded."""
BATCH_ROWS = 2000

on_large: ContextVar[Callable[[], Awaitable[None]] | None] = ContextVar("on_large", default=None)
"""Called before large work starts. It may wait, or raise to abandon the work."""


def too_many_holdings(most: int) -> InputError:
    return InputError(
        f"that would read more than {most:,} holdings; take a shorter window, "
        "or filter by tenant, namespace or queue"
    )


async def expect_large() -> None:
    if callback := on_large.get():
        await callback()


async def expect(*, rows: int = 0, size: int = 0) -> None:
    """Call it before holding or working through so many rows or bytes."""
    if rows > SMALL_ROWS or size > SMALL_BYTES:
        await expect_large()


async def has_more_rows(connection: Connection, found: Select[int], than: int) -> bool:
    """Counting stops there."""
    # If it saw the LIMIT, the planner would bet on early matches and scan the whole table.
    rows = select(found.cte().prefix_with("MATERIALIZED"))
    return await connection.scalar(rows.limit(1).offset(than)) is not None


async def batches(
    connection: Connection, statement: Select[*tuple[Any, ...]]
) -> AsyncIterator[Sequence[Sequence[Any]]]:
    """The rows, from a cursor that lasts until the transaction ends."""
    result, rows = await connection.stream(statement.execution_options(yield_per=BATCH_ROWS)), 0
    async for batch in result.partitions():
        await expect(rows=(rows := rows + len(batch)))
        yield batch
