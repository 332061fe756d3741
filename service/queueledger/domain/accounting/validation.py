"""What a fact's schema cannot say, and its readers rely on.

Neither the collector nor a close writes anything that fails here, but an archive or a topic may
come from anywhere.
"""

from queueledger.domain.accounting.facts import (
    AdjustmentFact,
    BudgetFact,
    CloseFact,
    Fact,
    GpuActivityFact,
    RateCardFact,
    StatementLineFact,
)
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, zone_named
from queueledger.domain.periods import month_window
from queueledger.domain.pricing.money import parse_minor
from queueledger.domain.quantities import check_decimal, parse_quantity

MAX_SPEC_DEPTH = 16

_UTC = zone_named("UTC")


def check_fact(fact: Fact) -> None:
    if isinstance(fact, RateCardFact | BudgetFact | AdjustmentFact):
        _check_depth(fact.spec, MAX_SPEC_DEPTH)
    elif isinstance(fact, CloseFact):
        start, end = month_window(fact.month, _UTC)
        if max(abs(fact.start - start), abs(fact.end - end)) > DAY:
            raise InputError(f"its window is not that of {fact.month} in any time zone")
    elif isinstance(fact, GpuActivityFact):
        _check_activity(fact)


def check_line(line: StatementLineFact, currency: str) -> None:
    month_window(line.month, _UTC)
    parse_minor(line.amount, currency)
    if line.type == "usage" or line.usage:
        for figure in (line.usage, line.estimated, line.imported, line.per_hour):
            check_decimal(figure)
        if not (line.resource and line.basis and line.card and parse_quantity(line.unit)):
            raise InputError("a line of usage lacks its resource, basis, card or unit")


def _check_activity(fact: GpuActivityFact) -> None:
    if fact.start >= fact.end:
        raise InputError("it does not end after it starts")
    for each in fact.accounts:
        if not len(each.jobs) == len(each.workloads) == len(each.sampled) == len(each.used):
            raise InputError("its lists differ in length")
        if any(used > sampled for used, sampled in zip(each.used, each.sampled, strict=True)):
            raise InputError("a job has used more than was sampled")


def _check_depth(value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise InputError(f"its spec is nested more than {MAX_SPEC_DEPTH} deep")
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, room - 1)
