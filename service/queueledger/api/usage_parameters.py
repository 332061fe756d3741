"""From a request's parameters to a ledger query that covers only what the caller may see."""

import sys
import time
from collections import defaultdict
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from queueledger.api.authorization import Caller
from queueledger.api.backend import Backend
from queueledger.api.known_at import snapshot_known_at
from queueledger.api.streaming import JsonObject, csv_response
from queueledger.billing.spool import Spool
from queueledger.billing.statements import closes
from queueledger.domain.accounting.end_reasons import SHOWN_REASONS
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.csv_output import csv_lines
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text, zone_named
from queueledger.domain.periods import Step, boundaries, window
from queueledger.domain.pricing.rate_cards import PricingError
from queueledger.domain.queues.references import MIRROR_PREFIXES, NAMESPACE_PREFIX, QueueRef
from queueledger.domain.usage_table import Document
from queueledger.store.completeness import (
    gap_fields,
    gaps_within,
    least_watermark,
    quarantined_count,
    watermarks,
)
from queueledger.store.database import Connection
from queueledger.store.queue_parents import ClusterTrees, load_trees, namespace_queue_refs
from queueledger.store.recording_start import recording_since
from queueledger.store.usage_queries import LABEL_PREFIX, POD_LABEL, UsageQuery

DIMENSIONS = (
    *("cluster", "tenant", "namespace", "queue", "workload", "job", "pod", "node_class"),
    *("user", "end_reason"),
)
NAMESPACED = ("workload", "job", "pod")
"""The dimensions whose names are unique only within a namespace."""
DEFAULT_PAGE = 10_000
MAX_PAGE = 100_000
MAX_DIMENSIONS = 16

Name = Annotated[str, Field(max_length=400, pattern=r"^[^\x00]*$")]
Names = Annotated[list[Name], Field(max_length=1000)]


class WindowParameters(BaseModel):
    """A misspelt filter is refused, since ignoring it would give the wrong figures."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    start: Name | None = Field(None, alias="from")
    """An ISO 8601 date or time. Default: the start of the month."""
    to: Name | None = None
    """The end, which is not included. Default: now."""
    month: Name | None = None
    """Such as 2026-03, instead of from and to. Default: this month."""
    tz: Name | None = None
    """The IANA zone of months, steps and times without an offset. Default: the service's."""
    known_at: Name | None = Field(None, alias="known-at")
    """Answer from only what had been recorded by this time."""
    cluster: Names = []
    node_class: Names = Field([], alias="node-class")
    output: Literal["json", "csv"] = "json"
    """CSV is in hours, as the command's `-o csv` prints it."""
    limit: int | None = Field(None, ge=1, le=MAX_PAGE)
    """Rows on a page. Default: 10,000 in JSON, and every row in CSV."""
    page: str | None = Field(None, pattern=r"^[0-9]{1,12}-[0-9]{1,9}$")
    """The `next_page` of the page before."""


class UsageParameters(WindowParameters):
    tenant: Names = []
    namespace: Names = []
    queue: Names = []
    """Such as research, vision/team, nq.vision.team or, with a namespace, namespace/team."""
    workload: Names = []
    """A top-level owner, as Kind/name."""
    job: Names = []
    pod: Names = []
    user: Names = []
    """Who submitted the workload, or (unknown)."""
    end_reason: Names = Field([], alias="end-reason")
    """How the pod ended, such as reclaimed or (running)."""
    label: Names = []
    """As key=value."""
    pod_label: Names = Field([], alias="pod-label")
    """The same, with the pod's value where its Namespace has the label too."""
    subtree: bool = False
    """Count the queues below a queue as part of it."""

    def filters(self) -> dict[str, list[str]]:
        found = defaultdict(list, {n: getattr(self, n) for n in DIMENSIONS if getattr(self, n)})
        for reason in self.end_reason:
            if reason not in SHOWN_REASONS:
                raise InputError(f"end-reason: {reason!r} is not one of {', '.join(SHOWN_REASONS)}")
        for prefix, labels in ((LABEL_PREFIX, self.label), (POD_LABEL, self.pod_label)):
            for label in labels:
                key, equals, value = label.partition("=")
                if not (key and equals):
                    raise InputError(f"{prefix} {label!r} is not key=value")
                found[prefix + key].append(value)
        return dict(found)


def dimensions(by: Sequence[str]) -> list[str]:
    names = []
    for given in (part.strip() for each in by for part in each.split(",")):
        name = given if ":" in given else given.replace("-", "_")
        kind, _, key = name.partition(":")
        if name not in DIMENSIONS and not (key and f"{kind}:" in (LABEL_PREFIX, POD_LABEL)):
            known = ", ".join(DIMENSIONS).replace("_", "-")
            raise InputError(f"by: {given!r} is not one of {known}, label:<key>, pod-label:<key>")
        names.append(name)
    if len(names) > MAX_DIMENSIONS:
        raise InputError(f"by: more than {MAX_DIMENSIONS} dimensions")
    if "namespace" not in names and (named := [name for name in names if name in NAMESPACED]):
        names.insert(names.index(named[0]), "namespace")
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class QueryContext:
    ledger: Connection
    query: UsageQuery
    """It stops at the watermark, and covers only what the caller may see."""
    through: Instant
    trees: ClusterTrees | None
    head: dict[str, Any]
    """The fields that every response begins with."""
    page: slice
    as_csv: bool

    def answer[T](
        self,
        fields: Mapping[str, object],
        rows: Iterable[T],
        show: Callable[[T], object],
        sheet: Callable[[Document], Iterator[list[object]]],
        totals: Callable[[], Mapping[str, object]] = dict,
        row_count: int | None = None,
        *,
        is_short: bool = False,
    ) -> Response:
        """The page's part of `rows`. `totals` is called once all of them have been read.

        `row_count` is needed only if `rows` leaves out some that come after the page. An answer
        that `is_short` is not worth handing to a thread.
        """
        count = 0

        def shown() -> Iterator[object]:
            nonlocal count
            for count, row in enumerate(rows, 1):
                if self.page.start < count <= self.page.stop:
                    yield show(row)

        def paging() -> dict[str, object]:
            total = row_count or count
            following = f"{self.through}-{self.page.stop}" if self.page.stop < total else None
            return {"row_count": total, "next_page": following}

        def lines() -> Iterator[str]:
            # The columns depend on the totals, which are known only after the last row.
            with Spool[object]() as spool:
                spool.extend(shown())
                cells = sheet({**self.head, **fields, "rows": spool, **totals(), **paging()})
                yield from csv_lines(next(cells), cells)

        if self.as_csv:
            return csv_response(lines())
        if is_short:
            page = {**self.head, **fields, "rows": list(shown()), **totals(), **paging()}
            return Response(msgspec.json.encode(page), media_type="application/json")
        return JsonObject(self.head, fields, {"rows": shown()}, totals, paging).response()


@asynccontextmanager
async def query_context(
    backend: Backend,
    caller: Caller,
    selection: UsageParameters,
    basis: Basis,
    by: Sequence[str] = (),
    step: Step | None = None,
) -> AsyncIterator[QueryContext]:
    zone = zone_named(selection.tz or backend.settings.timezone)
    # Later pages keep to the first one's watermark, so that their rows do not shift.
    pinned, offset = map(int, (selection.page or "0-0").split("-"))
    now = int(time.time())
    start, end = window(
        selection.start, selection.to, selection.month, zone, min(pinned or now, now)
    )
    filters = selection.filters()
    for key in (name.partition(":")[2] for name in (*by, *filters) if ":" in name):
        if key not in backend.settings.labels:
            recorded = ", ".join(backend.settings.labels) or "none"
            raise InputError(
                f"the label {key!r} is not recorded; QUEUELEDGER_LABELS has {recorded}"
            )
    visible = await backend.access.visible(caller, selection.namespace)
    scopes = None if visible is None else list(visible.values())
    clusters = selection.cluster if visible is None else [backend.settings.cluster_name]

    async with snapshot_known_at(backend, caller, selection.known_at, zone) as (ledger, known):
        marks = await watermarks(ledger)
        watermark = least_watermark(marks, clusters)
        through = min(watermark or 0, pinned or watermark or 0)
        cuts = boundaries(start, min(end, through), step, zone)
        if selection.queue:
            filters["queue"] = await _ledger_names(ledger, selection, visible)
        trees = await load_trees(ledger, visible) if selection.subtree else None
        subtrees = trees.subtrees(filters.get("queue", ())) if trees else ()
        query = UsageQuery(cuts, by, {**filters, "basis": [basis]}, scopes, subtrees=subtrees)
        since = await recording_since(ledger, clusters, marks)
        closed = [each for each in await closes(ledger) if each.start < end and start < each.end]
        head = {
            "from": instant_text(start),
            "to": instant_text(end),
            "tz": zone.key,
            **known,
            "complete_through": None if watermark is None else instant_text(through),
            "recording_since": None if since is None else instant_text(since),
            "closed_months": sorted(close.month for close in closed),
            **gap_fields(await gaps_within(ledger, start, end, clusters, [basis])),
            "quarantined": await quarantined_count(ledger) if visible is None else None,
        }
        try:
            as_csv = selection.output == "csv"
            limit = selection.limit or (sys.maxsize if as_csv else DEFAULT_PAGE)
            page = slice(offset, offset + limit)
            yield QueryContext(ledger, query, through, trees, head, page, as_csv)
        except PricingError as error:
            # The cause may name other tenants' queues.
            cause = error if visible is None else "the RateCards conflict; tell an administrator"
            raise PricingError(f"{cause}. Use --no-cost for usage alone") from None


async def _ledger_names(
    ledger: Connection, selection: UsageParameters, visible: Collection[str] | None
) -> list[str]:
    """The selected queues as the ledger spells them."""
    names_a_mirror = any(text.startswith(MIRROR_PREFIXES) for text in selection.queue)
    known = await namespace_queue_refs(ledger, visible) if names_a_mirror else ()
    namespaces = selection.namespace or [""]
    names = {
        str(QueueRef.from_user(text, namespace, known))
        for text in selection.queue
        for namespace in (namespaces if text.startswith(NAMESPACE_PREFIX) else [""])
    }
    # A workload that names another namespace's mirror is recorded under the name that it gave.
    return sorted(names.union(selection.queue))
