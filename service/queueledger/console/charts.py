"""Figures over time as stacked bar charts. Pygal draws them, and the style sheet colours them."""

import math
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import MAX_PREC, Decimal, localcontext
from itertools import pairwise, zip_longest
from typing import Any
from zoneinfo import ZoneInfo

import pygal
from markupsafe import Markup

from queueledger.console.request_context import Document
from queueledger.domain.instants import DAY, Instant, instant_text, zone_named
from queueledger.domain.periods import Step, boundaries, parse_instant
from queueledger.domain.pricing.budgets import COST
from queueledger.domain.units import Units, units_of

# pygal's hook for map plugins lacks `find_spec`, which breaks tools that walk the import hooks.
sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, pygal.PluginImportFixer)]

NAMED_SERIES = 7

_LONGEST: dict[Step, int] = {"hour": 3 * DAY, "day": 93 * DAY, "week": 550 * DAY}
_TICKS = {"hour": "%H:%M", "day": "%-d %b", "week": "%-d %b", "month": "%b %Y"}
_TITLES = {
    "hour": "%-d %b %H:%M",
    "day": "%a %-d %b %Y",
    "week": "Week from %-d %b %Y",
    "month": "%B %Y",
}


def step_for(start: Instant, end: Instant) -> Step:
    """The smallest time step that leaves the bars wide enough to see."""
    return next((step for step, most in _LONGEST.items() if end - start <= most), "month")


def measured(figures: Document, measure: str, units: Units) -> Decimal:
    if measure == COST:
        return Decimal(figures["cost"] or 0)
    return Decimal(units.hours_of(measure, figures["usage"].get(measure, "0")))


def with_others(named: Document, totals: Document) -> Document:
    """Add a row without a name for what the groups in `named` leave of each step's total."""
    rows: dict[str, list[Document]] = defaultdict(list)
    for row in named["rows"]:
        rows[row["from"]].append(row)
    others = []
    with localcontext(prec=MAX_PREC):
        for total in totals["rows"]:
            own = rows[total["from"]]
            usage = {
                name: Decimal(amount) - sum(Decimal(row["usage"].get(name, 0)) for row in own)
                for name, amount in total["usage"].items()
            }
            cost = Decimal(total["cost"] or 0) - sum(Decimal(row["cost"] or 0) for row in own)
            if left := {name: f"{amount:f}" for name, amount in usage.items() if amount > 0}:
                others.append({**total, named["by"][0]: None, "usage": left, "cost": max(cost, 0)})
    return {**totals, "by": named["by"], "rows": [*named["rows"], *others]}


@dataclass(frozen=True)
class Series:
    name: str | None
    """None for the series that sums all the other groups."""
    colour: str
    values: list[Decimal | None]


class _StackedBar(pygal.StackedBar):  # type: ignore[misc]
    def _tooltip_and_print_values(self, *_: object) -> None:
        """The page has tooltips of its own, and these would take a third of the drawing's time."""


class Bars:
    """A column for each `step` of an API answer's window, with the answer's gaps shaded."""

    def __init__(self, answer: Document, step: Step) -> None:
        self.step = step
        self._zone: ZoneInfo = zone_named(answer["tz"])
        self._cuts = boundaries(*self._span(answer), step, self._zone)
        self.gaps = [self._span(gap) for gap in answer["gaps"]]
        self.columns = [
            {
                "title": self._local(start, _TITLES[step]),
                "from": instant_text(start),
                "to": instant_text(end),
            }
            for start, end in pairwise(self._cuts)
        ]
        self.series: list[Series] = []
        self.unrecorded: list[tuple[Instant, Instant]] = []

    def svg(self, width: int, height: int) -> Markup:
        """Draw the SVG. It holds only numbers and dates; names go in the page's legend, as text."""
        every = math.ceil(len(self.columns) / (width // 80))
        bars = _StackedBar(
            width=width,
            height=height,
            margin=4,
            margin_top=10,
            show_legend=False,
            min_scale=3,
            max_scale=6,
            truncate_label=-1,
            value_formatter=_axis_text,
            disable_xml_declaration=True,
            css=[],
            js=[],
        )
        bars.x_labels = [
            "" if place % every else self._local(start, _TICKS[self.step])
            for place, start in enumerate(self._cuts[:-1])
        ]
        for series in self.series:
            bars.add("", [value and float(value) for value in series.values])
        bars.add_xml_filter(lambda root: self._finish(root, bars.view))
        return Markup(bars.render(is_unicode=True))

    def _finish(self, root: Any, view: Any) -> Any:
        """Drop pygal's inline style and script, shade the gaps, and mark out the columns."""
        graph = root.find("g")
        plot = graph.find("g[@class='plot']")
        root[:], graph[:] = [graph], [plot]
        del root.attrib["id"]

        def band(first: float, last: float, **attributes: str) -> None:
            left, right = (view.x(edge / len(self.columns)) for edge in (first, last))
            box = {"x": f"{left:.1f}", "width": f"{max(right - left, 3):.1f}"}
            plot.append(plot.makeelement("rect", {**box, "height": str(view.height), **attributes}))

        for name, spans in (("unrecorded", self.unrecorded), ("gap", self.gaps)):
            for start, end in spans:
                band(self._place(start), self._place(end), **{"class": name})
        for place in range(len(self.columns)):
            band(place, place + 1, **{"class": "column", "data-column": str(place)})
        return root

    def _place(self, instant: Instant) -> float:
        """The horizontal position of a time, in columns from the left."""
        instant = min(max(instant, self._cuts[0]), self._cuts[-1] - 1)
        place = bisect_right(self._cuts, instant) - 1
        start, end = self._cuts[place : place + 2]
        return place + (instant - start) / (end - start)

    def _span(self, span: Document) -> tuple[Instant, Instant]:
        return parse_instant(span["from"], self._zone), parse_instant(span["to"], self._zone)

    def _local(self, instant: Instant, pattern: str) -> str:
        return datetime.fromtimestamp(instant, self._zone).strftime(pattern)


class Chart(Bars):
    """Chart a usage result that is grouped by `dimension` and `step`.

    `leaders` are the groups that get their own colours, in order.
    """

    def __init__(
        self, usage: Document, dimension: str, step: Step, measure: str, leaders: Sequence[str] = ()
    ) -> None:
        super().__init__(usage, step)
        self.measure, self.dimension = measure, dimension
        self._units = units_of(usage)
        self.series = self._series(usage["rows"], leaders)
        self.colours = {series.name: series.colour for series in self.series}

    def _series(self, rows: list[Document], leaders: Sequence[str]) -> list[Series]:
        places = {column["from"]: place for place, column in enumerate(self.columns)}
        cells = [
            (row[self.dimension], places[row["from"]], measured(row, self.measure, self._units))
            for row in rows
        ]
        totals: dict[str, Decimal] = defaultdict(Decimal)
        for name, _, value in cells:
            totals[name] += value
        ranked = [*leaders, *sorted(totals, key=lambda name: -totals[name])]
        names = [name for name in dict.fromkeys(ranked) if totals[name] and name is not None]
        found: dict[str | None, Series] = {
            name: Series(name, str(colour), [None] * len(places))
            for colour, name in enumerate(names[:NAMED_SERIES])
        }
        others = Series(None, str(NAMED_SERIES), [None] * len(places))
        for name, place, value in cells:
            if value:
                values = (found.get(name) or found.setdefault(None, others)).values
                values[place] = (values[place] or 0) + value
        return list(found.values())


class PartsChart(Bars):
    """Chart the parts of a whole, from an answer that has at most one row for each day.

    `parts` gives a row's hours in the order of the colours. Nothing is known before `since`.
    """

    def __init__(
        self, answer: Document, parts: Callable[[Document], Sequence[Decimal]], since: str | None
    ) -> None:
        super().__init__(answer, "day")
        rows = {row["from"]: row for row in answer["rows"]}
        self.rows = [rows.get(column["from"]) for column in self.columns]
        stacks = [parts(row) if row else () for row in self.rows]
        self.series = [
            Series(None, str(colour), [value or None for value in values])
            for colour, values in enumerate(zip_longest(*stacks))
        ]
        if since and answer["from"] < since:
            self.unrecorded = [self._span({"from": answer["from"], "to": since})]


def _axis_text(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
