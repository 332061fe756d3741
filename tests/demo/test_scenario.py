from collections import Counter

import pytest

from queueledger.demo.scenario import DAYS, MAX_TENANTS, TEAM, history, tenants_of
from queueledger.domain.instants import DAY
from tests.support.story import MARCH


@pytest.mark.parametrize("size", [1, 3, 7, 200, MAX_TENANTS])
def test_the_history_is_one_that_the_cluster_could_have_had(size):
    tenants = tenants_of(size)
    jobs = list(history(tenants, MARCH))
    assert jobs == list(history(tenants, MARCH))
    assert len({(job.tenant, job.name) for job in jobs}) == len(jobs) < 2000
    # Every tenant has usage in both months, even in the first second of one.
    assert len({job.tenant for job in jobs if job.end is None and job.start < MARCH}) == size
    assert MARCH - DAYS * DAY <= min(job.start for job in jobs) < MARCH - 31 * DAY

    steps = [(job.start, 1, job) for job in jobs] + [(job.end, -1, job) for job in jobs if job.end]
    held = Counter()
    for _, sign, job in sorted(steps, key=lambda step: step[:2]):
        limits = {queue: job.tenant.queues[queue].capability for queue in {job.queue or TEAM, TEAM}}
        for place, most in {**limits, job.model: 8}.items():
            held[job.tenant, place] += sign * job.pods * job.gpus
            assert held[job.tenant, place] <= most
