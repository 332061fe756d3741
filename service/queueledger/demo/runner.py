"""The demo's steps, from starting the servers to printing the guide."""

import time
from collections.abc import Awaitable
from itertools import batched
from pathlib import Path

from pydantic import SecretStr

from queueledger.demo import playback, scenario
from queueledger.demo.guide import guide, write_example
from queueledger.demo.installation import env_file, installed, until
from queueledger.demo.past_events import PastEvents
from queueledger.demo.scenario import DemoJob, Tenant
from queueledger.demo.service import DemoService
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.instants import DAY, Instant, instant_text, moment_of
from queueledger.kube.client import CLUSTER_ERRORS
from queueledger.kube.resources import NAMESPACES, NODES
from queueledger.runtime.stores import Stores
from queueledger.sandbox.sandbox import CLUSTER_NAME, Sandbox
from queueledger.settings import Settings
from queueledger.supervision import describe, together

_FLAGS = "demo-flags"
_PLAYING = "demo-playing"
_STARTED = "demo-started"
_GENERATED = "demo-generated"
_TABLE_DAYS = 30
_BATCH_EVENTS = 5000


class _Finished(Exception):
    """Raised when the demo is done, to cancel the tasks that monitor the servers."""


async def run_demo(directory: Path, size: int, *, kafka: bool, stay: bool) -> None:
    """Run the demo. With `stay`, keep submitting jobs until cancelled."""
    _claim(directory, f"--tenants {size}{' --kafka' * kafka}")
    tenants = scenario.tenants_of(size)
    box = Sandbox(directory, kafka=kafka, durable=False)
    _say(f"Starting etcd, kube-apiserver{', Kafka' * kafka} and PostgreSQL in {box.directory}")
    async with box, installed(box) as variables:
        variables["QUEUELEDGER_REFRESH_SECONDS"] = "30"
        now = _first_start(directory)
        jobs = [] if (directory / _GENERATED).exists() else list(scenario.history(tenants, now))
        if jobs:
            await _record_past(box, tenants, jobs, now)
        _say("Starting queueledger")
        async with DemoService(box.directory, variables) as service:

            async def work() -> None:
                if jobs:
                    await _generate(box, tenants, jobs, now)
                    (directory / _GENERATED).touch()
                await box.start_stand_ins()
                await _show_usage(service)
                await close_past_months(service)
                if not stay:
                    raise _Finished
                write_example(box.directory, tenants[0])
                with env_file(box.env_file, variables) as path:
                    print(f"\n{guide(path, tenants[0], int(time.time()))}")
                    print(f"Open the console, signed in:\n\n  {await service.console_link()}\n")
                    print("Jobs keep arriving. Ctrl-C stops everything.", flush=True)
                    await playback.keep_arriving(box.cluster, tenants)

            try:
                await together(work(), _raise(box.failure()), _raise(service.exited()))
            except _Finished:
                return
            except CLUSTER_ERRORS as error:
                raise QueueledgerError(f"the demo stopped: {describe(error)}") from error


def _claim(directory: Path, flags: str) -> None:
    """Accept only an empty folder, or one that holds a demo with the same flags."""
    marker = directory / _FLAGS
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(directory.iterdir()):
            marker.write_text(flags)
        made = marker.read_text(errors="replace") if marker.exists() else None
    except OSError as error:
        raise InputError(f"cannot use the folder {directory}: {error.strerror}") from error
    if made is None:
        raise InputError(
            f'"{directory}" contains files that are not from a demo; choose an empty folder'
        )
    if made != flags:
        raise InputError(
            f'"{directory}" holds a demo that was started with `{made}`; use the same flags, or '
            "choose an empty folder"
        )


def _first_start(directory: Path) -> Instant:
    """A run that resumes must have the same past."""
    marker = directory / _STARTED
    if not marker.exists():
        marker.touch()
    return int(marker.stat().st_mtime)


async def _record_past(
    box: Sandbox, tenants: list[Tenant], jobs: list[DemoJob], now: Instant
) -> None:
    """Before the service starts, since the ledger keeps only the first start of capacity."""
    _say(f"Recording {scenario.DAYS} days of Nodes and {len(jobs):,} jobs")
    # Not read from the environment, which may describe a real cluster.
    settings = Settings.model_construct(
        cluster_name=CLUSTER_NAME,
        database_url=SecretStr(box.postgres.url),
        kafka_bootstrap=box.kafka.bootstrap if box.kafka else None,
    )
    async with Stores.open(settings) as stores:
        await together(stores.prepare(), playback.create_lasting(box.cluster, tenants))
        past = PastEvents(
            settings, await box.cluster.list(NAMESPACES), await box.cluster.list(NODES)
        )
        for batch in batched(past.messages(tenants, jobs, now), _BATCH_EVENTS, strict=False):
            await stores.log.append(batch)


async def _generate(box: Sandbox, tenants: list[Tenant], jobs: list[DemoJob], now: Instant) -> None:
    """Create the queues and the present jobs. An interrupted run can resume until the first job."""
    if (box.directory / _PLAYING).exists():
        # Generating the jobs again would fail on those that exist.
        raise InputError(
            f'the demo in "{box.directory}" was interrupted while generating its jobs; delete the '
            "folder and start again"
        )
    _say(f"Creating the queues of {len(tenants)} tenant{'s' * (len(tenants) > 1)}")
    await playback.create_queues(box.cluster, tenants, now)
    _say("Submitting the jobs that run or wait now")
    (box.directory / _PLAYING).touch()
    await playback.play(box.cluster, (job for job in jobs if not job.end))
    await playback.play(box.cluster, scenario.waiting(tenants))


async def _show_usage(service: DemoService) -> None:
    now = int(time.time())

    async def complete() -> bool:
        status = await service.ask("/api/v1/status") or {}
        return (status.get("complete_through") or "") > instant_text(now)

    _say("Waiting for the ledger")
    await until(complete, f"the ledger to catch up; see {service.log}", pause=0.3)
    since = f"--from={moment_of(now - _TABLE_DAYS * DAY):%Y-%m-%d}"
    print(f"\n$ queueledger usage {since}")
    await service.command("usage", since)


async def close_past_months(service: DemoService) -> None:
    """Oldest first, since a close skips no month. In a reused folder they may be closed."""
    usage = await service.ask("/api/v1/usage?from=2020-01-01&step=month&by=cluster&cost=false")
    last = scenario.last_month(int(time.time()))
    used = {row["from"][:7] for row in usage["rows"]} if usage else set()
    for month in sorted(month for month in {*used, last} if month <= last):
        if await service.ask(f"/api/v1/closes?month={month}", "POST"):
            print(f"\nClosed {month}.")


async def _raise(failure: Awaitable[Exception]) -> None:
    raise await failure


def _say(step: str) -> None:
    print(f"{step} ...", flush=True)
