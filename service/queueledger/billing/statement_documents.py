"""Statements as JSON, CSV, FOCUS and printable HTML."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from queueledger.billing import focus
from queueledger.billing.statements import Closing
from queueledger.domain.accounting.facts import CloseFact, StatementLineFact
from queueledger.domain.csv_output import csv_lines
from queueledger.domain.gap_notes import loss_column, loss_note
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.share_notes import gap_effect, share_title, share_working
from queueledger.domain.usage_table import change_text
from queueledger.store.completeness import ReportedGap, gap_fields

_TEMPLATES = Environment(
    loader=PackageLoader("queueledger.billing"), autoescape=True, undefined=StrictUndefined
)

_PLACE = ("cluster", "namespace", "queue", "node_class", "basis", "resource")
_HOURS = ("usage", "estimated", "imported")
_TERMS = ("card", "per_hour", "unit", "adjustment", "author", "reason")
_SHARE = {
    **{"shared_cost": "cost", "shared_name": "name", "shared_by": "by"},
    **{name: name for name in ("pool", "weight", "total_weight", "weight_unit")},
}
"""The fields of a `Share`, by CSV column."""


def close_document(close: CloseFact) -> dict[str, Any]:
    return {
        "month": close.month,
        "from": instant_text(close.start),
        "to": instant_text(close.end),
        "tz": close.zone,
        "currency": close.currency,
        "closed_at": instant_text(close.closed) if close.id else None,
        "closed_by": close.author if close.id else None,
        **_since_rules_2(close, issuer=close.issuer or None),
    }


def _since_rules_2[V](close: CloseFact, **fields: V) -> dict[str, V]:
    """Left out for an older close, whose documents must stay as they were sent."""
    return fields if close.billing_rules > 1 else {}


def document(closing: Closing, *, lines: bool = True, overall: bool = False) -> dict[str, Any]:
    """Only an `overall` document, which no tenant receives, has the count of quarantined events."""
    close = closing.close
    statements = [
        {
            "tenant": statement.tenant,
            "reference": closing.reference(statement),
            **_since_rules_2(close, cost_center=statement.cost_center or None),
            "total": closing.total(statement.lines),
            "lines": list(map(line_document, statement.lines)) if lines else None,
        }
        for statement in closing.statements
    ]
    return {
        **close_document(close),
        **_gap_fields(close),
        "quarantined": close.quarantined if overall else None,
        "cut": list(map(msgspec.structs.asdict, close.cut)),
        "total": closing.total(),
        **_byte_resources(closing),
        **_has_shares(closing),
        "statements": statements,
    }


def _gap_fields(close: CloseFact) -> dict[str, Any]:
    """An older close does not say whether its loss is unknown, and must stay as it was sent."""
    unknown = close.unknown_losses
    gaps = [ReportedGap(*gap, gap in (unknown or ())) for gap in close.gaps]
    return gap_fields(gaps, with_loss=unknown is not None)


def _has_shares(closing: Closing) -> dict[str, bool]:
    """Left out if false, since the documents of older closes must stay as they were sent."""
    return {"has_shares": True} if closing.has_shares else {}


def _byte_resources(closing: Closing) -> dict[str, list[str]]:
    """Left out for a close by version 0.1, whose document must stay as it was sent."""
    if closing.close.byte_resources is None:
        return {}
    lines = [line for statement in closing.statements for line in statement.lines]
    named = {line.resource for line in lines}
    named.update(change.resource for line in lines for change in line.changes)
    return {"byte_resources": closing.units.bytes_among(named)}


def line_document(line: StatementLineFact) -> dict[str, Any]:
    fields = msgspec.structs.asdict(line)
    fields["changes"] = list(map(msgspec.structs.asdict, line.changes))
    if line.share:
        share = msgspec.structs.asdict(line.share)
        fields["share"] = {name: value for name, value in share.items() if value}
    times = {"from": instant_text(fields.pop("start")), "to": instant_text(fields.pop("end"))}
    return {**times, **{name: value for name, value in fields.items() if value}}


def as_csv(closing: Closing) -> Iterator[str]:
    header = ["statement", "tenant", "type", "month", "from", "to", *_PLACE]
    header += ["hours", "estimated_hours", "imported_hours", "hours_unit"]
    hours_of, hours_unit = closing.units.hours_of, closing.units.hours_unit
    loss = loss_column(_gap_fields(closing.close))
    share = _SHARE if closing.has_shares else {}

    def parties(cost_center: str = "") -> dict[str, str]:
        return _since_rules_2(closing.close, issuer=closing.close.issuer, cost_center=cost_center)

    rows = (
        [
            *(closing.reference(statement), statement.tenant, line.type, line.month),
            *(instant_text(line.start), instant_text(line.end)),
            *(getattr(line, name) for name in _PLACE),
            *(line.usage and hours_of(line.resource, getattr(line, name), 6) for name in _HOURS),
            line.usage and hours_unit(line.resource),
            *(getattr(line, name) for name in _TERMS),
            *(line.amount, closing.close.currency),
            *parties(statement.cost_center).values(),
            *(getattr(line.share, name) if line.share else "" for name in share.values()),
            *loss.values(),
        ]
        for statement in closing.statements
        for line in statement.lines
    )
    return csv_lines([*header, *_TERMS, "amount", "currency", *parties(), *share, *loss], rows)


def as_focus(closing: Closing) -> Iterator[str]:
    return csv_lines(focus.columns(closing), focus.focus_rows(closing))


def as_html(closing: Closing) -> Iterator[str]:
    zone = zone_named(closing.close.zone)
    return _TEMPLATES.get_template("statement.html").generate(
        closing=closing,
        close=closing.close,
        loss_note=loss_note(_gap_fields(closing.close)["gaps"]),
        change_text=lambda change: change_text(msgspec.structs.asdict(change), closing.units),
        share_title=lambda share: share_title(msgspec.structs.asdict(share)),
        share_working=lambda share: share_working(msgspec.structs.asdict(share)),
        gap_effect=gap_effect(_has_shares(closing)),
        hours_of=closing.units.hours_of,
        hours_unit=closing.units.hours_unit,
        local=lambda instant: f"{datetime.fromtimestamp(instant, zone):%Y-%m-%d %H:%M}",
    )
