"""The demo's past, folded by the real projector."""

from collections import Counter

from queueledger.demo import objects
from queueledger.demo.past_events import PastEvents
from queueledger.demo.scenario import DAYS, history, tenants_of
from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.instants import DAY, instant_text
from queueledger.domain.quantities import NANO
from queueledger.kube.resources import NAMESPACES, NODES
from queueledger.settings import Settings
from queueledger.store.capacity_queries import capacity_figures
from queueledger.store.completeness import quarantined_count
from tests.support.objects import GPU
from tests.support.story import MARCH, PARTITIONS, Ledger


async def test_the_ledger_gets_every_ended_job_once_on_nodes_that_could_hold_it(database_url):
    tenants, window = tenants_of(1), [MARCH - DAYS * DAY, MARCH]
    jobs, made = list(history(tenants, MARCH)), {NAMESPACES: [], NODES: []}
    for kind, body in objects.lasting_objects(tenants):
        server_set = {"resourceVersion": "1", "creationTimestamp": instant_text(MARCH)}
        body["metadata"] |= {"uid": body["metadata"]["name"], **server_set}
        made[kind].append(body)
    settings = Settings.model_construct(cluster_name="test", partitions=PARTITIONS)
    async with Ledger.open(database_url) as ledger:
        for _ in range(2):  # As when an interrupted demo resumes.
            past = PastEvents(settings, made[NAMESPACES], made[NODES])
            await ledger.log.append(list(past.messages(tenants, jobs, MARCH)))
        usage = await ledger.measure(window, ["end_reason", "user"])
        async with ledger.database.snapshot() as connection:
            assert await quarantined_count(connection) == 0
            capacity = await capacity_figures(connection, window, MARCH)

    expected = Counter()
    for job in jobs:
        if job.end and job.gpus:
            expected[job.ending, job.user] += (job.end - job.start) * job.pods * job.gpus * NANO
    assert {key: each[GPU][0] for key, each in usage.items() if GPU in each} == expected
    assert {reason for reason, _ in expected} == set(EndReason)
    a100, h100 = (each for each in capacity if each.resource == GPU)
    one_node = 8 * NANO * DAYS * DAY
    assert (a100.capacity, a100.unavailable) == (2 * one_node, 8 * NANO * 2 * DAY)
    assert one_node < h100.capacity < 2 * one_node
    assert h100.unavailable > 0
    assert not any(each.overcommitted for each in capacity)
