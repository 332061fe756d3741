"""What the fold does with a row that is withdrawn."""

import pytest
from msgspec.structs import replace

from queueledger.domain.accounting.attribution import Attribution
from queueledger.domain.accounting.events import read_event
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.accounting.fold import Fold
from tests.support.objects import GPU
from tests.support.story import Story, at


@pytest.mark.parametrize(
    ("order", "holdings"), [([0], 1), ([0, 1], 0), ([0, 1, 0], 0), ([0, 1, 1], 0), ([1, 0], 0)]
)
def test_a_voided_row_holds_nothing_however_its_events_are_repeated(order, holdings):
    story, row = Story(), ImportFact("default", at(0), at(1), {GPU: "8"})
    story.see(at(2), "vision", "job", row)
    story.see(at(3), "vision", "job", replace(row, voided_by="pat"), removed=True)
    fold = Fold((), {})
    for number in order:
        assert fold.apply(read_event(story.messages[number].payload)) is None
    [record] = fold.records.values()
    assert len(Attribution([]).holdings_of(record)) == holdings
