"""Comparing statements line by line: a kept copy with the log's, or the log's with a replay's."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import msgspec

from queueledger.audit.trusted_heads import TrustedHeads
from queueledger.billing import statement_documents
from queueledger.billing.statements import Closing

Document = dict[str, Any]
"""A month's statements, as `queueledger statement -o json` prints them."""

_MAX_DIFFERENCES = 20


def check_copy(copy: TrustedHeads, closings: Iterable[Closing]) -> list[str]:
    """How a statement that someone was sent differs from the log's. It may be one tenant's."""
    if copy.statement is None:
        return []
    for close, statements in closings:
        if close.month == copy.month:
            own = Closing(close, [each for each in statements if copy.covers(each.tenant)])
            try:
                true = msgspec.to_builtins(statement_documents.document(own))
            except (ValueError, OverflowError) as error:
                return [f"the log's statement cannot be read: {error}"]
            # A tenant is told only of its own cluster's gaps.
            partial = () if copy.is_whole else ("gaps", "loss_unknown")
            gaps = {name: true[name] for name in partial if name in true}
            return differences(copy.statement | gaps, true)
    return [f"the log has no close of {copy.month}; it was removed, or the archive is older"]


def differences(stated: Document, expected: Document) -> list[str]:
    found = list(_differences(stated, expected))
    more = len(found) - _MAX_DIFFERENCES
    return found[:_MAX_DIFFERENCES] + [f"and {more} more differences"] * (more > 0)


def _differences(stated: Document, expected: Document) -> Iterator[str]:
    yield from _unequal("", stated, expected, "statements")
    left, right = ({s["tenant"]: s for s in each["statements"]} for each in (stated, expected))
    for tenant in sorted(left.keys() | right.keys()):
        first, second = left.get(tenant, {}), right.get(tenant, {})
        yield from _unequal(f"{tenant}: ", first, second, "lines")
        pairs = zip_longest(first.get("lines") or (), second.get("lines") or ())
        for number, (line, expected_line) in enumerate(pairs, 1):
            yield from _unequal(f"{tenant}, line {number}: ", line or {}, expected_line or {}, None)


def _unequal(where: str, stated: Document, expected: Document, but: str | None) -> Iterator[str]:
    parts = [
        f"{name} is {stated.get(name)}, but the log gives {expected.get(name)}"
        for name in {**stated, **expected}
        if name != but and stated.get(name) != expected.get(name)
    ]
    if parts:
        yield where + "; ".join(parts)
