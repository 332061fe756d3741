"""Recording activity without a Prometheus."""

from contextlib import asynccontextmanager

from aiohttp import web

from queueledger.domain.activity.hourly_sums import HourlySums, PodSamples
from queueledger.domain.instants import HOUR
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.gpu_activity.publisher import publish
from queueledger.store.activity_queries import gpu_holdings


async def record(ledger, cluster, start, activity, covered=8 * HOUR):
    """`activity` is by namespace and pod. `covered` is each pod's device-seconds with samples."""
    async with ledger.database.snapshot() as connection:
        holdings = await gpu_holdings(connection, cluster, start, start + HOUR)
    sums = HourlySums(start, start + HOUR)
    samples = {pod: PodSamples(covered, value) for pod, value in activity.items()}
    sums.add(holdings, samples, start, start + HOUR)
    await publish(ledger.database, ledger.log, cluster, sums)
    return sums


class Answers:
    """A server with Prometheus's API, for the failures that a real one does not have on demand."""

    def __init__(self):
        self.requests, self.activity, self.failure = [], {}, lambda instant: None

    async def respond(self, request):
        form = await request.post()
        self.requests.append((request.headers.get("Authorization"), form["query"]))
        if (failure := self.failure(int(form["time"]))) is not None:
            return failure
        result = [
            {"metric": {"owner_namespace": ns, "owner_pod": pod, "figure": name}, "value": [0, n]}
            for (ns, pod), value in self.activity.items()
            for name, n in (("sum", str(10 * value)), ("count", "10"))
        ]
        return web.json_response({"status": "success", "data": {"result": result}})

    @asynccontextmanager
    async def serving(self, tls=None):
        app, port = web.Application(), free_port()
        app.router.add_post("/prefix/api/v1/query", self.respond)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start()
            self.url = f"http{'s' if tls else ''}://{LOOPBACK}:{port}/prefix"
            yield self
        finally:
            await runner.cleanup()
