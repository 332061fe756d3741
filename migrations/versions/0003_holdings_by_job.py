"""An index for finding a job, whenever it ran. No existing row changes."""

from alembic import op

revision = "0003"
down_revision = "0002"

_CREATE = "CREATE INDEX holdings_by_job ON holdings (account, job) WHERE job <> '(none)'"
_DAY_SECONDS = 86_400


def upgrade() -> None:
    # On the driver itself, since a large table can take longer than a statement is allowed.
    op.get_bind().connection.run_async(lambda driver: driver.execute(_CREATE, timeout=_DAY_SECONDS))
