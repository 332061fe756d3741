"""The drawing, from an answer written by hand."""

from decimal import Decimal
from xml.etree import ElementTree

import pytest

from queueledger.console.charts import COST, Chart, with_others
from queueledger.console.template_filters import figure

MARKUP = "<script>"


def answer(rows, gaps=()):
    """Three days in New York, of which the second has 23 hours."""
    window = {"from": "2026-03-07T05:00:00Z", "to": "2026-03-10T04:00:00Z"}
    return {**window, "tz": "America/New_York", "gaps": list(gaps), "rows": rows}


def row(tenant, cost):
    return {"from": "2026-03-09T04:00:00Z", "tenant": tenant, "cost": cost}


def test_a_gap_is_shaded_where_it_was():
    gap = {"from": "2026-03-08T16:30:00Z", "to": "2026-04-01T00:00:00Z"}
    svg = Chart(answer([row(MARKUP, "5")], [gap]), "tenant", "day", COST).svg(900, 300)
    assert not any(word in svg for word in ("script", "style"))
    root = ElementTree.fromstring(svg)
    shade, _, second, third = (
        (float(each.get("x")), float(each.get("width")))
        for name in ("gap", "column")
        for each in root.iterfind(f".//*[@class='{name}']")
    )
    assert shade[0] == pytest.approx(second[0] + second[1] / 2, abs=0.2)
    assert sum(shade) == pytest.approx(sum(third), abs=0.2)


def test_the_tenants_beyond_the_colours_are_summed_exactly():
    rows = [row(f"big-{n}", "100") for n in range(7)] + [row(f"{n}", "0.10") for n in range(193)]
    *named, others = Chart(answer(rows), "tenant", "day", COST).series
    assert [series.name for series in named] == [f"big-{n}" for n in range(7)]
    assert (others.name, others.values) == (None, [None, None, Decimal("19.30")])


def test_the_others_are_what_the_named_groups_leave_of_each_total():
    def day(start, cost, amount, **name):
        return {"from": start, "cost": cost, "usage": {"cpu": amount}, **name}

    first, last, vast = "2026-03-07T05:00:00Z", "2026-03-09T04:00:00Z", "1" + "0" * 30
    named = [day(first, "1.00", f"{vast}.5", queue="a"), day(last, "2.00", vast, queue="a")]
    totals = [day(first, "1.01", f"{vast}.5"), day(last, "2.25", f"{vast[:-4]}7200")]
    steps = with_others({**answer(named), "by": ["queue"]}, answer(totals))
    for measure, left in (COST, "0.25"), ("cpu", "2"):
        own, others = Chart(steps, "queue", "day", measure).series
        assert (own.name, others.name, others.values) == ("a", None, [None, None, Decimal(left)])


def test_money_keeps_every_digit():
    assert figure("-123456789012345678901234567890.10") == (
        "-123,456,789,012,345,678,901,234,567,890.10"
    )
