"""The short form of the fault run, and proof that its checker can fail."""

import pytest

from queueledger.settings import Role
from tests.faults.running import Plan, Run
from tests.faults.truth import Change, Held, Holder, Row, compare

# Those that wait out one of Kafka's or PostgreSQL's timeouts are left to the long form.
SHORT = [
    "kill-collector",
    "pause-collector",
    "pause-projector",
    "kill-reconciler",
    "pause-admission",
    "restart-kubernetes",
    "restart-postgres",
    "compact-etcd",
]


async def test_the_ledger_and_the_tree_survive_overlapping_faults(tmp_path):
    plan = Plan(1, [SHORT], tuple(map(str, Role)), pauses=(3,), spacing_seconds=0.75)
    report = await Run(plan, tmp_path).run()
    assert report["checked_faults"] == len(SHORT)
    assert report["holder_seconds"]["right"] + report["holder_seconds"]["right in a gap"] > 50
    assert report["tree_states"] > 5


KEY = "allocated", "vision", "job"
HELD = Held("default", 2)


def departures(*charges, gaps=(), exact=False, observed=False):
    """Of a ledger from a pod that held two GPUs from 100 to 120."""
    holder = Holder([Change(HELD, 100, 100, False), Change(None, 120, 120, observed)], exact)
    return "".join(compare({KEY: holder}, [Row(KEY, *c) for c in charges], gaps, 200)[0])


@pytest.mark.parametrize(
    ("charges", "options", "verdict"),
    [
        ([(100, 121, HELD)], {}, "overcharged"),
        ([(100, 121, HELD)], {"gaps": [(90, 130)]}, "overcharged"),
        ([(100, 130, HELD)], {"observed": True}, "overcharged"),
        ([(100, 120, Held("default", 4))], {}, "overcharged"),
        ([(100, 120, Held("other", 2))], {}, "overcharged"),
        ([(100, 120, HELD), (119, 120, HELD)], {}, "charged twice"),
        ([(101, 120, HELD)], {}, "undercharged"),
        ([(100, 110, HELD)], {"gaps": [(111, 130)]}, "undercharged"),
        ([], {"gaps": [(90, 130)], "exact": True}, "undercharged"),
    ],
)
def test_the_checker_catches_one_wrong_second(charges, options, verdict):
    assert verdict in departures(*charges, **options)


def test_the_checker_allows_what_is_promised():
    assert not departures((100, 120, HELD))
    assert not departures((100, 110, HELD), gaps=[(110, 130)])
    assert not departures((100, 122, HELD), observed=True)
