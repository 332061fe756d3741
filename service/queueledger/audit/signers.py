"""Which closes of a log the trusted keys cover, and whether the last of them is still there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from queueledger.audit.attestation import Attestation
from queueledger.audit.logged_closes import LoggedClose
from queueledger.billing.statements import PARTITION
from queueledger.signing.covered_openings import CoveredOpenings
from queueledger.signing.keys import key_id
from queueledger.store.events import Cut

_NEWER_KEY = "If the service has a new key, get it from an administrator and give it too"


@dataclass
class Signers:
    signed: list[str] = field(default_factory=list)
    """The months that the service is shown to have signed."""
    signed_later: list[str] = field(default_factory=list)
    """Those that are covered only as they stood when a later close was signed."""
    unproved: list[str] = field(default_factory=list)
    cut: Cut = field(default_factory=dict)
    """The events that the signatures cover."""
    openings: CoveredOpenings = field(default_factory=CoveredOpenings)
    is_complete: bool = False
    """Whether no signed close can have been removed from the log's end."""
    problems: list[str] = field(default_factory=list)


def judge_signers(
    closes: Sequence[LoggedClose], keys: Collection[bytes], attestation: Attestation | None
) -> Signers:
    """With no `keys`, nothing is covered, but the log can still contradict its attestation."""
    found = Signers()
    latest = attestation.latest if attestation else None
    if latest and not any(close.receipt == latest for close in closes):
        is_there = any(close.fact.month == latest.month for close in closes)
        change = "changed, signed again or stripped of its signature" if is_there else "removed"
        found.problems.append(f"{latest.month}: the close that the service made was {change}")
    if not keys:
        found.unproved = [close.fact.month for close in closes]
        return found
    found.is_complete = attestation is not None and attestation.key in keys
    if attestation and not found.is_complete:
        found.problems.append(
            f"the log's end is attested by the key {key_id(attestation.key)}, which is not among "
            f"yours. {_NEWER_KEY}"
        )
    for close in reversed(closes):
        month, is_attested = close.fact.month, found.is_complete and close.receipt == latest
        if close.key and (close.key in keys or is_attested):
            found.signed.insert(0, month)
            for point in close.fact.cut:
                found.cut[point.partition] = max(point.sequence, found.cut.get(point.partition, 0))
                if point.partition == PARTITION:
                    found.openings.add_close(close.opening, point.sequence)
        elif close.sequence <= found.cut.get(PARTITION, 0):
            found.signed_later.insert(0, month)
        elif close.key:
            found.problems.append(
                f"{month}: it is signed with the key {key_id(close.key)}, which is not among "
                "the trusted keys"
            )
        elif found.is_complete and (latest is None or is_attested or found.unproved):
            found.unproved.insert(0, month)
        else:
            found.problems.append(
                f"{month}: it has no signature, and nothing shows that it was closed before the "
                "service began to sign"
            )
    return found
