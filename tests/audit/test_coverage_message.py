"""What `audit verify` says about the part of a log that an auditor's copy covers."""

import pytest

from queueledger.audit.chain_check import TrustedHead
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.verdict import Evidence, judge


@pytest.mark.parametrize(
    ("saved", "covered", "not_covered"),
    [
        ({0: 4000, 1: 957}, ["events 1 to 4,957 match your copy"], []),
        ({0: 3990, 1: 955}, ["events 1 to 4,945 match your copy"], ["the 12 later events"]),
        ({1: 957}, ["events 1 to 957 of partition 1 match your copy"], ["the 4,000 other events"]),
        ({0: 0, 1: 0}, [], ["any event, since a forger can recompute the chain"]),
    ],
)
def test_the_message_says_what_is_not_covered(saved, covered, not_covered):
    heads = [TrustedHead(partition, last, b"", "copy") for partition, last in saved.items()]
    with LoggedCloses.open() as logged:
        verdict = judge(logged, Evidence(heads=heads), {0: 4000, 1: 957}, None, "now")
    of_events = [each for each in verdict.not_covered if "event" in each]
    assert (verdict.covered, of_events) == (covered, not_covered)
