"""The schema. Times are instants and amounts are nano-units, as in the domain.

`partitions`, `events`, `event_blocks` and `checkpoints` hold the log, and `sessions` the console's
sign-ins. Every other table is derived from the log.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    FromClause,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Numeric,
    PrimaryKeyConstraint,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
    any_,
    event,
    func,
    literal,
    text,
    true,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.types import TypeEngine

from queueledger.domain.accounting.holdings import NO_JOB
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.instants import FOREVER
from queueledger.store.record_blocks import PACKED_KINDS

metadata = MetaData()

# Byte order, whatever the database's locale: it is the fastest, and the same as Python's.
_TEXT = Text(collation="C")

IS_LIVE = text(f"until = {FOREVER}")
"""For `records`. Spelled out, because a bound parameter cannot match the partial index."""
IS_FINISHED = text(f"until < {FOREVER} AND kind IN {PACKED_KINDS}")
"""For `records`, so that a query can use `records_finished`."""
HAS_JOB = text(f"job <> '{NO_JOB}'")
"""For `holdings`. Only a query that says so can use `holdings_by_job`, so a write never takes it
for the primary key, whatever the statistics say."""
WAS_EVICTED = text("evicted")
"""For `holdings`, so that a query can use `holdings_evicted`."""


def among(column: ColumnElement[Any], values: Iterable[str] | None) -> ColumnElement[bool]:
    """None allows any. The values go as one array, so that there is no limit on their number."""
    return true() if values is None else column == any_(literal(list(values), ARRAY(Text)))


def rows_of(
    name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], kind: TypeEngine[Any]
) -> FromClause:
    """Rows as a table, sent as one array a column so that there is no limit on their number."""
    arrays = (literal([row[at] for row in rows], ARRAY(kind)) for at in range(len(columns)))
    return func.unnest(*arrays).table_valued(*columns).render_derived(name)


def _columns(**types: TypeEngine[Any] | type[TypeEngine[Any]]) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False, autoincrement=False) for name, kind in types.items()]


partitions = Table(
    "partitions",
    metadata,
    *_columns(
        partition=SmallInteger,
        feed=_TEXT,
        next_offset=BigInteger,
        sequence=BigInteger,
        head=LargeBinary,
    ),
    PrimaryKeyConstraint("partition"),
)

events = Table(
    "events",
    metadata,
    *_columns(
        sequence=BigInteger,
        entry_offset=BigInteger,
        recorded_ms=BigInteger,
        partition=SmallInteger,
        chain=LargeBinary,
        payload=LargeBinary,
    ),
    Column("subject", _TEXT),
    PrimaryKeyConstraint("partition", "sequence"),
    Index("events_by_subject", "subject", postgresql_where=text("subject IS NOT NULL")),
)

event_blocks = Table(
    "event_blocks",
    metadata,
    *_columns(
        first_sequence=BigInteger,
        sequence=BigInteger,
        earliest_ms=BigInteger,
        latest_ms=BigInteger,
        size=Integer,
        partition=SmallInteger,
        previous_chain=LargeBinary,
        chain=LargeBinary,
        subject_keys=ARRAY(Integer),
        contents=LargeBinary,
    ),
    PrimaryKeyConstraint("partition", "sequence"),
    Index(
        "event_blocks_by_subject",
        "subject_keys",
        postgresql_using="gin",
        # Every search reads the whole list of pending entries.
        postgresql_with={"gin_pending_list_limit": 256},
    ),
    Index("event_blocks_by_time", "latest_ms", "partition", "sequence"),
)

control_events = Table(
    "landmarks",
    metadata,
    *_columns(partition=SmallInteger, sequence=BigInteger, landmark=LargeBinary),
    PrimaryKeyConstraint("partition", "sequence"),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    *_columns(cluster=_TEXT, term=BigInteger),
    Column("checkpoint", LargeBinary),
    PrimaryKeyConstraint("cluster"),
)

quarantine = Table(
    "quarantine",
    metadata,
    *_columns(partition=SmallInteger, sequence=BigInteger, cause=_TEXT),
    PrimaryKeyConstraint("partition", "sequence"),
)

partition_watermarks = Table(
    "marks",
    metadata,
    *_columns(partition=SmallInteger, cluster=_TEXT, epoch=BigInteger, retired=Boolean),
    Column("first", BigInteger),
    Column("through", BigInteger),
    PrimaryKeyConstraint("partition", "cluster"),
)

gaps = Table(
    "gaps",
    metadata,
    *_columns(end_at=BigInteger, start_at=BigInteger, cluster=_TEXT, kind=_TEXT),
    PrimaryKeyConstraint("end_at", "start_at", "cluster", "kind"),
)

records = Table(
    "records",
    metadata,
    *_columns(
        until=BigInteger,
        partition=SmallInteger,
        uid=_TEXT,
        cluster=_TEXT,
        kind=_TEXT,
        namespace=_TEXT,
        link=_TEXT,
        record=LargeBinary,
    ),
    # Set for PodGroups, so that counting them decodes no record.
    Column("queue", _TEXT),
    Column("phase", _TEXT),
    # A pod's `Record.node_link`.
    Column("unclassed_node", _TEXT),
    PrimaryKeyConstraint("uid", "cluster"),
    Index("records_by_link", "namespace", "kind", "link", "until"),
    Index("records_alive", "kind", "namespace", postgresql_where=IS_LIVE),
    Index(
        "records_by_unclassed_node",
        "unclassed_node",
        "until",
        postgresql_where=text("unclassed_node IS NOT NULL"),
    ),
    Index("records_finished", "partition", "namespace", "until", postgresql_where=IS_FINISHED),
)

# Looked up by `keys` through the function `record_blocks_with`, which a migration defines.
record_blocks = Table(
    "record_blocks",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    *_columns(
        first_created=BigInteger,
        last_seen=BigInteger,
        record_count=Integer,
        record_bytes=Integer,
        partition=SmallInteger,
        namespace=_TEXT,
        keys=ARRAY(BigInteger),
        data=LargeBinary,
    ),
    Index(
        "record_blocks_by_key",
        "keys",
        postgresql_using="gin",
        postgresql_with={"fastupdate": "off"},
    ),
    Index("record_blocks_by_namespace", "namespace", "last_seen"),
    Index("record_blocks_by_time", "last_seen"),
)

ACCOUNT_FIELDS = (
    "cluster",
    "tenant",
    "namespace",
    "namespace_uid",
    "queue",
    "node_class",
    "basis",
    "origin",
)

accounts = Table(
    "accounts",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    *_columns(**dict.fromkeys(ACCOUNT_FIELDS, _TEXT)),
    UniqueConstraint(
        "namespace", *(name for name in ACCOUNT_FIELDS if name != "namespace"), name="accounts_key"
    ),
)


def _sets(name: str, column: str) -> Table:
    return Table(
        name,
        metadata,
        Column("id", BigInteger, Identity(), primary_key=True),
        Column("hash", BigInteger, nullable=False),
        Column(column, JSONB, nullable=False),
        Index(f"{name}_by_hash", "hash"),
    )


resource_sets = _sets("resource_sets", "resources")
label_sets = _sets("label_sets", "labels")
SETS = (resource_sets.name, label_sets.name)

holdings = Table(
    "holdings",
    metadata,
    *_columns(
        start_at=BigInteger,
        end_at=BigInteger,
        holder_hash=BigInteger,
        resource_set=BigInteger,
        label_set=BigInteger,
        account=Integer,
        span=SmallInteger,
        evicted=Boolean,
        holder=_TEXT,
        name=_TEXT,
        job=_TEXT,
    ),
    Column("workload", _TEXT),
    # Only on holdings that have no end yet, which is all that a queue's `allocated` counts.
    Column("quota_offset", JSONB),
    PrimaryKeyConstraint("account", "span", "start_at", "holder_hash"),
    Index("holdings_by_start", "span", "start_at"),
    Index("holdings_by_end", "end_at"),
    Index("holdings_by_job", "account", "job", postgresql_where=HAS_JOB),
    Index("holdings_evicted", "span", "start_at", postgresql_where=WAS_EVICTED),
    Index(
        "holdings_with_quota_offset", "account", postgresql_where=text("quota_offset IS NOT NULL")
    ),
    # Each holding that ends leaves a dead row. By default they would grow to a fifth of the table.
    postgresql_with={"autovacuum_vacuum_scale_factor": 0.01},
)


def with_details(held: FromClause) -> FromClause:
    """Joins holdings to their accounts and sets. PostgreSQL skips a table that is not read."""
    return (
        held.outerjoin(accounts, accounts.c.id == holdings.c.account)
        .outerjoin(resource_sets, resource_sets.c.id == holdings.c.resource_set)
        .outerjoin(label_sets, label_sets.c.id == holdings.c.label_set)
    )


rollups = Table(
    "rollups",
    metadata,
    *_columns(
        bucket=BigInteger,
        account=Integer,
        tier=SmallInteger,
        resource=_TEXT,
        resource_step=Numeric,
        resource_moment=Numeric,
        # Zero in all rows but the GPU's; see `rollup_rows`.
        cpu_step=Numeric,
        cpu_moment=Numeric,
        memory_step=Numeric,
        memory_moment=Numeric,
    ),
    PrimaryKeyConstraint("tier", "bucket", "account", "resource"),
    Index("rollups_by_account", "account", "tier", "bucket"),
    # Every query asks whether an account has too many resources.
    Index(
        "rollups_of_other_resources",
        "account",
        postgresql_where=text(f"tier = {Tier.YEAR_OF_ALL_QUEUES} AND resource <> 'nvidia.com/gpu'"),
    ),
    # Room for the many updates of a current bucket to stay on its page.
    postgresql_with={"fillfactor": 80, "autovacuum_vacuum_scale_factor": 0.02},
)

usage_checksums = Table(
    "usage_checksums",
    metadata,
    *_columns(bucket=BigInteger, partition=SmallInteger, step=Numeric, timed=Numeric),
    PrimaryKeyConstraint("partition", "bucket"),
)


@event.listens_for(usage_checksums, "after_create")
def _begin_at_random(table: Table, connection: Connection, **_: object) -> None:
    """A rebuild may mend rows that a close has read, so no checksum from before it must match."""
    connection.execute(table.insert().values((-secrets.randbits(62), -1, secrets.randbits(64), 0)))


opening = Table(
    "opening",
    metadata,
    # At most one row. `expiry` is the signed event, and `end_at` repeats its `end`.
    *_columns(end_at=BigInteger, expiry=LargeBinary, edges=ARRAY(BigInteger)),
    PrimaryKeyConstraint("end_at"),
)

opening_parts = Table(
    "opening_parts",
    metadata,
    *_columns(number=Integer, part=LargeBinary),
    PrimaryKeyConstraint("number"),
)

opening_records = Table(
    "opening_records",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    *_columns(partition=SmallInteger, subject_keys=ARRAY(Integer), records=LargeBinary),
)

sessions = Table(
    "sessions",
    metadata,
    *_columns(id=LargeBinary, caller=_TEXT, expires=BigInteger, sealed_token=LargeBinary),
    PrimaryKeyConstraint("id"),
)
