"""Each partition's position and feed, and the checkpoints of collectors that run without Kafka."""

from enum import StrEnum
from typing import NamedTuple

from queueledger.domain.accounting.hash_chain import GENESIS
from queueledger.domain.errors import FatalError
from queueledger.store.database import Database, Driver


class Feed(StrEnum):
    """Where the event table's events come from."""

    KAFKA = "kafka"
    DIRECT = "direct"
    RESTORING = "restoring"
    """The topic is being written from the event table, which must not change meanwhile."""


class PausedError(OSError):
    """An `OSError`, so that a writer treats it as an outage and tries again."""


class Position(NamedTuple):
    next_offset: int
    sequence: int
    """How many events the partition has had. Unlike offsets, sequences have no holes."""
    head: bytes


async def prepare_partitions(database: Database, count: int, feed: Feed) -> None:
    """Create the partitions, or check that the existing ones have this count and feed."""
    async with database.writing() as driver:
        await driver.execute("LOCK partitions IN SHARE ROW EXCLUSIVE MODE")
        rows = await driver.fetch("SELECT feed, sequence FROM partitions")
        if len(rows) == count and rows[0]["feed"] == feed:
            return
        if not any(row["sequence"] for row in rows):
            await driver.execute("DELETE FROM partitions")
            await driver.execute(
                "INSERT INTO partitions (partition, feed, next_offset, sequence, head)"
                " SELECT generate_series(0, $1 - 1), $2, 0, 0, $3",
                *(count, feed, GENESIS),
            )
        elif len(rows) != count:
            raise FatalError(
                f"this ledger's log has {len(rows)} partitions, not {count}; "
                f"set QUEUELEDGER_PARTITIONS={len(rows)}"
            )
        elif feed is Feed.DIRECT:
            raise FatalError("this ledger is fed from Kafka; set QUEUELEDGER_KAFKA_BOOTSTRAP")
        else:
            raise FatalError(
                "this ledger holds events that are not in Kafka; "
                "copy them there with `queueledger rebuild --topic`"
            )


async def pause_writers(driver: Driver) -> None:
    """Until the transaction ends. The tables are locked in the order in which writers lock them."""
    await driver.execute("LOCK checkpoints, partitions IN EXCLUSIVE MODE")


async def feed_of(driver: Driver) -> Feed:
    return Feed(await driver.fetchval("SELECT feed FROM partitions"))


async def begin_term(driver: Driver, cluster: str) -> tuple[int, bytes | None]:
    """Fence the cluster's earlier collectors. Returns the new term and the last checkpoint."""
    [(term, checkpoint)] = await driver.fetch(
        "INSERT INTO checkpoints (cluster, term) VALUES ($1, 1) ON CONFLICT (cluster)"
        " DO UPDATE SET term = checkpoints.term + 1 RETURNING term, checkpoint",
        cluster,
    )
    return term, checkpoint


async def read_checkpoint(driver: Driver, cluster: str) -> bytes | None:
    """It works on every version's schema, and waits for no migration."""
    saved: bytes | None = await driver.fetchval(
        "SELECT checkpoint FROM checkpoints WHERE cluster = $1", cluster
    )
    return saved


async def save_checkpoint(
    driver: Driver, cluster: str, term: int, before: bytes | None, checkpoint: bytes | None
) -> bool:
    """False if the term has been fenced, or if a failover has lost the write of `before`."""
    return bool(
        await driver.fetchval(
            "UPDATE checkpoints SET checkpoint = $4 WHERE cluster = $1 AND term = $2"
            " AND checkpoint IS NOT DISTINCT FROM $3 RETURNING true",
            *(cluster, term, before, checkpoint),
        )
    )


async def erase_checkpoints(driver: Driver) -> None:
    """Fence every collector, and make the next one list again."""
    await driver.execute("UPDATE checkpoints SET term = term + 1, checkpoint = NULL")
