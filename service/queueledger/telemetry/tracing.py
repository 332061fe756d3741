"""Tracing a change from the collector's watch to the status write.

A trace is sampled once, for a whole batch of the collector's. Later batches mix several traces,
so each continues the first and links to the rest. Work that no sampled trace reaches has no span.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

MAX_LINKS = 64

tracer = trace.get_tracer("queueledger")
_propagator = TraceContextTextMapPropagator()


def is_tracing() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def traceparent_of(span: Span | None = None) -> str:
    """The W3C header of a span, by default the current one. Empty unless it is sampled."""
    span = span or trace.get_current_span()
    carrier: dict[str, str] = {}
    if span.get_span_context().trace_flags.sampled:
        _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def resumed(traceparent: str) -> AbstractContextManager[object]:
    """Make a span from another process the current span."""
    return trace.use_span(_span_of(traceparent)) if traceparent else nullcontext()


def continued(
    name: str, traceparents: Iterable[str], **attributes: str | int
) -> AbstractContextManager[object]:
    """Start a span that continues these traces. They are read only if traces are exported."""
    if not is_tracing():
        return nullcontext()
    distinct = islice(filter(None, dict.fromkeys(traceparents)), MAX_LINKS + 1)
    causes = [span for span in map(_span_of, distinct) if span.get_span_context().is_valid]
    if not causes:
        return nullcontext()
    return tracer.start_as_current_span(
        name,
        trace.set_span_in_context(causes[0]),
        attributes={f"queueledger.{key}": value for key, value in attributes.items()},
        links=[Link(cause.get_span_context()) for cause in causes[1:]],
    )


def _span_of(traceparent: str) -> Span:
    return trace.get_current_span(_propagator.extract({"traceparent": traceparent}, Context()))


class BatchTrace:
    """The root span of the batch being gathered, from its first change until it is complete."""

    def __init__(self) -> None:
        self.traceparent: str | None = None
        """The batch's traceparent: None until the batch begins, and empty if it is not sampled."""
        self._span: Span = trace.INVALID_SPAN

    def begin(self, cluster: str, subject: str) -> None:
        attributes = {"queueledger.cluster": cluster, "queueledger.first_object": subject}
        self._span = tracer.start_span("watch", Context(), attributes=attributes)
        self.traceparent = traceparent_of(self._span)

    def end(self) -> str:
        """End the batch, and return its traceparent."""
        self._span.end()
        ended, self.traceparent, self._span = self.traceparent or "", None, trace.INVALID_SPAN
        return ended


class PendingTraces:
    """By key of a work queue, the sampled traces that its next pass continues."""

    def __init__(self) -> None:
        self._causes: dict[str, list[str]] = {}

    def note(self, key: str) -> None:
        if (cause := traceparent_of()) and len(self._causes.get(key, ())) < MAX_LINKS:
            self._causes.setdefault(key, []).append(cause)

    def take(self, key: str) -> list[str]:
        return self._causes.pop(key, [])
