"""The log's copy and the ledger derived from it."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

TEXT = sa.Text(collation="C")


def upgrade() -> None:
    op.create_table(
        "partitions",
        sa.Column("partition", sa.SmallInteger(), nullable=False, autoincrement=False),
        sa.Column("fed_by", TEXT, nullable=False),
        sa.Column("next_offset", sa.BigInteger(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("head", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("partition"),
    )
    op.create_table(
        "events",
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("log_offset", sa.BigInteger(), nullable=False),
        sa.Column("recorded_ms", sa.BigInteger(), nullable=False),
        sa.Column("partition", sa.SmallInteger(), nullable=False),
        sa.Column("chain", sa.LargeBinary(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.Column("subject", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("partition", "sequence"),
    )
    op.create_index(
        "events_by_subject", "events", ["subject"], postgresql_where=sa.text("subject IS NOT NULL")
    )
    op.create_index(
        "events_by_time",
        "events",
        ["recorded_ms"],
        postgresql_using="brin",
        postgresql_with={"autosummarize": "on"},
    )
    op.create_table(
        "landmarks",
        sa.Column("partition", sa.SmallInteger(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("landmark", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("partition", "sequence"),
    )
    op.create_table(
        "checkpoints",
        sa.Column("cluster", TEXT, nullable=False),
        sa.Column("term", sa.BigInteger(), nullable=False),
        sa.Column("checkpoint", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("cluster"),
    )
    op.create_table(
        "quarantine",
        sa.Column("partition", sa.SmallInteger(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("cause", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("partition", "sequence"),
    )
    op.create_table(
        "marks",
        sa.Column("partition", sa.SmallInteger(), nullable=False),
        sa.Column("cluster", TEXT, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("retired", sa.Boolean(), nullable=False),
        sa.Column("first", sa.BigInteger(), nullable=True),
        sa.Column("through", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("partition", "cluster"),
    )
    op.create_table(
        "gaps",
        sa.Column("end_at", sa.BigInteger(), nullable=False),
        sa.Column("start_at", sa.BigInteger(), nullable=False),
        sa.Column("cluster", TEXT, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("end_at", "start_at", "cluster", "kind"),
    )
    op.create_table(
        "records",
        sa.Column("until", sa.BigInteger(), nullable=False),
        sa.Column("partition", sa.SmallInteger(), nullable=False),
        sa.Column("uid", TEXT, nullable=False),
        sa.Column("cluster", TEXT, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("namespace", TEXT, nullable=False),
        sa.Column("link", TEXT, nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.Column("queue", TEXT, nullable=True),
        sa.Column("phase", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("uid", "cluster"),
    )
    op.create_index(
        "records_alive",
        "records",
        ["kind", "namespace"],
        postgresql_where=sa.text("until = 253370764800"),
    )
    op.create_index("records_by_link", "records", ["namespace", "kind", "link", "until"])
    op.create_table(
        "accounts",
        sa.Column("id", sa.Integer(), sa.Identity(always=False), nullable=False),
        sa.Column("cluster", TEXT, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("namespace", TEXT, nullable=False),
        sa.Column("namespace_uid", TEXT, nullable=False),
        sa.Column("queue", TEXT, nullable=False),
        sa.Column("node_class", TEXT, nullable=False),
        sa.Column("basis", TEXT, nullable=False),
        sa.Column("origin", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint(
            "namespace",
            "cluster",
            "tenant",
            "namespace_uid",
            "queue",
            "node_class",
            "basis",
            "origin",
            name="accounts_key",
        ),
    )
    op.create_table(
        "holdings",
        sa.Column("start_at", sa.BigInteger(), nullable=False),
        sa.Column("end_at", sa.BigInteger(), nullable=False),
        sa.Column("account", sa.Integer(), nullable=False),
        sa.Column("span", sa.SmallInteger(), nullable=False),
        sa.Column("holder", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("job", TEXT, nullable=False),
        sa.Column("resources", JSONB(), nullable=False),
        sa.Column("labels", JSONB(), nullable=False),
        sa.PrimaryKeyConstraint("account", "span", "start_at", "holder"),
    )
    op.create_index("holdings_by_end", "holdings", ["end_at"])
    op.create_index("holdings_by_start", "holdings", ["span", "start_at"])
    op.create_table(
        "rollups",
        sa.Column("bucket", sa.BigInteger(), nullable=False),
        sa.Column("account", sa.Integer(), nullable=False),
        sa.Column("tier", sa.SmallInteger(), nullable=False),
        sa.Column("resource", TEXT, nullable=False),
        sa.Column("step", sa.Numeric(), nullable=False),
        sa.Column("moment", sa.Numeric(), nullable=False),
        sa.PrimaryKeyConstraint("tier", "bucket", "account", "resource"),
        postgresql_with={"fillfactor": 80},
    )
    op.create_index("rollups_by_account", "rollups", ["account", "tier", "bucket"])
    op.create_table(
        "sessions",
        sa.Column("id", sa.LargeBinary(), nullable=False),
        sa.Column("caller", TEXT, nullable=False),
        sa.Column("expires", sa.BigInteger(), nullable=False),
        sa.Column("sealed_token", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
