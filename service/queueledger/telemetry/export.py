"""Telemetry export: always at `/metrics`, and over OTLP if the OTEL_* variables are set."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from threading import Thread
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider, ObservableGauge
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from prometheus_client import REGISTRY, CollectorRegistry
lazy from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
lazy from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
lazy from opentelemetry.sdk.trace import TracerProvider
lazy from opentelemetry.sdk.trace.export import BatchSpanProcessor
lazy from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from queueledger.telemetry.metrics import GAUGES, TENANT_GAUGES

TENANT_REGISTRY = CollectorRegistry()
"""Metrics that name tenants. The API's port serves only the default registry."""

MAX_SERIES = 200_000
_FLUSH_SECONDS = 3


@contextmanager
def exporting(attributes: Mapping[str, str], trace_ratio: float) -> Iterator[None]:
    """Export traces and metrics. Enter this context only once in a process."""
    identity = {
        "service.name": "queueledger",
        "service.version": version("queueledger"),
        "service.instance.id": f"{socket.gethostname()}:{os.getpid()}",
    }
    resource = Resource.create({**identity, **attributes}).merge(OTELResourceDetector().detect())
    general, tenants = _meters(resource, REGISTRY), _meters(resource, TENANT_REGISTRY)
    metrics.set_meter_provider(general)
    for provider, gauges in ((general, GAUGES), (tenants, TENANT_GAUGES)):
        for gauge in gauges:
            gauge.register(provider.get_meter("queueledger"))
    shutdowns = [Thread(target=each.shutdown, daemon=True) for each in (general, tenants)]
    if _has_receiver("TRACES"):
        shutdowns.append(Thread(target=_start_tracing(resource, trace_ratio).shutdown, daemon=True))
    try:
        yield
    finally:
        # A receiver that is down must not hold up the exit.
        for thread in shutdowns:
            thread.start()
        for thread in shutdowns:
            thread.join(_FLUSH_SECONDS / len(shutdowns))


def _has_receiver(signal: str) -> bool:
    names = "OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"
    return any(map(os.getenv, names)) and os.getenv(f"OTEL_{signal}_EXPORTER") != "none"


def _meters(resource: Resource, registry: CollectorRegistry) -> MeterProvider:
    limits: dict[Any, int] = {ObservableGauge: MAX_SERIES}
    readers: list[MetricReader] = [
        PrometheusMetricReader(
            disable_target_info=registry is not REGISTRY,
            scope_info_enabled=False,
            registry=registry,
            cardinality_limits=limits,
        )
    ]
    if _has_receiver("METRICS"):
        readers.append(
            PeriodicExportingMetricReader(OTLPMetricExporter(), cardinality_limits=limits)
        )
    return MeterProvider(readers, resource, shutdown_on_exit=False)


def _start_tracing(resource: Resource, ratio: float) -> TracerProvider:
    provider = TracerProvider(ParentBasedTraceIdRatio(ratio), resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return provider
