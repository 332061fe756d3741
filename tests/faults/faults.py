"""The faults. Each undoes its own damage as far as a machine would, and leaves the rest."""

import asyncio
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import httpx
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from queueledger.embedded.process import Process
from queueledger.eventlog.topic import DEADLINE_SECONDS, KEEP_FOR_EVER
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES, POD_GROUPS, PODS
from queueledger.sandbox.crds import VOLCANO_CRDS
from queueledger.sandbox.initial_objects import install_crds
from queueledger.settings import Role
from tests.faults.workload import insist
from tests.support.heavy_queries import ask_in_parallel
from tests.support.invented_names import create_padded_pods, move_padded_pods
from tests.support.service import PROGRAM
from tests.support.waiting import eventually

PADDED = "padded"
"""The namespace of the pods with invented resource names. They hold no GPU."""
IMPORTED_ROWS = 8000
"""As many as leave room on the small disk that another fault fills."""


class Fault(NamedTuple):
    component: str
    """Faults of one component take turns, and those of different ones overlap."""
    share: int
    """How often it is drawn, out of the sum of all shares."""
    inject: Callable


@contextmanager
def paused(process):
    def send(number):
        with suppress(ProcessLookupError):
            if process.running:
                os.kill(process.pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


async def _copy(source, target):
    """With owners, which PostgreSQL checks."""
    shutil.rmtree(target, ignore_errors=True)
    await Process("cp", ["cp", "-a", source, target], None).run()


async def _victim(run, rng, role):
    """The leader, if the role has one, and never a process that has yet to begin its work."""
    chosen = rng.choice(run.rig.of(role))
    while not await (replica := run.rig.leaders.get(role, chosen)).answers("/healthz"):
        await asyncio.sleep(1)
    return replica.process


async def kill(role, run, rng):
    await (await _victim(run, rng, role)).kill()


async def pause(role, run, rng):
    """For less than a Lease, for more, or for more than Kafka's session."""
    with paused(await _victim(run, rng, role)):
        await asyncio.sleep(rng.choice(run.plan.pauses))


async def restart(name, run, rng):
    server = getattr(run.rig, name)
    await rng.choice([server.kill, server.stop])()
    await asyncio.sleep(rng.uniform(0, 2))
    await server.start()


async def silence(name, run, _rng):
    run.rig.proxies[name].silence()


async def compact(run, _rng):
    await run.history.compact()


@asynccontextmanager
async def _flat_out(run):
    run.workload.flat_out = True
    try:
        yield
    finally:
        run.workload.flat_out = False


async def restore_etcd(run, rng):
    rig, backup = run.rig, run.rig.folder / "etcd-backup"
    data = rig.etcd.directory / "data"
    saved_at = time.time()
    with paused(rig.etcd.process):
        await _copy(data, backup)
    await asyncio.sleep(rng.uniform(3, 10))
    await run.workload.stop()
    await rig.api_server.kill()
    lost_at = time.time()
    run.history.require_whole()
    await run.history.stop()
    await rig.queue_controller.stop()
    await rig.etcd.kill()
    await _copy(backup, data)
    await rig.etcd.start()
    # What the backup holds may never have been seen to change.
    await run.history.start(since=saved_at)
    await rig.api_server.start()
    await rig.queue_controller.start()
    for holder in run.truth.values():
        holder.exact &= holder.changes[-1].latest < run.checked_through
    run.workload.lost(("allocated", "reserved"), lost_at, lost_at, observed=False)
    await run.workload.adopt(saved_at)
    await run.workload.start()


async def recreate_pod_groups(run, _rng):
    cluster, name = run.rig.cluster, POD_GROUPS.crd_name
    await run.workload.stop()
    began = time.time()
    await insist(lambda: cluster.delete(CRDS, name))
    await eventually(lambda: cluster.get(CRDS, name), None)
    run.workload.lost(("reserved",), began, time.time(), observed=True)
    await asyncio.sleep(2)
    await install_crds(cluster, VOLCANO_CRDS)
    await run.workload.adopt(began)
    await run.workload.start()


async def recreate_namespace_queues(run, _rng):
    """The deletion waits for the command that the reconciler names. Tenants then apply again."""
    cluster, name = run.rig.cluster, NAMESPACE_QUEUES.crd_name
    command = "install --crds-only"
    run.expected_commands.add(command)
    before = run.rig.commands[command]
    await insist(lambda: cluster.delete(CRDS, name))
    await eventually(lambda: run.rig.commands[command] > before, seconds=300)


async def recreate_topic(run, rng):
    """By an administrator's script, or else by whoever asks for it first."""
    settings = run.rig.site.settings
    admin = AIOKafkaAdminClient(bootstrap_servers=run.rig.kafka.bootstrap)
    run.expected_commands.add("rebuild --topic")
    try:
        await admin.start()
        # The last events are lost with it.
        with (
            paused(run.rig.of("projector")[0].process),
            paused(run.rig.of("projector")[-1].process),
        ):
            await asyncio.sleep(4)
            await admin.delete_topics([settings.kafka_topic])
        if rng.random() < 0.7:
            topic = NewTopic(settings.kafka_topic, settings.partitions, 1, None, KEEP_FOR_EVER)
            await admin.create_topics([topic])
    finally:
        await admin.close()


async def restore_database(run, _rng):
    """To the backup that the last such fault made, or else to one a few seconds old."""
    postgres, folder = run.rig.postgres, run.rig.folder
    data, old, new = postgres.directory / "data", folder / "backup", folder / "backup-new"
    if not old.exists():
        await postgres.stop()
        await _copy(data, old)
        await postgres.start()
        await asyncio.sleep(5)
    await postgres.stop()
    await _copy(data, new)
    await _copy(old, data)
    shutil.rmtree(old)
    new.rename(old)
    await postgres.start()


async def fill_disk(name, run, _rng):
    server = getattr(run.rig, name)
    ballast = server.directory / "ballast"

    def fill():
        with suppress(OSError), ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    async with _flat_out(run):
        for _ in range(8):
            await asyncio.to_thread(fill)
            await asyncio.sleep(1)
    ballast.unlink()
    await server.start()


async def long_kafka_outage(run, _rng):
    """Longer than a write is waited for, and the changes of pods are forgotten meanwhile."""
    await run.rig.kafka.kill()
    async with _flat_out(run):
        await asyncio.sleep(DEADLINE_SECONDS + 5)
    async with run.turns["kubernetes"]:
        await run.history.compact()
    await run.rig.kafka.start()


async def large_queries(run, _rng):
    """Eight from each of three callers. Other faults may refuse or break them, not alter them."""
    with suppress(httpx.TransportError):
        answers = await ask_in_parallel(run.rig.api.url, run.readers)
        run.note(f"answers: {dict(answers)}")
        assert all(rows == IMPORTED_ROWS for status, rows in answers if status == HTTPStatus.OK)


async def invent_names(run, _rng):
    await insist(lambda: create_padded_pods(run.rig.cluster, PADDED))
    await _delete_padded(run)


async def move_padded(run, _rng):
    queues = ["default", run.spare_queue]
    await insist(lambda: move_padded_pods(run.rig.cluster, PADDED, queues))
    await _delete_padded(run)


async def _delete_padded(run):
    for kind in (PODS, POD_GROUPS):
        request = "DELETE", kind.path(PADDED), {"gracePeriodSeconds": 0}
        await insist(partial(run.rig.cluster.request, *request))


async def compact_ledger(run, rng):
    """By hand, beside the service's own compaction. It may be killed at any point."""
    command = Process(
        "compact", [PROGRAM, "compact"], run.rig.folder / "compact.log", run.rig.api.env
    )

    async def launched():
        return True

    await command.start(launched)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(command.wait(), rng.choice([rng.uniform(1, 8), 60]))
    finally:
        await command.kill()


async def expire_month(run, rng):
    """A backup from before the month's close then ends before the topic begins."""
    run.expected_commands.add("rebuild --from kafka")
    run.note(f"closed {await run.old_months.close_next()}")
    await compact_ledger(run, rng)


FAULTS = {
    **{f"kill-{role}": Fault(role, 5, partial(kill, role)) for role in map(str, Role)},
    **{f"pause-{role}": Fault(role, 6, partial(pause, role)) for role in map(str, Role)},
    "restart-kubernetes": Fault("kubernetes", 4, partial(restart, "api_server")),
    "restart-postgres": Fault("postgres", 6, partial(restart, "postgres")),
    "restart-kafka": Fault("kafka", 3, partial(restart, "kafka")),
    "silence-kubernetes": Fault("network", 3, partial(silence, "kubernetes")),
    "silence-postgres": Fault("network", 3, partial(silence, "postgres")),
    "silence-kafka": Fault("network", 2, partial(silence, "kafka")),
    "compact-etcd": Fault("kubernetes", 9, compact),
    "restore-etcd": Fault("kubernetes", 2, restore_etcd),
    "recreate-podgroups": Fault("kubernetes", 2, recreate_pod_groups),
    "recreate-namespacequeues": Fault("kubernetes", 1, recreate_namespace_queues),
    "recreate-topic": Fault("kafka", 2, recreate_topic),
    "restore-postgres": Fault("postgres", 4, restore_database),
    "fill-postgres": Fault("postgres", 2, partial(fill_disk, "postgres")),
    "fill-kafka": Fault("kafka", 1, partial(fill_disk, "kafka")),
    "long-kafka-outage": Fault("kafka", 1, long_kafka_outage),
    "compact-ledger": Fault("compaction", 3, compact_ledger),
    "expire-month": Fault("compaction", 5, expire_month),
    "large-queries": Fault("api", 2, large_queries),
    "invent-names": Fault("kubernetes", 2, invent_names),
    "move-padded-pods": Fault("kubernetes", 1, move_padded),
}
