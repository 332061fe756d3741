"""The outcome of `audit verify` and `audit replay`: what is wrong, what is covered, what is not."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from queueledger.audit.archive import Header
from queueledger.audit.attestation import Attestation
from queueledger.audit.chain_check import TrustedHead, heads_of
from queueledger.audit.limited_reads import read_small_file
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.signers import Signers, judge_signers
from queueledger.audit.statement_differences import check_copy
from queueledger.audit.trusted_heads import TrustedHeads, parse_head, read_trusted_heads
from queueledger.domain.instants import instant_text
from queueledger.signing.keys import parse_public
from queueledger.store.events import Cut, cut_of
lazy from queueledger.audit.replay import Replayed

_MAX_KEY_BYTES = 2**20


class Evidence(NamedTuple):
    """What the auditor holds, out of the reach of whoever keeps the log."""

    keys: Collection[bytes] = ()
    copies: Sequence[TrustedHeads] = ()
    heads: Sequence[TrustedHead] = ()
    """Those of the copies, and those given alone."""

    @classmethod
    def read(cls, keys: Iterable[Path], copies: Iterable[Path], heads: Iterable[str] = ()) -> Self:
        kept = list(map(read_trusted_heads, copies))
        return cls(
            [key for path in keys for key in _read_keys(path)],
            kept,
            [*(head for copy in kept for head in copy.heads), *map(parse_head, heads)],
        )


def _read_keys(path: Path) -> list[bytes]:
    content = read_small_file(path, _MAX_KEY_BYTES, ", so it is no file of keys")
    # PEM is ASCII, which Windows PowerShell saves as UTF-16.
    return parse_public(content.replace(b"\0", b""), str(path))


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if count := len(self.problems):
            listed = "1 problem is" if count == 1 else f"{count:,} problems are"
            return f"FAIL: {listed} listed above. Nothing in this log is covered."
        covered = "; ".join(self.covered) or "the log agrees with itself, and no more"
        rest = f" Not covered: {'; '.join(self.not_covered)}." if self.not_covered else ""
        return f"PASS: {covered}.{rest}"


def judge_archive(header: Header, logged: LoggedCloses, evidence: Evidence) -> Verdict:
    """Of consecutive archives, `header` is the last one's."""
    attestation, problems = header.attestation, []
    if attestation and not attestation.holds_for(header.created, header.ends, header.scope):
        attestation = None
        problems.append("the archive was changed after the service exported it")
    elif evidence.keys and not attestation:
        problems.append(
            "the service did not sign this export, so closes may have been removed from its end; "
            "export it again through the API, or leave out --key for an archive from before 0.3"
        )
    when = f"the export at {instant_text(header.created)}"
    if header.is_extract:
        when = f"the end of the part that was exported at {instant_text(header.created)}"
    verdict = judge(logged, evidence, cut_of(header.ends), attestation, when)
    verdict.problems += problems
    if header.month and all(close.fact.month != header.month for close in logged.in_order()):
        verdict.problems.append(f"{header.month}: the archive was made for it, but lacks its close")
    if header.is_extract:
        verdict.not_covered.append("the rest of the log, in which a later close may correct these")
    return verdict


def judge_replay(
    header: Header, logged: LoggedCloses, evidence: Evidence, replayed: Replayed
) -> Verdict:
    verdict = judge_archive(header, logged, evidence)
    verdict.problems += (each for each in replayed.problems if each not in verdict.problems)
    for close, cause in replayed.unproved:
        if close.month == header.month:
            verdict.problems.append(f"{close.month} cannot be proved from this archive: {cause}")
        verdict.not_covered.append(f"the amounts of {close.month}, since {cause}")
    proved = [proof.stated.close for proof in replayed.proofs]
    if not verdict.problems:
        # An event of another kind can take a close's UID, and so keep it out of the ledger.
        first = replayed.base.number if replayed.base else 0
        known = [replayed.base, *proved, *(close for close, _ in replayed.unproved)]
        verdict.problems += (
            f"{close.fact.month}: the close is on the log, but another event hides it"
            for close in logged.in_order()
            if close.fact not in known and close.fact.number >= first
        )
    if proved:
        months = ", ".join(close.month for close in proved)
        source = "that snapshot and the events" if replayed.base else "the events"
        verdict.covered.append(f"the amounts of {months} follow from {source}")
    if replayed.snapshots:
        verdict.covered.append(f"so do the snapshots of {', '.join(replayed.snapshots)}")
    unchecked = [each.month for each in proved if each.snapshot]
    unchecked = [month for month in unchecked if month not in replayed.snapshots]
    if unchecked and not replayed.base:
        verdict.not_covered.append(
            f"the content of the snapshots of {', '.join(unchecked)}, "
            "which only the version that took them can check"
        )
    if final := max((close.final_through for close in proved), default=""):
        verdict.not_covered.append(
            f"corrections to the months up to {final}, which were made final"
        )
    return verdict


def judge(
    logged: LoggedCloses,
    evidence: Evidence,
    ends: Cut,
    attestation: Attestation | None,
    when: str,
    whose: str = "your key",
) -> Verdict:
    """For a log whose chain has been found to have the heads of `evidence`."""
    closes = logged.in_order()
    signers = judge_signers(closes, evidence.keys, attestation)
    verdict = Verdict([*logged.problems(), *signers.problems])
    closings = [close.closing() for close in closes]
    for copy in evidence.copies:
        verdict.problems += (f"{copy.name}: {cause}" for cause in check_copy(copy, closings))
    starts = dict.fromkeys(ends, 0) | cut_of(logged.starts)
    _note_signers(verdict, signers, _events(signers.cut, starts), when, whose)
    kept = {}
    signed = {head[:3] for close in closes for head in heads_of(close.fact.cut, "")}
    for head in sorted(evidence.heads):
        if starts.get(head.partition, 0) <= head.sequence <= ends.get(head.partition, 0):
            kept[head.partition] = head.sequence
        elif logged.expiry_key and head[:3] in signed:
            continue  # Its events have expired, but a close that was kept has the same head.
        elif head.sequence and (outside := _outside(head)) not in verdict.problems:
            verdict.problems.append(outside)
    if any(kept.values()):
        verdict.covered.append(f"{_events(kept, starts)} match your copy")
    verdict.covered += (
        f"the statements in {copy.name} are the log's" for copy in evidence.copies if copy.statement
    )
    if not evidence.keys:
        verdict.not_covered.append("who signed the closes, which needs the public key in --key")
    if logged.base:
        _note_base(verdict, logged.base.month, signers, evidence, whose)
    if (key := logged.expiry_key) and evidence.keys:
        event, sequence = logged.expiry_event, logged.expiry_sequence
        if problem := signers.openings.problem(event, key, sequence, evidence.keys):
            verdict.problems.append(problem)
    rest = sum(
        end - max(starts[at], kept.get(at, 0), signers.cut.get(at, 0)) for at, end in ends.items()
    )
    if rest == sum(ends.values()) - sum(starts.values()) and not (logged.base and signers.cut):
        verdict.not_covered.append("any event, since a forger can recompute the chain")
    elif rest:
        others = "later" if kept.keys() >= ends.keys() or signers.cut else "other"
        verdict.not_covered.append(f"the {rest:,} {others} event{'s' * (rest > 1)}")
    return verdict


def _outside(head: TrustedHead) -> str:
    return f"{head.source} rests on another part of the log than this one, so nothing compares"


def _note_base(
    verdict: Verdict, month: str, signers: Signers, evidence: Evidence, whose: str
) -> None:
    if evidence.keys and month not in (*signers.signed, *signers.signed_later):
        verdict.problems.append(
            f"{month}: the log begins with its snapshot, but {whose} did not sign its close"
        )
    verdict.covered.append(f"the log begins with the snapshot that the close of {month} names")
    verdict.not_covered.append(
        f"the events before that snapshot, so its content and the amounts up to {month} rest on "
        + ("that close's signature" if month in signers.signed else "that close alone")
    )


def _note_signers(verdict: Verdict, signers: Signers, events: str, when: str, whose: str) -> None:
    if signers.signed:
        verdict.covered.append(
            f"{whose} signs the statements of {', '.join(signers.signed)}, and {events}"
        )
    if signers.is_complete:
        verdict.covered.append(f"no signed close was missing at {when}")
    else:
        verdict.not_covered.append("whether the latest closes were removed")
    if signers.signed_later:
        verdict.not_covered.append(
            f"changes to {', '.join(signers.signed_later)}, which {whose} did not sign, "
            "before the next close that it did"
        )
    if signers.unproved and signers.is_complete:
        verdict.not_covered.append(f"{', '.join(signers.unproved)}, closed without a signature")


def _events(cut: Mapping[int, int], starts: Cut) -> str:
    if cut.keys() >= starts.keys():
        first, last = sum(starts.values()) + 1, sum(cut.values())
        return f"events {first:,} to {last:,}" if last >= first or first == 1 else "the log's start"
    ranges = (
        f"{starts.get(number, 0) + 1:,} to {last:,} of partition {number}"
        for number, last in cut.items()
    )
    return f"events {' and '.join(ranges)}"
