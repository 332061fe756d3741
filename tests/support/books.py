"""A story whose months can be closed."""

import msgspec

from queueledger.billing.close_computation import compute_closing
from queueledger.billing.close_publisher import close_month
from queueledger.billing.statements import Closing, closes, statements_of
from tests.support.story import Story, at


class Books(Story):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    async def settle(self, through=9000):
        self.heartbeat(at(through))
        await self.ledger.tell(self)

    async def close(self, month, zone="UTC", through=9000, **options):
        await self.settle(through)
        await close_month(self.ledger.database, self.ledger.log, month, zone, "sam", **options)
        return await self.amounts(month)

    async def draft(self, month, id):
        async with self.ledger.database.snapshot() as connection:
            close, statements = await compute_closing(connection, month, "UTC")
        return Closing(msgspec.structs.replace(close, id=id, closed=at(9000)), statements)

    async def stored(self):
        async with self.ledger.database.snapshot() as connection:
            return {
                close.month: Closing(close, await statements_of(connection, close))
                for close in await closes(connection)
            }

    async def amounts(self, month):
        return {
            statement.tenant: [(line.type, line.amount) for line in statement.lines]
            for statement in (await self.stored())[month].statements
        }
