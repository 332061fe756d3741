"""The Namespace labels on a statement: each line's tags, and the tenant's cost centre."""

from collections import defaultdict
from collections.abc import Sequence

from queueledger.domain.accounting.facts import CloseFact, StatementFact, Texts
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import Instant


def label_statements(
    statements: Sequence[StatementFact], close: CloseFact, namespaces: Sequence[Record]
) -> None:
    """`namespaces` are oldest first."""
    history: dict[tuple[str, str, str], list[tuple[Instant, Texts]]] = defaultdict(list)
    present = defaultdict(set)
    for record in namespaces:
        for at, tenancy in record.tenancies:
            place = tenancy.tenant, record.cluster, record.name
            history[place].append((max(at, record.created), tenancy.labels))
        if record.removed is None and record.tenancies:
            tenant = record.tenancies[-1][1].tenant
            present[tenant].add((tenant, record.cluster, record.name))
    labels = {place: _as_of(timeline, close.end) for place, timeline in history.items()}
    for statement in statements:
        used = set()
        for line in statement.lines:
            if line.type == "usage":
                used.add(place := (statement.tenant, line.cluster, line.namespace))
                line.tags = labels.get(place, {})
        places = used or present[statement.tenant]
        centers = {labels.get(place, {}).get(close.cost_center_label, "") for place in places}
        statement.cost_center = ", ".join(sorted(centers - {""}))


def _as_of(timeline: Sequence[tuple[Instant, Texts]], end: Instant) -> Texts:
    """A label that was missing at the month's end can still be added while the draft is read."""
    at_end = next((labels for at, labels in reversed(timeline) if at < end), {})
    return dict(sorted((timeline[-1][1] | at_end).items()))
