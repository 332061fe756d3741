"""Rows that would bill something twice, or the wrong tenant."""

from collections import defaultdict
from collections.abc import Sequence

from queueledger.billing.importing.cells import quoted
from queueledger.billing.importing.problems import MAX_PROBLEMS, Problems
from queueledger.billing.importing.staging import Staging, decode_fact
from queueledger.domain.accounting.facts import ImportFact, NamespaceFact
from queueledger.domain.accounting.holdings import NO_JOB, Basis, Origin
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.instants import Instant, instant_text
from queueledger.store.completeness import ReportedGap

_OWN_NAME = "if they are different work, give each a name of its own"

# A row that names no tenant agrees with any; one that names it must name who was billed, which
# is the tenant of the account of the record's first holding.
_DROP_PRESENT = """
DELETE FROM staged USING records
WHERE records.uid = staged.uid AND records.cluster = $1 AND (
    SELECT (old -> 'fact') - 'author' - 'tenant' = staged.fact::jsonb - 'tenant'
        AND staged.tenant IN ('', old #>> '{holdings,0,0,1}')
    FROM (SELECT convert_from(record, 'UTF8')::jsonb OFFSET 0) AS stored (old)
)
"""

_CHANGED = f"""
SELECT line, name, fact, record FROM staged JOIN records USING (uid)
WHERE cluster = $1 ORDER BY line LIMIT {MAX_PROBLEMS}
"""

# In order of start, a row overlaps another of its name if it begins before any earlier one ends,
# or the next begins before it ends. `reach` carries along who it is that ends last.
_OVERLAPS = f"""
WITH held AS (
    SELECT namespace, name, job, start_at, end_at, origin = '{Origin.IMPORTED}' AS imported
    FROM accounts JOIN holdings ON account = id
    WHERE cluster = $1 AND basis = '{Basis.ALLOCATED}'
        AND namespace IN (SELECT namespace FROM staged)
        AND start_at < (SELECT max(end_at) FROM staged)
        AND end_at > (SELECT min(start_at) FROM staged)
), spans AS (
    SELECT line AS source, namespace, lower(name) AS key, name, start_at, end_at FROM staged
    UNION ALL
    SELECT -imported::int, namespace, lower(alias), NULL, start_at, end_at
    FROM held, LATERAL (
        SELECT name UNION SELECT job WHERE job <> '{NO_JOB}'
        -- A pod that has outlived its PodGroup: <job>-<index> or <job>-<task>-<index>.
        UNION SELECT regexp_replace(name, '(-[^-]+){{' || parts || '}}$', '')
        FROM generate_series(1, 2) AS parts WHERE job = '{NO_JOB}' AND NOT imported
    ) AS aliases (alias)
), swept AS (
    SELECT source, name, start_at, end_at,
        max(ARRAY[end_at, start_at, source])
            OVER (sweep ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reach,
        lead(ARRAY[end_at, start_at, source]) OVER sweep AS next
    FROM spans WINDOW sweep AS (PARTITION BY namespace, key ORDER BY start_at, source)
)
SELECT source, name, CASE WHEN reach[1] > start_at THEN reach ELSE next END FROM swept
WHERE source > 0 AND (reach[1] > start_at OR next[2] < end_at AND next[3] <= 0)
ORDER BY source LIMIT {MAX_PROBLEMS}
"""

_RECORDED = f"""
SELECT line, namespace FROM staged
WHERE end_at > $2 AND namespace IN (
    SELECT namespace FROM accounts
    WHERE cluster = $1 AND basis = '{Basis.ALLOCATED}' AND origin <> '{Origin.IMPORTED}'
) AND NOT EXISTS (
    SELECT FROM unnest($3::int8[], $4::int8[]) AS gap (first, last)
    WHERE start_at >= first AND end_at <= last
)
ORDER BY line LIMIT {MAX_PROBLEMS}
"""

_NAMESAKES = f"""
SELECT line, record
FROM (SELECT namespace, min(line) AS line FROM staged WHERE tenant = '' GROUP BY 1) AS unnamed
JOIN records USING (namespace) WHERE cluster = $1 AND kind = '{NamespaceFact.kind}'
"""


async def settle(
    staging: Staging, cluster: str, recording_since: Instant, gaps: Sequence[ReportedGap]
) -> None:
    """Drop the rows that are in the ledger already, and raise if any other conflicts with it."""
    await staging.fetch(_DROP_PRESENT, cluster)
    problems = Problems()
    for line, name, fact, stored in await staging.fetch(_CHANGED, cluster):
        problems.add(line, *_difference(name, decode_fact(fact), stored))
    problems.check()

    for line, name, (end, start, source) in await staging.fetch(_OVERLAPS, cluster):
        problems.add(line, "start", _overlap(name, start, end, source))
    problems.check()

    edges = [gap.start for gap in gaps], [gap.end for gap in gaps]
    for line, namespace in await staging.fetch(_RECORDED, cluster, recording_since, *edges):
        problems.add(
            line,
            "end",
            f"{namespace} has been recorded since {instant_text(recording_since)}, so this would "
            "be billed twice; after that time, only rows within a gap can be imported",
        )

    tenants = defaultdict(set)
    for line, stored in await staging.fetch(_NAMESAKES, cluster):
        tenants[line].add(decode_record(stored).tenancies[0][1].tenant)
    for line, names in tenants.items():
        if len(names) > 1:
            owners = " and ".join(sorted(names))
            problems.add(line, "tenant", f"a namespace of this name was {owners}'s; say whose")
    problems.check()


def _difference(name: str, new: ImportFact, stored: bytes) -> tuple[str, str]:
    record = decode_record(stored)
    assert isinstance(record.fact, ImportFact)
    billed = record.holdings[0].account.tenant if record.holdings else record.fact.tenant
    before, now = _values(record.fact, billed), _values(new, new.tenant or billed)
    column = next((key for key in before | now if before.get(key) != now.get(key)), "tenant")
    return column, (
        f"{quoted(name)} was imported with this start and {quoted(before.get(column, ''))} here, "
        f"not {quoted(now.get(column, ''))}; imported history does not change"
    )


def _values(fact: ImportFact, tenant: str) -> dict[str, str]:
    place = {"queue": fact.queue, "tenant": tenant, "node_class": fact.node_class}
    return {"end": instant_text(fact.end), **place, **fact.resources}


def _overlap(name: str, start: Instant, end: Instant, source: int) -> str:
    """`source` is the other row's line, -1 for an earlier import, or 0 for the collector."""
    if source > 0:
        return f"{quoted(name)} is on line {source} too, at this time but not the same; {_OWN_NAME}"
    if source < 0:
        return (
            f"{quoted(name)} was imported as running from {instant_text(start)} to "
            f"{instant_text(end)}, which this overlaps; check --tz, or {_OWN_NAME}"
        )
    return (
        f"{quoted(name)} was recorded in the cluster from {instant_text(start)}, "
        "so this would be billed twice; remove the row"
    )
