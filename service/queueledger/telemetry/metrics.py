"""Every metric. They are recorded per batch or per request, never per event."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from opentelemetry.metrics import CallbackOptions, Meter, Observation, get_meter

Reading = tuple[float, Mapping[str, str]]
"""A value and its labels."""

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_meter = get_meter("queueledger")

PUBLISHED = _meter.create_counter(
    "queueledger.events.published", description="Events that the log has acknowledged."
)
PROJECTED = _meter.create_counter(
    "queueledger.events.projected", description="Events folded, counting retried batches again."
)
WRITES: Counter[tuple[str, int]] = Counter()
"""By resource and code. It grows with each request, so the SDK reads it only for an export."""
_meter.create_observable_counter(
    "queueledger.kubernetes.writes",
    [
        lambda _options: [
            Observation(count, {"resource": resource, "code": str(code)})
            for (resource, code), count in dict(WRITES).items()
        ]
    ],
    description="Writes to the API server, by resource and code.",
)
BUDGET_ALERTS = _meter.create_counter(
    "queueledger.budget.alerts", description="Budget thresholds that were reached, by threshold."
)
PROJECTION = _meter.create_histogram(
    "queueledger.projection.duration",
    "s",
    "Time to store and fold one batch.",
    explicit_bucket_boundaries_advisory=_SECONDS,
)
ADMISSION = _meter.create_histogram(
    "queueledger.admission.duration",
    "s",
    "Time to answer one admission review.",
    explicit_bucket_boundaries_advisory=_SECONDS,
)


class Gauge:
    """A gauge that is exported only while it has a source, so an ex-leader leaves no stale
    value."""

    def __init__(self, name: str, description: str, unit: str = "") -> None:
        self._declaration = f"queueledger.{name}", unit, description
        self._sources: list[Callable[[], Iterable[Reading]]] = []

    @contextmanager
    def showing(self, source: Callable[[], Iterable[Reading]]) -> Iterator[None]:
        """`source` is called from the exporters' threads."""
        self._sources.append(source)
        try:
            yield
        finally:
            self._sources.remove(source)

    def readings(self) -> list[Reading]:
        return [each for source in tuple(self._sources) for each in source()]

    def register(self, meter: Meter) -> None:
        name, unit, description = self._declaration
        meter.create_observable_gauge(name, [self._observe], unit, description)

    def _observe(self, _options: CallbackOptions) -> list[Observation]:
        return [Observation(*each) for each in self.readings()]


WORKING = Gauge("part.working", "1 while a part of this process works, 0 while it does not.")
LEADING = Gauge("leading", "1 while this process holds the role's Lease.")
CONSUMER_LAG = Gauge("consumer.lag", "Offsets of a partition that are yet to be projected.")
WATERMARK_LAG = Gauge("watermark.lag", "How far the ledger is behind an active cluster.", "s")
GAPS = Gauge("gaps", "Gaps in a cluster's record that ended in the last day.")
UNKNOWN_LOSSES = Gauge("gaps.loss_unknown", "Those in which pods or jobs may have gone unseen.")
QUARANTINED = Gauge("events.quarantined", "Events that could not be used, wholly or in part.")
BACKLOG = Gauge("backlog", "Memory taken by the events that wait for the log.", "By")
BACKLOG_EVENTS = Gauge("backlog.events", "Events that the collector has yet to write to the log.")
BACKLOG_USED = Gauge("backlog.used", "The fraction of the backlog's bound; at 1 the watches pause.")
UNENFORCED = Gauge("queues.unenforced", "NamespaceQueues whose limits Volcano does not honour.")
ACTIVITY_UNREAD = Gauge(
    "gpu.activity.unread_hours", "Hours of GPU activity that could not be read."
)
GAUGES = (
    *(WORKING, LEADING, CONSUMER_LAG, WATERMARK_LAG, GAPS, UNKNOWN_LOSSES, QUARANTINED),
    *(BACKLOG, BACKLOG_EVENTS, BACKLOG_USED),
    UNENFORCED,
    ACTIVITY_UNREAD,
)

ALLOCATED = Gauge("queue.allocated", "What a queue's pods hold, in cores, bytes or devices.")
POD_GROUPS = Gauge("queue.podgroups", "A queue's PodGroups, by phase.")
BUDGET_USED = Gauge("budget.used", "The fraction of a Budget that is spent; 1 is 100%.")
BUDGET_FORECAST = Gauge("budget.forecast", "The fraction forecast for the end of the period.")
BUDGET_STATE = Gauge("budget.state", "1 for the state that a Budget is in.")
ALERTS_UNDELIVERED = Gauge("budget.alerts.undelivered", "Alerts that a receiver has yet to get.")
GPU_ACTIVITY = Gauge("gpu.activity", "Allocated GPUs that were used, idle or unknown last hour.")
SHARE_USED = Gauge("queue.share.used", "A queue's recent usage, in cores, bytes or devices.")
SHARE_DESERVED = Gauge("queue.share.deserved", "A queue's share, in cores, bytes or devices.")
SHARE_RATIO = Gauge("queue.share.ratio", "Recent usage over share, for the dominant resource.")
WAIT = Gauge("queue.wait", "How long a queue's recently started jobs had waited.", "s")
LONGEST_WAITING = Gauge("queue.waiting.longest", "The age of the oldest job yet to start.", "s")
SHARE_GAUGES = SHARE_USED, SHARE_DESERVED, SHARE_RATIO, WAIT, LONGEST_WAITING
CAPACITY_FIGURES = {
    "capacity": Gauge("capacity", "What the Nodes have, in cores, bytes or devices."),
    "allocated": Gauge("capacity.allocated", "What pods hold."),
    "idle": Gauge("capacity.idle", "What is free on the Nodes that take pods."),
    "unavailable": Gauge("capacity.unavailable", "What is free on cordoned or not ready Nodes."),
    "overcommitted": Gauge(
        "capacity.overcommitted", "What pods hold beyond their Nodes' capacity."
    ),
}
IDLE_COST = Gauge("capacity.idle.cost", "What an hour of the idle capacity costs.")
CAPACITY_GAUGES = *CAPACITY_FIGURES.values(), IDLE_COST
ENDED_PODS = Gauge("pods.ended", "Pods that ended in the last day, by reason.")
END_REASON_USAGE = Gauge(
    "end_reason.usage", "The last day's usage by how its pods ended, in base units x seconds."
)
TENANT_GAUGES = (
    *(ENDED_PODS, END_REASON_USAGE),
    *CAPACITY_GAUGES,
    *SHARE_GAUGES,
    GPU_ACTIVITY,
    *(ALLOCATED, POD_GROUPS),
    *(BUDGET_USED, BUDGET_FORECAST, BUDGET_STATE, ALERTS_UNDELIVERED),
)
"""These gauges name tenants or are cluster-wide, so they are never served on the API's port."""
