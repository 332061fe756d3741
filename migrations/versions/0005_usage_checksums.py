"""Checksums of usage. They are only compared with later ones, so they can begin at any value."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.execute(
        "CREATE TABLE usage_checksums (bucket bigint NOT NULL, partition smallint NOT NULL,"
        " step numeric NOT NULL, timed numeric NOT NULL, PRIMARY KEY (partition, bucket))"
    )
    op.execute(
        "INSERT INTO usage_checksums"
        " VALUES (-(random() * 1e18)::int8, -1, (random() * 1e18)::int8, 0)"
    )
