"""Why a pod ended. It describes the pod's holdings, and never moves their start or end."""

from enum import StrEnum

from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.accounting.holdings import UNKNOWN
from queueledger.domain.accounting.records import Record


class EndReason(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    PREEMPTED = "preempted"
    RECLAIMED = "reclaimed"
    EVICTED = "evicted"
    NODE_LOST = "node-lost"
    DELETED = "deleted"


EVICTIONS = EndReason.PREEMPTED, EndReason.RECLAIMED, EndReason.EVICTED, EndReason.NODE_LOST
"""The pods that end so are lost work."""

# What answers show where no reason is recorded.
RUNNING = "(running)"
IMPORTED = "(imported)"
NO_POD = "(none)"
SHOWN_REASONS = (*EndReason, RUNNING, IMPORTED, UNKNOWN, NO_POD)


def observe_end_reason(record: Record, fact: PodFact, was_over: bool) -> None:
    """The first reason stays: a deleted pod goes on to fail, and a completed one is deleted."""
    if record.end_reason:
        return
    # The kubelet soon overwrites Volcano's note of a reclaim. What is left says "preempted".
    if not (record.disruption and fact.disruption == EndReason.PREEMPTED):
        record.disruption = fact.disruption
    reason = fact.end_reason
    if reason and reason == fact.disruption:
        reason = record.disruption
    elif not reason and record.removed is not None:
        reason = record.disruption  # It was about to be evicted when a gap began.
    elif reason == EndReason.DELETED and was_over:
        reason = ""  # It had ended by itself, before reasons were recorded.
    if reason:
        record.end_reason, record.disruption = reason, ""
