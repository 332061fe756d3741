"""Indexes for finding a job, whenever it ran, and lost work. No existing row changes."""

from alembic import op

revision = "0003"
down_revision = "0002"

_CREATE = """
CREATE INDEX holdings_by_job ON holdings (account, job) WHERE job <> '(none)';
CREATE INDEX holdings_evicted ON holdings (span, start_at)
    WHERE labels ->> ':end' IN ('preempted', 'reclaimed', 'evicted', 'node-lost')
"""
_DAY_SECONDS = 86_400


def upgrade() -> None:
    # On the driver itself, since a large table can take longer than a statement is allowed.
    op.get_bind().connection.run_async(lambda driver: driver.execute(_CREATE, timeout=_DAY_SECONDS))
