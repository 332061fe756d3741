"""The JSON of the answers about imports."""

from dataclasses import asdict
from typing import Any

from queueledger.billing.importing.catalog import Import
from queueledger.billing.importing.importer import ImportResult
from queueledger.domain.instants import instant_text
from queueledger.domain.quantities import decimal_texts


def result_document(result: ImportResult) -> dict[str, Any]:
    totals, has_rows = result.totals, result.counts.new > 0
    cost, by_tenant = totals.cost_texts()
    return {
        "id": result.id,
        **asdict(result.counts),
        "from": instant_text(totals.start) if has_rows else None,
        "to": instant_text(totals.end) if has_rows else None,
        "usage": decimal_texts(totals.usage),
        "unpriced": decimal_texts(totals.unpriced),
        "currency": totals.currency if cost else None,
        "cost": cost,
        "cost_by_tenant": by_tenant,
        "warnings": result.warnings,
        "byte_resources": result.byte_resources,
        "ignored_columns": result.ignored_columns,
    }


def listed_import(found: Import) -> dict[str, Any]:
    group, void = found.group, found.void
    return {
        "id": found.id,
        "cluster": group.source.cluster,
        "imported_at": instant_text(group.source.first),
        "author": group.source.author,
        "file": found.file or None,
        "rows": group.rows,
        "from": instant_text(group.start),
        "to": instant_text(group.end),
        "usage": decimal_texts(group.usage),
        "state": found.state,
        "voided_at": found.voided and instant_text(found.voided),
        "voided_by": void and void.author,
        "reason": void and void.reason,
    }
