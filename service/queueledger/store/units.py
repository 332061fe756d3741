"""Reading which resources are counted in bytes."""

from queueledger.domain.accounting.facts import ResourceUnitFact
from queueledger.domain.units import WELL_KNOWN, Units
from queueledger.store.database import Connection
from queueledger.store.record_queries import records_of


async def load_units(connection: Connection) -> Units:
    """The well-known byte resources, and those that a Node of any cluster has ever offered."""
    records = await records_of(connection, ResourceUnitFact.kind)
    return WELL_KNOWN.with_offered(record.name for record in records)
