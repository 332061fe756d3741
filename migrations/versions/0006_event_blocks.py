"""A table for compressed events. No row changes: compaction moves them later, bit by bit."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # Every writer stores its events first. So one of an earlier version that is still running
    # stops here, and cannot take a packed pod for a new one.
    op.alter_column("events", "log_offset", new_column_name="entry_offset")
    op.execute("DROP INDEX events_by_time")
    op.create_table(
        "event_blocks",
        sa.Column("first_sequence", sa.BigInteger(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("earliest_ms", sa.BigInteger(), nullable=False),
        sa.Column("latest_ms", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("partition", sa.SmallInteger(), nullable=False),
        sa.Column("previous_chain", sa.LargeBinary(), nullable=False),
        sa.Column("chain", sa.LargeBinary(), nullable=False),
        sa.Column("subject_keys", sa.ARRAY(sa.Integer()), nullable=False),
        sa.Column("contents", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("partition", "sequence"),
    )
    op.create_index(
        "event_blocks_by_subject",
        "event_blocks",
        ["subject_keys"],
        postgresql_using="gin",
        postgresql_with={"gin_pending_list_limit": 256},
    )
    op.create_index("event_blocks_by_time", "event_blocks", ["latest_ms", "partition", "sequence"])
