"""An import's rows in a temporary table, where any number can be compared in bounded memory.

The tables end with the connection.
"""

import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from fractions import Fraction
from functools import cache
from itertools import batched, cycle
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from queueledger.domain.accounting.facts import ImportFact, NamespaceFact
from queueledger.domain.accounting.holdings import NO_JOB, Basis, Origin
from queueledger.domain.accounting.records import Record, decode_record
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import NANO
from queueledger.store.completeness import ReportedGap
from queueledger.store.database import Driver
from queueledger.store.rollup_rows import by_resource

STATEMENT_SECONDS = 3600
_BATCH_BYTES = 4 * 2**20

NUMBERED = "#"
"""Begins the job id that a row is given when the file has none."""

# `fact` leaves out the job id and the times, so that most rows share one of a few.
_CREATE = """
CREATE TEMPORARY TABLE arrived (
    line int8, plain_uid text COLLATE "C", namespace text COLLATE "C", name text COLLATE "C",
    job_id text COLLATE "C", start_at int8, end_at int8, tenant text, fact text COLLATE "C",
    partition int4
);
-- The plans need only rough statistics, and a larger sample takes longer than the queries.
SET default_statistics_target = 10
"""

# A voided import leaves its accounts and zeroed rollups behind.
_KNOWN = f"""
WITH used AS (
    SELECT * FROM accounts WHERE EXISTS (SELECT FROM holdings WHERE account = id OFFSET 0)
)
SELECT 'resource', resource FROM {by_resource()}
WHERE tier = {Tier.YEAR} AND (step <> 0 OR moment <> 0)
UNION SELECT 'tenant', tenant FROM used
UNION SELECT 'node_class', node_class FROM used
"""

_LOOKALIKES = """
SELECT line, name, first FROM (
    SELECT line, name, min(line) OVER (PARTITION BY plain_uid, end_at, fact) AS first
    FROM arrived WHERE job_id = ''
) AS grouped WHERE line > first ORDER BY line LIMIT $1
"""

_NUMBER_ROWS = f"""
UPDATE arrived SET job_id = '{NUMBERED}' || start_at || '-' || number FROM (
    SELECT line, row_number() OVER (PARTITION BY plain_uid ORDER BY end_at, fact, line) AS number
    FROM arrived WHERE job_id = ''
) AS numbered WHERE numbered.line = arrived.line
"""

# A batch then goes to one partition, and its rows share their rollups and the pages of indexes.
_ORDER = "partition, start_at, line"

# The plain UID implies the first two of these, so the one sort also comes close to that order.
_SAME_ROW = "partition, start_at, plain_uid, job_id, end_at, fact"
_STAGE = f"""
CREATE TEMPORARY TABLE staged AS SELECT *, plain_uid || CASE WHEN job_id = '' THEN ''
    ELSE '.' || left(encode(sha256(convert_to(job_id, 'UTF8')), 'hex'), 16) END AS uid
FROM (SELECT DISTINCT ON ({_SAME_ROW}) * FROM arrived ORDER BY {_SAME_ROW}, line) AS firsts
"""

# A record keeps its name and time of creation, so a row that was voided needs a new one.
_PASS_VOIDED = """
WITH passed AS (
    UPDATE staged SET uid = split_part(staged.uid, '+', 1) || '+' || $2::int FROM records
    WHERE records.uid = staged.uid AND cluster = $1 AND position('"voidedBy":' IN record) > 0
    RETURNING 1
) SELECT count(*) FROM passed
"""

# A row that names no tenant agrees with any; one that names it must name who was billed, which
# is the tenant of the account of the record's first holding.
_DROP_PRESENT = """
DELETE FROM staged USING records
WHERE records.uid = staged.uid AND records.cluster = $1 AND (
    SELECT (old -> 'fact') - '{author,tenant,importId,jobId}'::text[]
            = staged.fact::jsonb - 'tenant' || jsonb_build_object('start', start_at, 'end', end_at)
        AND staged.tenant IN ('', old #>> '{holdings,0,0,1}')
    FROM (SELECT convert_from(record, 'UTF8')::jsonb OFFSET 0) AS stored (old)
)
"""

_HELD = f"""
SELECT namespace, name, job, holder, start_at, end_at, origin = '{Origin.IMPORTED}' AS imported
FROM accounts JOIN holdings ON account = id
WHERE cluster = $1 AND basis = '{Basis.ALLOCATED}'
    AND namespace IN (SELECT namespace FROM staged)
    AND start_at < (SELECT max(end_at) FROM staged)
    AND end_at > (SELECT min(start_at) FROM staged)
"""

_EARLIER = f"""
CREATE TEMPORARY TABLE earlier AS
SELECT uid, left(uid, 39) AS plain_uid, namespace, link AS name,
    coalesce(fact ->> 'jobId', '') COLLATE "C" AS job_id,
    (fact -> 'start')::int8 AS start_at, (fact -> 'end')::int8 AS end_at
FROM records, LATERAL (SELECT convert_from(record, 'UTF8')::jsonb -> 'fact' OFFSET 0) AS f (fact)
WHERE cluster = $1 AND uid IN (SELECT holder FROM ({_HELD}) AS held WHERE imported)
"""

# Ids tell rows apart only if they are of one kind: none, the file's own, or given here.
_ID_KIND = f"CASE left(job_id, 1) WHEN '' THEN 0 WHEN '{NUMBERED}' THEN 1 ELSE 2 END"
_ALONE = f"""
SELECT plain_uid, min(uid) AS uid, min({_ID_KIND}) AS kind FROM {{}} GROUP BY 1 HAVING count(*) = 1
"""
_MATCH_WITHOUT_IDS = f"""
UPDATE staged SET uid = old.uid
FROM ({_ALONE.format("staged")}) AS new JOIN ({_ALONE.format("earlier")}) AS old USING (plain_uid)
WHERE staged.plain_uid = new.plain_uid AND new.kind <> old.kind
"""

_UNDER_OTHER_IDS = """
SELECT count(*) FROM staged
WHERE (plain_uid, end_at) IN (SELECT plain_uid, end_at FROM earlier)
"""

_CHANGED = """
SELECT line, name, fact, start_at, end_at, record FROM staged JOIN records USING (uid)
WHERE cluster = $1 ORDER BY line LIMIT $2
"""

# In order of start, a span overlaps a namesake if it begins before an earlier one ends. `reach`
# is the one of those that ends last, leaving out any that its id tells apart.
_OVERLAPS = f"""
WITH spans AS (
    SELECT line AS source, namespace, lower(name) AS key, job_id, start_at, end_at FROM staged
    UNION ALL
    SELECT -1, namespace, lower(name), job_id, start_at, end_at FROM earlier
    UNION ALL
    SELECT 0, namespace, lower(alias), '', start_at, end_at
    FROM ({_HELD}) AS held, LATERAL (
        SELECT name UNION SELECT job WHERE job <> '{NO_JOB}'
        -- A pod that has outlived its PodGroup: <job>-<index> or <job>-<task>-<index>.
        UNION SELECT regexp_replace(name, '(-[^-]+){{' || parts || '}}$', '')
        FROM generate_series(1, 2) AS parts WHERE job = '{NO_JOB}'
    ) AS aliases (alias) WHERE NOT imported
), swept AS (
    SELECT span, greatest(max(span) OVER same_job, CASE kind
        WHEN 0 THEN max(span) FILTER (WHERE kind <> 0) OVER same_name
        WHEN 1 THEN max(span) FILTER (WHERE kind <> 1) OVER same_name
        ELSE max(span) FILTER (WHERE kind <> 2) OVER same_name END) AS reach
    FROM (SELECT *, ARRAY[end_at, start_at, source] AS span, {_ID_KIND} AS kind FROM spans) AS kinds
    WINDOW same_name AS (PARTITION BY namespace, key ORDER BY start_at, source
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING),
        same_job AS (PARTITION BY namespace, key, job_id ORDER BY start_at, source
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
)
SELECT DISTINCT ON (line) line, name, CASE WHEN span[3] > 0 THEN reach ELSE span END
FROM swept JOIN staged ON line = CASE WHEN span[3] > 0 THEN span[3] ELSE reach[3] END
WHERE reach[1] > span[2] ORDER BY line LIMIT $2
"""

# One sweep, with a column for each resource. At one instant, ends come before starts.
_PEAKS = """
SELECT {peaks} FROM (
    SELECT at, sign, {levels} FROM (
        SELECT start_at, end_at, {amounts}
        FROM staged, LATERAL (SELECT fact::jsonb -> 'resources' OFFSET 0) AS own (resources)
        OFFSET 0
    ) AS rows, LATERAL (VALUES (start_at, 1), (end_at, -1)) AS edges (at, sign)
    WINDOW so_far AS (ORDER BY at, sign ROWS UNBOUNDED PRECEDING)
) AS levels WHERE sign = 1
"""
_PEAK_COLUMNS = {
    "amounts": "coalesce((resources ->> ${0}::text)::numeric, 0) AS amount_{0}",
    "levels": "sum(CASE sign WHEN 1 THEN amount_{0} ELSE -amount_{0} END) OVER so_far AS held_{0}",
    "peaks": "max(ARRAY[held_{0}, -at])",
}
_RESOURCES_AT_ONCE = 16

_RECORDED = f"""
SELECT line, namespace FROM staged
WHERE end_at > $2 AND namespace IN (
    SELECT namespace FROM accounts
    WHERE cluster = $1 AND basis = '{Basis.ALLOCATED}' AND origin <> '{Origin.IMPORTED}'
) AND NOT EXISTS (
    SELECT FROM unnest($3::int8[], $4::int8[]) AS gap (first, last)
    WHERE start_at >= first AND end_at <= last
)
ORDER BY line LIMIT $5
"""

_NAMESAKES = f"""
SELECT line, record
FROM (SELECT namespace, min(line) AS line FROM staged WHERE tenant = '' GROUP BY 1) AS unnamed
JOIN records USING (namespace) WHERE cluster = $1 AND kind = '{NamespaceFact.kind}'
"""

_BEFORE_ALL: tuple[int, ...] = (-1, 0, 0)
_PAGE = f"SELECT {_ORDER}, end_at, uid, namespace, name, fact, job_id FROM staged WHERE ({_ORDER})"
_PAGES = (
    f"{_PAGE} > ($1, $2, $3) ORDER BY {_ORDER} LIMIT $4",
    f"{_PAGE} < ($1, $2, $3) ORDER BY {_ORDER.replace(',', ' DESC,')} DESC LIMIT $4",
)

_ALIKE = f"""
SELECT namespace, fact, array_agg(start_at), array_agg(end_at), max(ARRAY[{_ORDER}])
FROM ({_PAGES[0]}) AS page GROUP BY 1, 2
"""

_encode = msgspec.json.Encoder().encode
_decode_fact = msgspec.json.Decoder(ImportFact).decode


class Row(NamedTuple):
    line: int
    namespace: str
    name: str
    fact: ImportFact

    @property
    def plain_uid(self) -> str:
        """Its record's UID, before any job id or void. It is stored, so it cannot change."""
        identity = f"{self.namespace}/{self.fact.start}/{self.name}".encode().lower()
        return f"import-{hashlib.sha256(identity).hexdigest()[:32]}"


class Alike(NamedTuple):
    """Rows that differ only in their names, ids and times."""

    namespace: str
    fact: ImportFact
    spans: list[tuple[Instant, Instant]]


class Staging:
    """Rows come into `arrived`. `staged` then has one of each, and loses those in the ledger."""

    def __init__(self, driver: Driver, partition_of: Callable[[str], int]) -> None:
        self._driver, self._partition_of = driver, partition_of
        self._longest_fact = 1

    @classmethod
    async def create(cls, driver: Driver, partition_of: Callable[[str], int]) -> Self:
        """`partition_of` gives the partition of a namespace's events."""
        await driver.execute(_CREATE)
        return cls(driver, partition_of)

    async def _fetch(self, statement: str, *arguments: object) -> list[Any]:
        return await self._driver.fetch(statement, *arguments, timeout=STATEMENT_SECONDS)

    async def spellings(self) -> dict[str, set[str]]:
        """The ledger's resources, tenants and node classes."""
        known: dict[str, set[str]] = {}
        for column, value in await self._fetch(_KNOWN):
            known.setdefault(column, set()).add(value)
        return known

    async def add(self, rows: Sequence[Row]) -> None:
        records = []
        texts: dict[tuple[object, ...], str] = {}
        for row in rows:
            line, namespace, name, fact = row
            # Equal amounts are mostly one object, and `rows` keeps its id from being reused.
            key = fact.queue, fact.tenant, fact.node_class, id(fact.resources)
            if (text := texts.get(key)) is None:
                text = texts[key] = _encode(replace(fact, start=0, end=0, job_id="")).decode()
                self._longest_fact = max(self._longest_fact, len(text))
            identity = line, row.plain_uid, namespace, name, fact.job_id
            rest = fact.start, fact.end, fact.tenant, text, self._partition_of(namespace)
            records.append(identity + rest)
        await self._driver.copy_records_to_table("arrived", records=records)

    async def lookalikes(self, limit: int) -> list[tuple[int, str, int]]:
        """Line and name of each row without an id that equals an earlier one, and that one's."""
        return await self._fetch(_LOOKALIKES, limit)

    async def number_rows(self) -> None:
        """Make each row that has no id a job of its own."""
        await self._fetch(_NUMBER_ROWS)

    async def drop_repeats(self) -> int:
        """Keep the first of equal rows; return how many are left."""
        await self._fetch(_STAGE)
        await self._fetch(f"CREATE INDEX ON staged ({_ORDER})")
        await self._fetch("ANALYZE staged")
        return await self.count()

    async def forget_repeats(self) -> None:
        """Free the space that `lookalikes` needs."""
        await self._fetch("DROP TABLE arrived")

    async def count(self) -> int:
        [(count,)] = await self._fetch("SELECT count(*) FROM staged")
        return int(count)

    async def drop_present(self, cluster: str) -> None:
        """Remove the rows that the ledger already has."""
        generation = 2
        while (await self._fetch(_PASS_VOIDED, cluster, generation))[0][0]:
            generation += 1
        await self._fetch(_DROP_PRESENT, cluster)
        await self._fetch(_EARLIER, cluster)
        await self._fetch("ANALYZE earlier")
        await self._fetch(_MATCH_WITHOUT_IDS)
        await self._fetch(_DROP_PRESENT, cluster)

    async def count_under_other_ids(self) -> int:
        """The rows that have the name and times of one that was imported before."""
        return int((await self._fetch(_UNDER_OTHER_IDS))[0][0])

    async def peaks(self, resources: Collection[str]) -> list[tuple[str, int, Instant]]:
        """The most of each resource that the rows hold at once, and when."""
        found = []
        for names in batched(sorted(resources), _RESOURCES_AT_ONCE, strict=False):
            numbers = range(1, len(names) + 1)
            parts = {k: ", ".join(map(each.format, numbers)) for k, each in _PEAK_COLUMNS.items()}
            [peaks] = await self._fetch(_PEAKS.format(**parts), *names)
            for name, (held, at) in zip(names, peaks, strict=True):
                found.append((name, int(Fraction(held) * NANO), -int(at)))
        return found

    async def changed(self, cluster: str, limit: int) -> list[tuple[int, str, ImportFact, Record]]:
        """Line, name and fact of each row that was imported with other values, and its record."""
        rows = await self._fetch(_CHANGED, cluster, limit)
        return [
            (line, name, replace(_decode_fact(fact), start=start, end=end), decode_record(old))
            for line, name, fact, start, end, old in rows
        ]

    async def overlaps(self, cluster: str, limit: int) -> list[tuple[int, str, list[int]]]:
        """Line and name of each row that overlaps a namesake, and that one's end, start and line.

        The namesake's line is -1 for an earlier import, and 0 for what the collector recorded.
        """
        return await self._fetch(_OVERLAPS, cluster, limit)

    async def starting_before(self, instant: Instant, limit: int) -> list[int]:
        """Their lines."""
        query = "SELECT line FROM staged WHERE start_at < $1 ORDER BY line LIMIT $2"
        return [row[0] for row in await self._fetch(query, instant, limit)]

    async def already_recorded(
        self, cluster: str, since: Instant, gaps: Sequence[ReportedGap], limit: int
    ) -> list[tuple[int, str]]:
        """Line and namespace of each row that ends after recording began, and not within a gap."""
        edges = [gap.start for gap in gaps], [gap.end for gap in gaps]
        return await self._fetch(_RECORDED, cluster, since, *edges, limit)

    async def namespaces_without_tenant(self, cluster: str) -> list[tuple[int, Record]]:
        """For each namespace's first row that names no tenant, every Namespace of that name."""
        return [(at, decode_record(each)) for at, each in await self._fetch(_NAMESAKES, cluster)]

    async def batches(self, most: int) -> AsyncIterator[list[tuple[str, Row]]]:
        """Each row with the UID that its record is to have.

        Batches come from the first and the last partitions in turn, so two can be written at once.
        """
        size, count = self._page_rows(most), await self.count()
        reached = [_BEFORE_ALL, (2**31 - 1, 0, 0)]
        for side, left in zip(cycle((0, 1)), range(count, 0, -size), strict=False):
            found = await self._fetch(_PAGES[side], *reached[side], min(size, left))
            reached[side] = found[-1][:3]
            batch, decode = [], cache(_decode_fact)
            if side:
                found.reverse()
            for _, start, line, end, uid, namespace, name, text, job_id in found:
                fact = replace(decode(text), start=start, end=end, job_id=job_id)
                batch.append((uid, Row(line, namespace, name, fact)))
            yield batch

    async def alike(self, most: int) -> AsyncIterator[list[Alike]]:
        """All rows, in batches of at most so many."""
        reached = _BEFORE_ALL
        while found := await self._fetch(_ALIKE, *reached, self._page_rows(most)):
            reached = max(tuple(last) for *_, last in found)
            yield [
                Alike(namespace, _decode_fact(fact), list(zip(starts, ends, strict=True)))
                for namespace, fact, starts, ends, _ in found
            ]

    def _page_rows(self, most: int) -> int:
        return min(most, _BATCH_BYTES // self._longest_fact + 1)
