"""Rows that would bill something twice, or the wrong tenant."""

from collections import defaultdict
from collections.abc import Sequence

from queueledger.billing.importing.cells import Repeats, quoted
from queueledger.billing.importing.problems import MAX_PROBLEMS, Problems
from queueledger.domain.accounting.facts import ExpiryFact, ImportFact
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import Instant, instant_text
from queueledger.store.completeness import ReportedGap
from queueledger.store.import_staging import Staging

_OWN_NAME = "if they are different work, give each a name or a Job ID of its own"


async def settle_repeats(staging: Staging, repeats: Repeats | None, rows: int) -> int:
    """Returns how many of the `rows` are different."""
    if repeats == "count":
        await staging.number_rows()
    distinct = await staging.drop_repeats()
    if repeats is None and distinct < rows:
        problems = Problems()
        for line, name, first in await staging.lookalikes(MAX_PROBLEMS):
            problems.add(
                line,
                None,
                f"{quoted(name)} equals line {first}, so it may be another task or a copy; add a "
                "Job ID column, or say which with --repeats count or skip",
            )
        problems.check()
    await staging.forget_repeats()
    return distinct


async def check_not_final(staging: Staging, expiry: ExpiryFact | None) -> None:
    """The rows that were imported for that time are gone, so a repeat could not be told."""
    problems = Problems()
    if expiry:
        for line in await staging.starting_before(expiry.end, MAX_PROBLEMS):
            problems.add(
                line,
                "start",
                f"it is before {instant_text(expiry.end)}, and the months up to {expiry.month} "
                "have expired and are final; bill it with an Adjustment",
            )
    problems.check()


async def check_conflicts(
    staging: Staging, cluster: str, recording_since: Instant, gaps: Sequence[ReportedGap]
) -> None:
    """Drop the rows that are in the ledger already, and raise if any other conflicts with it."""
    await staging.drop_present(cluster)
    problems = Problems()
    for line, name, fact, stored in await staging.changed(cluster, MAX_PROBLEMS):
        problems.add(line, *_difference(name, fact, stored))
    problems.check()

    for line, name, (end, start, source) in await staging.overlaps(cluster, MAX_PROBLEMS):
        problems.add(line, "start", _overlap(name, start, end, source))
    problems.check()

    recorded = await staging.already_recorded(cluster, recording_since, gaps, MAX_PROBLEMS)
    for line, namespace in recorded:
        problems.add(
            line,
            "end",
            f'"{namespace}" has been recorded since {instant_text(recording_since)}, so this would '
            "be billed twice; after that time, only rows within a gap can be imported",
        )

    tenants = defaultdict(set)
    for line, stored in await staging.namespaces_without_tenant(cluster):
        tenants[line].add(stored.tenancies[0][1].tenant)
    for line, names in tenants.items():
        if len(names) > 1:
            owners = " and ".join(map(quoted, sorted(names)))
            problems.add(
                line,
                "tenant",
                f"namespaces of this name have belonged to {owners}; name the tenant",
            )
    problems.check()


def _difference(name: str, new: ImportFact, record: Record) -> tuple[str, str]:
    assert isinstance(record.fact, ImportFact)
    billed = record.holdings[0].account.tenant if record.holdings else record.fact.tenant
    before, now = _values(record.fact, billed), _values(new, new.tenant or billed)
    column = next((key for key in before | now if before.get(key) != now.get(key)), "tenant")
    return column, (
        f"{quoted(name)} was imported with this start and {quoted(before.get(column, ''))} here, "
        f"not {quoted(now.get(column, ''))}; to change it, void that import first"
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
            f"{instant_text(end)}, which this overlaps; check --tz, or void that import; "
            f"{_OWN_NAME}"
        )
    return (
        f"{quoted(name)} was recorded in the cluster from {instant_text(start)}, "
        "so this would be billed twice; remove the row"
    )
