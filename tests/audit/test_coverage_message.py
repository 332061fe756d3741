"""What `audit verify` says about the part of a log that an auditor's copy covers."""

from types import SimpleNamespace

import pytest

from queueledger.audit.chain_check import TrustedHead
from queueledger.cli.audit import _coverage


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({0: 4000, 1: 957}, "PASS: events 1 to 4,957 match your copy."),
        (
            {0: 3990, 1: 955},
            "PASS: events 1 to 4,945 match your copy. The 12 later events are not covered by it.",
        ),
        (
            {1: 957},
            "PASS: events 1 to 957 of partition 1 match your copy. "
            "The 4,000 other events are not covered by it.",
        ),
        ({0: 0, 1: 0}, "Your copy covers no events. The 4,957 later events are not covered by it."),
    ],
)
def test_the_message_says_what_is_not_covered(saved, message):
    heads = [TrustedHead(partition, last, b"", "copy") for partition, last in saved.items()]
    ends = {0: SimpleNamespace(sequence=4000), 1: SimpleNamespace(sequence=957)}
    assert _coverage(heads, ends) == message
