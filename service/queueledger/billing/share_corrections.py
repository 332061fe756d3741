"""Correcting a closed month's shared costs: a line for each share that has changed.

A share changes with what others did, so its correction gives the former working and names no cause.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import asdict, replace

from queueledger.billing.close_sharing import Bill
from queueledger.billing.correction_causes import correction_of
from queueledger.domain.accounting.facts import StatementLineFact
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.money import minor_text, parse_minor
from queueledger.domain.share_notes import share_working


class _Key(NamedTuple):
    tenant: str
    cluster: str
    start: Instant
    end: Instant
    cost: str
    name: str

    @classmethod
    def of(cls, tenant: str, line: StatementLineFact) -> _Key:
        assert line.share is not None
        return cls(tenant, line.cluster, line.start, line.end, line.share.cost, line.share.name)


class BilledShares:
    """The shares of one month, as the closes so far have billed them."""

    def __init__(self) -> None:
        self._amounts: Counter[_Key] = Counter()
        self._latest: dict[_Key, StatementLineFact] = {}

    def add(self, tenant: str, line: StatementLineFact, currency: str) -> None:
        key = _Key.of(tenant, line)
        self._amounts[key] += parse_minor(line.amount, currency)
        self._latest[key] = line

    def corrections(self, now: Bill, currency: str) -> list[tuple[str, StatementLineFact]]:
        """Each with its tenant. `now` is the month by today's ledger."""
        lines = {_Key.of(tenant, line): line for tenant, own in now.shares.items() for line in own}
        pools = {_Key.of("", line): line for line in now.pools}
        found = []
        for key in sorted({*lines, *self._latest}):
            former, paid = self._latest.get(key), self._amounts[key]
            line = lines.get(key) or pools.get(key._replace(tenant=""))
            line = line or _no_longer_shared(self._latest[key], currency)
            if (due := parse_minor(line.amount, currency)) == paid:
                continue
            before = "it was not billed before"
            if former and former.share and paid:
                before = f"it was {share_working(asdict(former.share))}"
            amount, sums = correction_of(due, paid, currency)
            reason = "; ".join(filter(None, (line.reason, before, sums)))
            found.append(
                (key.tenant, replace(line, type="correction", amount=amount, reason=reason))
            )
        return found


def _no_longer_shared(former: StatementLineFact, currency: str) -> StatementLineFact:
    assert former.share is not None
    nothing = minor_text(0, currency)
    share = replace(former.share, pool=nothing, weight="0", total_weight="0")
    return replace(former, amount=nothing, share=share, reason="")
