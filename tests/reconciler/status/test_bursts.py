"""How many status writes a stream of changes causes, on a simulated clock."""

import pytest

from queueledger.reconciler.status.pacing import Pacing


def writes_for(rate, seconds, is_paused=lambda now: False):
    """The times of the writes for one namespace that changes `rate` times a second."""
    pacing, written, is_due = Pacing(), [], False
    for tick in range(1000 * (seconds + 1)):
        now = tick / 1000
        if now < seconds and tick % (1000 // rate) == 0 and not is_paused(now):
            pacing.changed(now)
            is_due = True
        if is_due and not pacing.delay("team", now):
            pacing.wrote("team", now)
            written.append(now)
            is_due = False
    return written


def test_at_an_ordinary_rate_every_change_is_written_at_once():
    assert writes_for(50, 10) == [number / 50 for number in range(500)]


@pytest.mark.parametrize("rate", [200, 1000])
def test_a_burst_gets_a_write_every_two_seconds_and_the_last_soon_after_its_end(rate):
    written = writes_for(rate, 10)
    assert len([each for each in written if each > 1]) <= 6
    assert 10 <= written[-1] <= 10.05


def test_pauses_within_a_burst_cost_no_further_writes():
    written = writes_for(1000, 10, is_paused=lambda now: now % 0.1 > 0.06)
    assert len([each for each in written if each > 1]) <= 6
    assert 9.95 <= written[-1] < 10.4


def test_a_burst_that_slows_for_a_moment_is_still_a_burst():
    def is_slowed(now):
        return now % 2 > 1.6 and round(1000 * now) % 50 != 0

    written = writes_for(200, 10, is_paused=is_slowed)
    assert len([each for each in written if each > 1]) <= 6


def test_an_ordinary_rate_after_a_burst_is_soon_written_at_once_again():
    written = writes_for(200, 10, is_paused=lambda now: now > 3 and round(1000 * now) % 20 != 0)
    assert [each for each in written if each >= 5] == [number / 50 for number in range(250, 500)]
