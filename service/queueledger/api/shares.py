"""Who is over or under their share."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict
lazy from pytimeparse2 import parse

from queueledger.api.backend import WithBackend
from queueledger.api.queues import Limit, Namespace, Offset, Queue, WithQueries
from queueledger.api.usage_models import Gap
from queueledger.domain.accounting.decay import MAX_HALF_LIFE, MIN_HALF_LIFE
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.errors import InputError
from queueledger.domain.instants import HOUR, instant_text
from queueledger.domain.units import duration_text
from queueledger.queue_queries.queries import MAX_PAGE
from queueledger.queue_queries.shares import ShareRow
from queueledger.store.completeness import gap_fields, gaps_within
from queueledger.store.queue_activity import recent_activity
from queueledger.store.units import load_units

router = APIRouter(tags=["queues"])

HalfLife = Annotated[
    str | None,
    Query(
        alias="half-life",
        max_length=40,
        description="Such as 12h or 14d. Default: the service's, which is 7d unless it is set.",
    ),
]


class SharesReport(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    cluster: str
    half_life_seconds: int
    used_from: str | None = None
    """Usage counts from here: five half-lives ago, or when the ledger's history begins."""
    started_from: str | None = None
    """One half-life ago, or later if very many pods have started since."""
    complete_through: str | None = None
    """Usage and started jobs stop here. Null before the first heartbeat, when there are no rows."""
    gaps: list[Gap] = []
    loss_unknown: bool = False
    byte_resources: list[str] = []
    total: int = 0
    """How many rows there are on all pages."""
    next_offset: int | None = None
    rows: list[ShareRow] = []


@router.get("/shares")
async def shares(
    backend: WithBackend,
    queries: WithQueries,
    half_life: HalfLife = None,
    queue: Queue = "",
    namespace: Namespace = "",
    offset: Offset = 0,
    limit: Limit = MAX_PAGE,
) -> SharesReport:
    """Each queue's recent usage against its share, and its jobs' waits. Access is as for queues."""
    cluster = backend.settings.cluster_name
    seconds = _seconds(half_life) if half_life else backend.settings.share_half_life_hours * HOUR
    scopes = None if queries.scopes is None else list(queries.scopes.values())
    async with backend.database.snapshot() as ledger:
        if (recent := await recent_activity(ledger, cluster, seconds, scopes)) is None:
            return SharesReport(cluster=cluster, half_life_seconds=seconds)
        window = recent.used_since, recent.through
        gaps = await gaps_within(ledger, *window, [cluster], [Basis.ALLOCATED])
        units = await load_units(ledger)
    end = offset + limit
    total, rows = await queries.shares(recent.activity, queue, namespace, slice(offset, end))
    return SharesReport(
        cluster=cluster,
        half_life_seconds=seconds,
        used_from=instant_text(recent.used_since),
        started_from=instant_text(recent.started_since),
        complete_through=instant_text(recent.through),
        **gap_fields(gaps),
        byte_resources=units.bytes_among({n for row in rows for n in (*row.used, *row.deserved)}),
        total=total,
        next_offset=end if end < total else None,
        rows=rows,
    )


def _seconds(half_life: str) -> int:
    seconds = parse(half_life)
    if not isinstance(seconds, int | float) or not MIN_HALF_LIFE <= seconds <= MAX_HALF_LIFE:
        least, most = map(duration_text, (MIN_HALF_LIFE, MAX_HALF_LIFE))
        raise InputError(
            f"half-life: {half_life!r} is not a duration from {least} to {most}, such as 7d"
        )
    return int(seconds)
