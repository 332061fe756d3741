"""A Budget's periods, and who sees what of it."""

import pytest

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.pricing.budgets import (
    BudgetState,
    read_budget,
    state_of,
    summary_for,
    window_at,
)
from tests.support.story import at


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("Day", "2026-03-08T05", "2026-03-09T04"),
        ("Week", "2026-03-02T05", "2026-03-09T04"),
        ("Month", "2026-03-01T05", "2026-04-01T04"),
        ("Quarter", "2026-01-01T05", "2026-04-01T04"),
        ("Year", "2026-01-01T05", "2027-01-01T05"),
    ],
)
def test_periods_follow_the_local_calendar(period, start, end):
    window = window_at(at(8 * 24 + 1), period, zone_named("America/New_York"))
    assert [instant_text(edge)[:13] for edge in window] == [start, end]


@pytest.mark.parametrize(
    "spec",
    [
        {"limits": {"cost": "1"}},
        {"tenant": "a", "limits": {}},
        {"tenant": "a", "limits": {"hours": {"gpu": "5"}}},
        {"tenant": "a", "limits": {"cost": "0"}},
        {"tenant": "a", "limits": {"cost": "1e999999999"}},
    ],
)
def test_a_spec_that_means_nothing_is_refused(spec):
    with pytest.raises(InputError):
        read_budget(spec)


def blocking(generation=1, **spec):
    status = {
        "observedGeneration": 1,
        "state": "Blocking",
        "to": instant_text(at(24)),
        "usedPercent": 120,
        "namespaces": [{"name": "vision", "uid": "uid-1", "tenant": "lab"}],
    }
    return {"metadata": {"name": "b", "generation": generation}, "spec": spec, "status": status}


def test_a_status_lapses_with_its_period_or_an_edit():
    assert state_of(blocking(), at(24) - 1) is BudgetState.BLOCKING
    assert state_of(blocking(), at(24)) is BudgetState.UNKNOWN
    assert state_of(blocking(generation=2), at(0)) is BudgetState.UNKNOWN


def test_a_block_that_had_nothing_to_guard_is_acted_on_but_not_shown():
    budget = blocking(tenant="lab", action="Block")
    budget["status"]["state"] = "Exhausted"
    assert state_of(budget, at(0)) is BudgetState.BLOCKING
    assert summary_for(budget, None, at(0))["state"] == "Exhausted"


def test_a_tenant_sees_the_figures_of_its_own_budgets_only():
    lab, heir = TenantScope("test", "uid-1", "lab"), TenantScope("test", "uid-1", "heir")
    for spec in ({"tenant": "lab"}, {"queue": "vision/train"}):
        assert summary_for(blocking(**spec), [lab], at(0))["usedPercent"] == 120
        assert summary_for(blocking(**spec), [heir], at(0)) is None
    shared = blocking(queue="research")
    assert summary_for(shared, [lab], at(0)).keys() == {"name", "queue", "state", "to"}
    assert summary_for(shared, [heir], at(0)) is None
    assert summary_for(shared, None, at(0))["usedPercent"] == 120
