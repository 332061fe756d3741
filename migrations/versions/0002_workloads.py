"""Workloads, shared GPUs and late node classes. No existing row changes."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0002"
down_revision = "0001"

TEXT = sa.Text(collation="C")


def upgrade() -> None:
    # Every writer reads this column first. So one of version 0.1 that is still running stops here,
    # and cannot fold new events by its old rules.
    op.alter_column("partitions", "fed_by", new_column_name="feed")
    op.add_column("records", sa.Column("unclassed_node", TEXT))
    op.create_index(
        "records_by_unclassed_node",
        "records",
        ["unclassed_node", "until"],
        postgresql_where=sa.text("unclassed_node IS NOT NULL"),
    )
    op.add_column("holdings", sa.Column("workload", TEXT))
    op.add_column("holdings", sa.Column("quota_offset", JSONB))
    op.create_index(
        "holdings_with_quota_offset",
        "holdings",
        ["account"],
        postgresql_where=sa.text("quota_offset IS NOT NULL"),
    )
