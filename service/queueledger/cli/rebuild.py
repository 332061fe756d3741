"""`queueledger rebuild`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from queueledger.audit.archive import verify_archive
from queueledger.cli.flags import Switch
from queueledger.cli.progress import progress_bar
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import work
from queueledger.domain.errors import InputError
from queueledger.eventlog.topic import Topic
from queueledger.recovery.rebuild import rebuild as rebuild_ledger
from queueledger.recovery.topic_restore import restore_topic
from queueledger.runtime.store_access import open_stores
from queueledger.runtime.stores import topic_of
from queueledger.settings import Settings


def rebuild(
    *,
    source: Annotated[str | None, Parameter(name="--from")] = None,
    topic: Switch = False,
    force: Switch = False,
    flags: SettingsFlags = None,
) -> None:
    """Derive the ledger again beside the live one, then switch to it. The service may keep running.

    Parameters
    ----------
    source
        `table` (the default) for the database's event table, `kafka`, or an archive's path. The
        last two also restore a lost or damaged database.
    topic
        Write the Kafka topic from the database instead: after its loss, or to move to Kafka.
    force
        Go on although the source and its target are different logs. The events of both are kept.
    """
    settings = settings_from(flags)
    if topic and source:
        raise InputError("--topic writes Kafka from the database, so it takes no --from")
    if topic:
        stopped = "stopped; nothing is lost, but recording waits until this is run again"
        print(work(_restore(settings, force), stopped))
    else:
        print(
            work(_rebuild(settings, source or "table", force), "stopped; the ledger is as it was")
        )


def _topic(settings: Settings) -> Topic:
    if (topic := topic_of(settings)) is None:
        raise InputError("no Kafka is set; give --kafka-bootstrap or QUEUELEDGER_KAFKA_BOOTSTRAP")
    return topic


async def _rebuild(settings: Settings, name: str, force: bool) -> str:
    with progress_bar() as progress:
        source: Topic | Path | None = None
        if name == "kafka":
            source = _topic(settings)
        elif name != "table":
            source = Path(name)
            verify_archive(source, progress=lambda _, *sizes: progress("checking", *sizes))
        async with open_stores(settings, create=source is not None) as stores:
            rebuilt = await rebuild_ledger(stores.database, source, force=force, progress=progress)
    report = f"Rebuilt the ledger from {rebuilt.events:,} events."
    if rebuilt.former_schema:
        report += f" The former log and ledger are in the schema {rebuilt.former_schema}."
    if isinstance(source, Path) and stores.topic:
        report += " If the topic was lost too, now run `queueledger rebuild --topic`."
    return report


async def _restore(settings: Settings, force: bool) -> str:
    topic = _topic(settings)
    with progress_bar() as progress:
        async with open_stores(settings) as stores:
            restored = await restore_topic(
                stores.database, topic, settings.cluster_name, force=force, progress=progress
            )
    if restored.was_whole:
        return f"The topic {topic.name} already holds the whole log."
    return (
        f"Wrote {restored.written:,} events to the topic {topic.name}, of which "
        f"{restored.rescued:,} had reached only the former topic. The ledger is fed from it now."
    )
