"""When the ledger's record begins."""

from collections.abc import Mapping, Sequence

from queueledger.domain.instants import Instant
from queueledger.store.capacity_queries import capacity_since
from queueledger.store.completeness import Watermark, watermarks
from queueledger.store.database import Connection


async def recording_since(
    connection: Connection,
    clusters: Sequence[str] | None = None,
    marks: Mapping[str, Watermark] | None = None,
) -> Instant | None:
    """The first heartbeat of any of these clusters, or the list of its Nodes that preceded it."""
    listed = await capacity_since(connection, clusters)
    firsts = (
        min(mark.first, listed.get(cluster, mark.first))
        for cluster, mark in (marks or await watermarks(connection)).items()
        if mark.first is not None and (not clusters or cluster in clusters)
    )
    return min(firsts, default=None)
