"""A large ledger, made in bulk.

Namespaces, queues, prices, heartbeats, Nodes and the pods on cordoned Nodes go through the
projector. The other holdings and their rollups are written by SQL, in the form and the order in
which the projector writes them. Those pods have no records or events,
so `history`, `audit` and waiting times know nothing of them.
"""

import random
import time
from dataclasses import dataclass, field

from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact, QueueFact
from queueledger.domain.accounting.rollups import ALL_QUEUES, Tier
from queueledger.domain.instants import DAY, FOREVER, HOUR, month_start, zone_named
from queueledger.domain.quantities import NANO
from queueledger.store.holding_sets import hash_sql
from queueledger.store.tables import ACCOUNT_FIELDS
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import Story

PODS_A_JOB = 4


@dataclass(frozen=True)
class Shape:
    holdings: int = 10_000_000
    months: int = 12
    """Of history before `now`."""
    tenants: int = 200
    queues: int = 1000
    nodes: int = 5000
    now: int = field(default_factory=lambda: int(time.time()))
    """The watermark. Pods that would end later are still running."""
    cluster: str = "test"

    @property
    def start(self):
        return self.now - self.months * 365 * DAY // 12


# Each queue uses two of three node classes. Accounts 2q+1 and 2q+2 are those of queue q.
_ACCOUNTS = f"""
INSERT INTO accounts ({", ".join(ACCOUNT_FIELDS)})
SELECT $1, tenant, tenant, 'Namespace-' || tenant || '-' || tenant, tenant || '/queue-' || q,
    (ARRAY['A100', 'H100', 'L4'])[1 + (q + side) % 3], 'allocated', 'observed'
FROM generate_series(0, $3::int - 1) AS q, generate_series(0, 1) AS side,
    LATERAL (SELECT 'team-' || lpad((q * $2::int / $3)::text, 3, '0')) AS names (tenant)
ORDER BY q, side
"""
_SHARED_FIELDS = ", ".join(name for name in ACCOUNT_FIELDS if name != "queue")
_SHARED_ACCOUNTS = f"""
INSERT INTO accounts ({_SHARED_FIELDS}, queue) SELECT DISTINCT {_SHARED_FIELDS}, '' FROM accounts
"""
_SHARED = f"""
JOIN accounts AS own ON own.id = account JOIN accounts AS shared USING ({_SHARED_FIELDS})
WHERE shared.queue = ''
"""


def _uniform(salt):
    return f"((hashint8extended(job, {salt}) & 1073741823) / 1073741824::float8)"


# Resource sets 1 to 4 are those of 1, 2, 4 and 8 GPUs.
_SETS = f"""
INSERT INTO resource_sets (hash, resources)
SELECT {hash_sql("resources")}, resources FROM unnest(ARRAY[1, 2, 4, 8]::int8[]) AS size,
    jsonb_build_object('cpu', size * 7500000000, 'memory', size * {48 * 2**30 * NANO}::numeric,
        '{GPU}', size * {NANO}) AS resources;
INSERT INTO label_sets (hash, labels)
SELECT {hash_sql("labels")}, labels FROM generate_series(0, 39) AS number,
    jsonb_build_object('project', 'project-' || number) AS labels
"""

# Cubing makes the first tenant about a sixth of all work. Jobs last from 30 s to a day, evenly
# on a log scale, and one in 5,000 for a year.
_HOLDINGS = f"""
INSERT INTO holdings (
    start_at, end_at, account, span, holder, holder_hash, name, job, resource_set, label_set,
    evicted
)
SELECT start_at, end_at, account,
    (length(ltrim((end_at - start_at)::bit(64)::text, '0')) + 1) / 2,
    holder, {hash_sql("holder")}, 'job-' || job || '-worker-' || pod, 'job-' || job,
    resource_set, 1 + job % 40, false
FROM (
    SELECT job, $3 + job * ($4::int8 - $3::int8) / $1::int8 AS submitted,
        1 + floor(2 * $2::int * {_uniform(1)} ^ 3)::int AS account,
        CASE WHEN {_uniform(2)} < 0.0002 THEN {365 * DAY}
            ELSE (30 * 2880 ^ {_uniform(3)})::int8 END AS seconds,
        1 + floor(4 * {_uniform(4)})::int AS resource_set
    FROM generate_series(0, $1::int8 - 1) AS job
    OFFSET 0
) AS jobs, generate_series(0, {PODS_A_JOB - 1}) AS pod, LATERAL (
    SELECT submitted + pod,
        CASE WHEN submitted + seconds > $4 THEN {FOREVER} ELSE submitted + seconds END,
        md5(job || '-' || pod)::uuid::text
    OFFSET 0
) AS pods (start_at, end_at, holder)
"""

# Each part of a row of the rollups, and its resource.
_PARTS = {"resource": GPU, "cpu": "cpu", "memory": "memory"}
_SUMS = {
    f"{part}_{column}": f"(resources -> '{resource}')::numeric * {factor}"
    for part, resource in _PARTS.items()
    for column, factor in (("step", "count"), ("moment", "times"))
}
_SUMMED = ", ".join(f"sum({column}) AS {column}" for column in _SUMS)

_HOURLY = f"""
CREATE TEMPORARY TABLE hourly AS
SELECT hour, account, {", ".join(f"sum({each}) AS {column}" for column, each in _SUMS.items())}
FROM (
    SELECT at - at % 3600 AS hour, account, resource_set, sum(sign) AS count,
        sum(sign * at) AS times
    FROM holdings, LATERAL (VALUES (start_at, 1), (end_at, -1)) AS steps (at, sign)
    WHERE at < {FOREVER} GROUP BY 1, 2, 3
) AS alike JOIN resource_sets ON id = resource_set
GROUP BY 1, 2
"""

_BUCKETS = {
    Tier.DAY: "hour - hour % 86400",
    Tier.MONTH: "date_part('epoch', date_trunc('month', to_timestamp(hour)))::int8",
    Tier.YEAR: "date_part('epoch', date_trunc('year', to_timestamp(hour)))::int8",
}


def _rollups():
    """A coarse row lies among the hourly rows of the hour that first touched it."""
    tiers, parts = [], [f"SELECT {Tier.HOUR} AS tier, hour AS bucket, * FROM hourly"]
    finer = "hourly"
    for tier, bucket in _BUCKETS.items():
        tiers.append(
            f"by_{tier.name} AS (SELECT {bucket} AS bucket, min(hour) AS hour, account, {_SUMMED}"
            f" FROM {finer} GROUP BY 1, 3)"
        )
        finer = f"by_{tier.name}"
        parts.append(f"SELECT {tier}, * FROM {finer}")
        if tier in ALL_QUEUES:
            parts.append(
                f"SELECT {ALL_QUEUES[tier]}, bucket, min(hour), shared.id, {_SUMMED}"
                f" FROM {finer} {_SHARED} GROUP BY 2, 4"
            )
    sums = ", ".join(_SUMS)
    return (
        f"WITH {', '.join(tiers)} INSERT INTO rollups (tier, bucket, account, resource, {sums})"
        f" SELECT tier, bucket, account, '{GPU}', {sums} FROM ({' UNION ALL '.join(parts)})"
        " AS tiers ORDER BY hour, account"
    )


def _story(shape):
    story, start = Story(shape.cluster), shape.start
    story.heartbeat(start)
    story.see(start, "", "research", QueueFact(parent="root"))
    for tenant in range(shape.tenants):
        story.namespace(start, f"team-{tenant:03}")
    for queue in range(shape.queues):
        fact = NamespaceQueueFact(parent="research", granted=GrantFact("research"))
        story.see(start, f"team-{queue * shape.tenants // shape.queues:03}", f"queue-{queue}", fact)
    common = rate("cpu", "0.03"), rate("memory", "0.004", unit="1Gi"), rate(GPU, "2.00")
    card(story, "first", *common, rate(GPU, "4.10", nodeClass="H100"), time=start)
    later = month_start(shape.now, zone_named("UTC"), -(shape.months // 2))
    card(story, "second", *common, rate(GPU, "3.80", nodeClass="H100"), valid_from=later)
    story.heartbeat(shape.now)
    return story


def _node_life(story, shape, number):
    """One Node in five comes and goes, and one in 100 loses a card. Each is cordoned twice."""
    chance, name = random.Random(number), f"node-{number}"
    node_class = ("A100", "H100", "L4")[number % 3]
    start, first, second, end = sorted(chance.sample(range(shape.start, shape.now - DAY, DAY), 4))
    offset = chance.randrange(DAY // 2)

    def see(time, gpus=8, **fields):
        size = {"cpu": "64", "memory": str(512 * 2**30), GPU: str(gpus)}
        story.node(time, name, node_class=node_class, allocatable=size, **fields)

    see(shape.start if number % 5 else start + offset)
    for at in (first + offset, second + offset):
        pod = {"node": name, "node_class": node_class}
        pod["requests"] = {"cpu": "60", "memory": str(384 * 2**30), GPU: "8"}
        tenant = f"team-{chance.randrange(shape.tenants):03}"
        story.ran(at - HOUR, at + HOUR, tenant, f"drained-{number}-{at}", **pod)
        see(at, 7 if number % 100 == 1 else 8, cordoned=True)
        see(at + 3 * HOUR)
    if not number % 5:
        see(end + offset, removed=True)


async def _add_nodes(ledger, shape):
    story = Story(shape.cluster)
    story.capacity_known(shape.start)
    for number in range(shape.nodes):
        _node_life(story, shape, number)
        if len(story.messages) > 5000:
            await ledger.tell(story)
    await ledger.tell(story)


async def fill(ledger, shape):
    """`ledger` is an empty `tests.support.story.Ledger`."""
    driver = await ledger.database.connect()

    async def run(statement, *arguments):
        await driver.execute(statement, *arguments, timeout=7200)

    try:
        await run("SET work_mem = '512MB'; SET maintenance_work_mem = '1GB'")
        await run(_ACCOUNTS, shape.cluster, shape.tenants, shape.queues)
        await run(_SHARED_ACCOUNTS)
        await run(_SETS)
        indexes = await driver.fetch(_INDEXES)
        for drop, _ in indexes:
            await run(drop)
        await run(_HOLDINGS, shape.holdings // PODS_A_JOB, shape.queues, shape.start, shape.now)
        await run(_HOURLY)
        await run(_rollups())
        for _, create in indexes:
            await run(create)
        await ledger.tell(_story(shape))
        await _add_nodes(ledger, shape)
        await run("VACUUM ANALYZE")
    finally:
        await driver.close()


# How to drop each index, and how to make it again, which is far quicker than keeping it up.
_INDEXES = """
SELECT
    coalesce('ALTER TABLE ' || indrelid::regclass || ' DROP CONSTRAINT ' || conname,
        'DROP INDEX ' || indexrelid::regclass),
    coalesce('ALTER TABLE ' || indrelid::regclass || ' ADD ' || pg_get_constraintdef(keys.oid),
        pg_get_indexdef(indexrelid))
FROM pg_index LEFT JOIN pg_constraint AS keys ON conindid = indexrelid
WHERE indrelid IN ('holdings'::regclass, 'rollups'::regclass)
"""
