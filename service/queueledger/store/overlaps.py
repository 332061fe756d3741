"""Finding the holdings that overlap a window, at a cost that does not grow with the ledger's age.

A holding of span class c is shorter than 4**c seconds, so each class is one range of starts.
"""

from sqlalchemy import BigInteger, FromClause, and_, literal, or_, select, true

from queueledger.domain.accounting.holdings import SPAN_CLASSES
from queueledger.domain.instants import Instant
from queueledger.store.tables import holdings, rows_of, with_details


def overlapping(start: Instant, end: Instant) -> FromClause:
    """The holdings that overlap [start, end), joined to their accounts and sets.

    PostgreSQL can look these up account by account.
    """
    reach = [(span, _earliest(span, start), start, end) for span in SPAN_CLASSES]
    spans = rows_of("spans", ("span", "earliest", "first", "last"), reach, BigInteger())
    # If it saw the window's bounds, the planner would read all that has ended since.
    first, last = spans.c["first", "last"]
    return with_details(
        spans.join(
            holdings,
            and_(
                holdings.c.span == spans.c.span,
                holdings.c.start_at >= spans.c.earliest,
                holdings.c.start_at < last,
                holdings.c.end_at > first,
            ),
        )
    )


def all_overlapping(start: Instant, end: Instant) -> FromClause:
    """The same, for a query that reads those of most accounts.

    The planner can size these ranges, and so reads each page once and no other month's.
    """
    is_earlier = holdings.c.start_at < end
    ranges = (
        and_(holdings.c.span == span, holdings.c.start_at >= _earliest(span, start), is_earlier)
        for span in SPAN_CLASSES
    )
    # The sum keeps it from the index of ends, which would lead to all that has ended since.
    is_later = holdings.c.end_at + literal(0) > literal(start, BigInteger)
    one_row = select(true()).subquery()  # Only a join can carry a condition.
    return with_details(one_row.join(holdings, and_(or_(*ranges), is_later)))


def _earliest(span: int, start: Instant) -> Instant:
    return max(start - (1 << 2 * span), 0)
