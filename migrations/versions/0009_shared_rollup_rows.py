"""The rollups of CPU and memory move into the row of the GPU. No sum changes.

The columns get new names, so that an earlier version fails instead of leaving those two out.
"""

import logging
from itertools import pairwise
from typing import Any

import asyncpg
from alembic import op

from queueledger.domain.errors import FatalError

revision = "0009"
down_revision = "0008"

logger = logging.getLogger("queueledger.migration")

_PARTS = 20
_HOURS = 1
_DAY_SECONDS = 86_400

_CREATE = """
ALTER TABLE rollups RENAME TO former_rollups;
CREATE TABLE rollups (
    bucket int8 NOT NULL, account int4 NOT NULL, tier int2 NOT NULL,
    resource text COLLATE "C" NOT NULL,
    resource_step numeric NOT NULL, resource_moment numeric NOT NULL,
    cpu_step numeric NOT NULL, cpu_moment numeric NOT NULL,
    memory_step numeric NOT NULL, memory_moment numeric NOT NULL
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02)
"""
_SUMS = ", ".join(
    f"coalesce(sum({column}) FILTER (WHERE resource {wanted}), 0)"
    for wanted in ("NOT IN ('cpu', 'memory')", "= 'cpu'", "= 'memory'")
    for column in ("step", "moment")
)
_COPY = f"""
INSERT INTO rollups
SELECT bucket, account, tier,
    CASE WHEN resource IN ('cpu', 'memory') THEN 'nvidia.com/gpu' ELSE resource END, {_SUMS}
FROM former_rollups WHERE {{}} GROUP BY 3, 1, 2, 4 ORDER BY 3, 1, 2, 4
"""
_SPAN = f"SELECT min(bucket), max(bucket) FROM former_rollups WHERE tier = {_HOURS}"
_ACCESS = """
SELECT format('ALTER TABLE rollups OWNER TO %s', relowner::regrole)
FROM pg_class WHERE oid = 'former_rollups'::regclass
UNION ALL
SELECT format('GRANT %s ON rollups TO %s %s', privilege_type,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
    CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
FROM pg_class, aclexplode(relacl) WHERE oid = 'former_rollups'::regclass
"""
_FINISH = """
DROP TABLE former_rollups;
ALTER TABLE rollups ADD PRIMARY KEY (tier, bucket, account, resource);
CREATE INDEX rollups_by_account ON rollups (account, tier, bucket);
CREATE INDEX rollups_of_other_resources ON rollups (account)
    WHERE tier = 6 AND resource <> 'nvidia.com/gpu'
"""


async def _upgrade(driver: Any) -> None:
    """On the driver itself, since a large table can take longer than a statement is allowed."""

    async def run(statement: str) -> None:
        await driver.execute(statement, timeout=_DAY_SECONDS)

    try:  # Now, rather than after the copy.
        await run("SAVEPOINT trial; DROP TABLE rollups; ROLLBACK TO trial; RELEASE trial")
    except asyncpg.DependentObjectsStillExistError as error:
        raise FatalError(
            f"the table rollups gets other columns, but {error.detail}; drop that and start again"
        ) from None
    await run(_CREATE)
    first, last = await driver.fetchrow(_SPAN)
    parts = [f"tier <> {_HOURS}"]
    if first is not None:
        size = (last - first) // _PARTS + 1
        parts += (
            f"tier = {_HOURS} AND bucket >= {start} AND bucket < {end}"
            for start, end in pairwise(range(first, last + size + 1, size))
        )
    level = logging.DEBUG if first is None else logging.INFO
    for done, part in enumerate(parts):
        logger.log(level, "migrating rollups: %d%% copied", 100 * done // len(parts))
        await run(_COPY.format(part))
    for (statement,) in await driver.fetch(_ACCESS):
        await run(statement)
    logger.log(level, "migrating rollups: building their indexes")
    await run(_FINISH)
    if first is not None:
        await run("ANALYZE rollups")


def upgrade() -> None:
    op.get_bind().connection.run_async(_upgrade)
