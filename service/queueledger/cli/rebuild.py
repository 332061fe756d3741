"""`queueledger rebuild`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from queueledger.audit.archive import verify_archive
from queueledger.cli.flags import Switch
from queueledger.cli.progress import progress_bar
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import run_on_stores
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
    """Recompute the ledger in new tables, then switch to them. The service can keep running.

    Parameters
    ----------
    source
        Where to read the events: `table` (the database's event table, the default), `kafka`, or the
        path of an archive. The last two also restore a lost or damaged database.
    topic
        Rewrite the Kafka topic from the database instead. Use this if the topic was lost, or to
        move to Kafka.
    force
        Continue even if the source and the target hold different logs. The events of both are kept.
    """
    settings = settings_from(flags)
    if topic and source:
        raise InputError("--topic always reads from the database; leave out --from")
    if topic:
        stopped = (
            "interrupted; no events are lost, but recording is paused until you run this command "
            "again"
        )
        print(run_on_stores(_restore(settings, force), stopped))
    else:
        print(
            run_on_stores(
                _rebuild(settings, source or "table", force),
                "interrupted; the ledger was not changed",
            )
        )


def _topic(settings: Settings) -> Topic:
    if (topic := topic_of(settings)) is None:
        raise InputError(
            "Kafka is not configured; give --kafka-bootstrap or QUEUELEDGER_KAFKA_BOOTSTRAP"
        )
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
            rebuilt = await rebuild_ledger(
                stores.database,
                source,
                force=force,
                archive_dir=settings.archive_dir,
                progress=progress,
            )
    report = f"Rebuilt the ledger from {rebuilt.events:,} events."
    if rebuilt.former_schema:
        report += f" The previous log and ledger are in the schema {rebuilt.former_schema}."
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
        return f'The topic "{topic.name}" already holds the whole log; nothing was written.'
    return (
        f'Wrote {restored.written:,} events to the topic "{topic.name}", of which '
        f"{restored.rescued:,} were only in the previous topic. The ledger now reads from this "
        "topic."
    )
