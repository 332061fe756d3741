"""A stand-in for the DCGM exporter, with the names and labels of the real one.

Its samples carry timestamps from a clock of its own, so Prometheus scrapes hours in seconds.
"""

import time
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.gpu_activity.prometheus import PrometheusClient
from tests.support.waiting import eventually

INTERVAL = 30
_OWN = {"namespace": "gpu-operator", "pod": "dcgm-exporter-x7k2p"}
SCRAPERS = {
    "honoring": {"honor_labels": True, "labels": _OWN},
    "relabelling": {"honor_labels": False, "labels": _OWN},
    "namespace-only": {"honor_labels": False, "labels": {"namespace": "gpu-operator"}},
    "minutely": {"honor_labels": False, "labels": {}, "interval": 60},
}


@dataclass
class Device:
    metric: str
    uuid: str
    value: Callable[[int], object]
    """At an instant; None if it has no series then."""
    scrapers: tuple[str, ...]
    labels: dict[str, str] = field(default_factory=dict)

    def line(self, instant):
        labels = {"gpu": "0", "UUID": self.uuid, "modelName": "NVIDIA H100", **self.labels}
        pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
        value = self.value(instant)
        return "" if value is None else f"{self.metric}{{{pairs}}} {value} {instant * 1000}\n"


class Exporter:
    def __init__(self, devices):
        self.devices, self.port, self._span = devices, free_port(), (0, 0)

    def scrape_configs(self):
        return [
            {
                "job_name": name,
                "metrics_path": f"/{name}",
                "scrape_interval": "1s",
                "honor_labels": scraper["honor_labels"],
                "static_configs": [
                    {"targets": [f"{LOOPBACK}:{self.port}"], "labels": scraper["labels"]}
                ],
            }
            for name, scraper in SCRAPERS.items()
        ]

    async def run(self, start, end, prometheus):
        """Serve the samples of [start, end) until each scraper has stored them."""
        self._span, since = (start, end), time.time() + 0.1

        async def stored():
            query = f"up == 1 and timestamp(up) > {since}"
            return len(await client.query(query, int(time.time()) + 1))

        async with PrometheusClient.open(prometheus.url) as client:
            await eventually(stored, len(SCRAPERS))
        self._span = 0, 0

    async def _scrape(self, request):
        name, (start, end) = request.match_info["scraper"], self._span
        # The scrapers are out of step with each other and with the hour.
        first = start + 7 * (list(SCRAPERS).index(name) + 1)
        instants = range(first, end, SCRAPERS[name].get("interval", INTERVAL))
        own = [device for device in self.devices if name in device.scrapers]
        return web.Response(text="".join(device.line(at) for at in instants for device in own))

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_get("/{scraper}", self._scrape)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, self.port).start()
            yield self
        finally:
            await runner.cleanup()
