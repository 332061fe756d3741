"""One pod's time on a node, and how that ended, as `history`, `why` and `usage --pods` show it."""

import re
from dataclasses import dataclass

from queueledger.domain.accounting.end_reasons import IMPORTED, RUNNING, EndReason
from queueledger.domain.accounting.facts import ImportFact, PodFact
from queueledger.domain.accounting.holdings import UNKNOWN
from queueledger.domain.accounting.pod_lifecycle import pod_interval
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import FOREVER, Instant, instant_text
from queueledger.domain.units import duration_text

_VERBS = {
    EndReason.NODE_LOST: "lost its node",
    UNKNOWN: "ended for an unknown reason",
    IMPORTED: "imported, and ended",
}


@dataclass(frozen=True)
class PodRun:
    pod: str
    uid: str
    user: str
    started: str
    """When it was bound to a node."""
    ended: str | None
    """Null while it runs, or is still stopping."""
    estimated: bool
    """Whether its end was lost in a gap, so that `ended` is the earliest that it can have been."""
    seconds: int
    """How long it ran, or has run so far."""
    end_reason: str
    summary: str
    """Such as "reclaimed at 2026-03-01T09:30:59Z, after running 59 s"."""


def run_of(record: Record, now: Instant) -> PodRun | None:
    """None unless the record is of a pod that was bound, or of an imported row."""
    if not record.levels:
        return None
    if isinstance(record.fact, ImportFact):
        start, end, estimated, reason = record.fact.start, record.fact.end, False, IMPORTED
    elif isinstance(record.fact, PodFact):
        start, end, estimated = pod_interval(record)
        reason = RUNNING if end == FOREVER else record.end_reason or UNKNOWN
    else:
        return None
    is_over = end <= max(now, record.seen)
    seconds = max((end if is_over else now) - start, 0)
    verb, length = _VERBS.get(reason, reason), _length(seconds)
    if is_over:
        when = f"{'at or after' if estimated else 'at'} {instant_text(end)}"
        summary = f"{verb} {when}, after running {'at least ' * estimated}{length}"
    elif reason in (RUNNING, UNKNOWN, IMPORTED):
        summary = f"still running, for {length} so far"
    else:
        summary = f"{verb} and still stopping, after running {length}"
    return PodRun(
        pod=record.name,
        uid=record.uid,
        user=record.user or UNKNOWN,
        started=instant_text(start),
        ended=instant_text(end) if is_over else None,
        estimated=estimated,
        seconds=seconds,
        end_reason=reason,
        summary=summary,
    )


def _length(seconds: int) -> str:
    return re.sub(r"(?<=\d)(?=\D)", " ", duration_text(seconds, " ")).replace("m", "min")
