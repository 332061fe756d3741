import pytest

from queueledger.sandbox.initial_objects import gpu_node
from queueledger.sandbox.stand_ins.scheduling_cycle import Cycle, Pod
from tests.sandbox.support import GPU

GPU_UNIT = 10**9


@pytest.mark.parametrize(
    ("node_gpus", "capability", "gang", "bound"),
    [(4, 8, 4, 4), (3, 8, 4, 0), (3, 8, 2, 3), (8, 3, 2, 3), (8, 3, 4, 0)],
)
def test_whole_gangs_are_bound_within_node_and_queue(node_gpus, capability, gang, bound):
    queue = {
        "metadata": {"name": "default"},
        "spec": {"capability": {GPU: capability}},
        "status": {"state": "Open"},
    }
    group = {
        "metadata": {"name": "job", "namespace": "team", "creationTimestamp": ""},
        "spec": {"minMember": gang, "minResources": {GPU: 2}},
        "status": {"phase": "Inqueue"},
    }
    pods = [
        Pod(("team", name), name, "job", {GPU: GPU_UNIT}, "", {}, "Pending", deleted=False)
        for name in "abcd"
    ]
    plan = Cycle([queue], [gpu_node("node", "any", node_gpus)], pods).plan([group])
    assert len(plan.bindings) == bound
