"""Pricing many owners' usage in the reconciler, which shares its interpreter with Leases.

The accounts are priced a few at a time, so that no step takes long. An owner with very many comes
last, and if its usage cannot be read in time, that is its own failure and nobody else's.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from queueledger.domain.batches import batches
from queueledger.store.account_queries import AccountRow
from queueledger.store.database import Connection, Database
from queueledger.store.invented_names import NamespaceKey
from queueledger.store.rollup_sums import FEW_ACCOUNTS
from queueledger.store.usage_figures import TooManyFiguresError
from queueledger.store.usage_queries import UsageQuery


async def read_isolated(
    database: Database,
    query: UsageQuery,
    accounts: Iterable[AccountRow],
    owner: Callable[[AccountRow], str],
    read: Callable[[Connection, list[AccountRow], UsageQuery], Awaitable[None]],
    seconds: float,
) -> dict[str, str]:
    """Call `read` with a few accounts at a time, and `query` narrowed to them.

    Returns why, for each owner that was not read in full. `query` must say which namespaces are
    overfull. The large owners share `seconds`, the smallest first.
    """
    owned: dict[str, list[AccountRow]] = defaultdict(list)
    overfull = set(query.overfull or ())
    has_overfull: set[str] = set()
    for account in accounts:
        owned[owner(account)].append(account)
        if (account.cluster, account.namespace) in overfull:
            has_overfull.add(owner(account))
    large = {name for name, own in owned.items() if len(own) > FEW_ACCOUNTS} | has_overfull

    async def read_all(own: Iterable[AccountRow], overfull: Iterable[NamespaceKey]) -> None:
        # A snapshot for each owner, since a statement that is cancelled ends its transaction.
        async with database.snapshot() as connection:
            for part in batches(own, lambda _: 1, FEW_ACCOUNTS):
                ids = [account.id for account in part]
                await read(connection, part, replace(query, accounts=ids, overfull=list(overfull)))

    await read_all((each for name in owned.keys() - large for each in owned[name]), ())
    failures = {}
    deadline = asyncio.get_running_loop().time() + seconds
    waiting = sorted(large, key=lambda name: (name in has_overfull, len(owned[name]), name))
    for index, name in enumerate(waiting):
        now = asyncio.get_running_loop().time()
        # Half of the time that is left, so that those after it get a turn.
        turn = (deadline - now) / min(len(waiting) - index, 2)
        try:
            async with asyncio.timeout(turn) as timeout:
                await read_all(owned[name], overfull if name in has_overfull else ())
        except TooManyFiguresError as error:
            failures[name] = str(error)
        except TimeoutError:
            if not timeout.expired():
                raise
            failures[name] = "it has too many queues or resource names to read in time"
    return failures
