import random

import pytest

from queueledger.domain.errors import InputError
from queueledger.domain.planning.diagnosis import diagnose
from queueledger.domain.planning.queue_sizing import shared_resources
from queueledger.domain.planning.route import route
from queueledger.domain.planning.scheduler_setup import with_hierarchy, with_reclaim
from queueledger.domain.scheduling.config import SchedulerConfig
from tests.support.objects import GPU
from tests.support.queue_checker import faults_in
from tests.support.queues import gpus
from tests.support.scheduling import SHIPPED, SWAPPED
from tests.support.scheduling import with_reclaim as reclaiming
from tests.support.snapshots import after, cluster, queue, states_along


def shares(report):
    return {row.name: int(row.deserved[GPU]) for row in report.queues if GPU in row.deserved}


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"weight": 3}, {}, (48, 16)),
        ({"weight": 2}, {}, (43, 21)),
        ({"weight": 3, **gpus(10)}, {}, (10, 54)),
        ({"weight": 15}, gpus(None, 8, 8), (56, 8)),
        ({}, gpus(None, 8, 8), (32, 32)),
        (gpus(100), {}, (32, 32)),
    ],
)
def test_weights_become_whole_shares_between_guarantee_and_capability(a, b, expected):
    found = shares(route(cluster(queue("a", **a), queue("b", **b))))
    assert (found["a-share"], found["b-share"], found["all-queues"]) == (*expected, 64)


def test_default_has_a_share_only_if_it_is_used():
    assert "default-share" not in shares(route(cluster(queue("a"))))
    assert shares(route(cluster(queue("a"), running=["default"])))["default-share"] == 32


def test_under_the_capacity_plugin_written_shares_are_kept():
    now = cluster(queue("a", weight=9, **gpus(None, 10)), queue("b"), config=SWAPPED)
    assert shares(route(now)) == {"all-queues": 64, "a-share": 10, "a": 10, "b-share": 54}


def test_a_parent_that_is_already_sized_is_kept():
    leaves = [queue(n, parent="top", **gpus(None, 32)) for n in "ab"]
    report = route(cluster(queue("top", **gpus(64, 64)), *leaves, config=SWAPPED))
    assert shares(report) == {"top": 64, "a-share": 32, "a": 32, "b-share": 32, "b": 32}


def test_before_1_15_shares_go_on_the_queues_themselves():
    now = cluster(queue("a", weight=3), queue("b"), version=(1, 14, 4))
    report = route(now)
    assert shares(report) == {"all-queues": 64, "a": 48, "b": 16}
    assert "ancestorReclaimLevel" not in str(after(now, report).config_map)


def test_reclaim_is_left_off_while_it_would_evict():
    now = cluster(queue("a"), queue("b"), running="aaaaaaaa", waiting="b")
    assert not after(now, route(now)).state.config.reclaims
    report = route(now, allow_evictions=True)
    assert [(each.queue, each.outcome) for each in report.effects] == [
        ("a", "Evicted"),
        ("b", "Starts"),
    ]
    assert [(each.queue, each.resources) for each in report.evictable] == [("a", {GPU: "32"})]


@pytest.mark.parametrize(
    ("queues", "cause"),
    [
        ([queue("a"), queue("b", parent="a")], 'is on Queue "a", which has children'),
        ([queue("a", parent="gone")], "do not lead to root"),
        (
            [queue("1"), *(queue(n, parent=p) for p, n in zip("1234", "234a", strict=True))],
            "6 levels deep",
        ),
    ],
)
def test_what_would_stop_the_scheduler_blocks_the_plan(queues, cause):
    report = route(cluster(*queues, running="a"))
    assert cause in report.blockers[0]
    assert not report.steps


def test_a_busy_parent_and_an_unknown_resource_are_refused():
    with pytest.raises(InputError, match="--parent"):
        route(cluster(queue("a"), running="a"), parent="a")
    with pytest.raises(InputError, match=r"the Nodes have cpu, memory, nvidia\.com/gpu"):
        route(cluster(), resources=["gpu"])


def test_only_accelerators_are_shared_if_there_are_any():
    others = {"cpu": 1, "rdma/hca": 1, "volcano.sh/vgpu-memory": 1, "amd.com/gpu": 0}
    assert shared_resources(others) == ["cpu"]
    assert shared_resources(others | {GPU: 1}) == [GPU]


@pytest.mark.parametrize(
    "text",
    [
        SHIPPED,
        reclaiming(SWAPPED),
        "{actions: allocate, tiers: [], metrics: {type: prometheus}}",
        "{actions: 'enqueue, allocate', tiers: [{plugins: [{name: gang}]}, "
        "{plugins: [{name: drf, enableHierarchy: true}, {name: pdb}]}, {plugins: [{name: cdp}]}]}",
    ],
)
def test_the_planned_configuration_lets_shares_decide_and_keeps_the_rest(text):
    before = SchedulerConfig.of_text(text)
    config = with_reclaim(with_hierarchy(before), reclaims=True)
    assert config.hierarchical
    assert (config.overriding_plugins, config.enqueue_gates) == ([], [])
    assert config.document.keys() == before.document.keys()
    assert all(
        config.plugin(p["name"]) for t in before.tiers for p in t if p["name"] != "proportion"
    )
    assert with_hierarchy(config).document == config.document


@pytest.mark.parametrize("seed", range(100))
def test_every_state_there_and_back_is_valid_and_a_second_plan_is_empty(seed):
    rng = random.Random(seed)
    queues = [queue("lab", **gpus(rng.choice([None, 40]), 16, 4))] * rng.randint(0, 1)
    for name in (names := "abcd"[: rng.randint(1, 4)]):
        limits = rng.choice([{}, gpus(24), gpus(None, 4), gpus(16, 4, 1)])
        limits = limits | {"allowed": "team"} if name == "b" and rng.random() < 0.5 else limits
        parent = (
            "lab" if queues and queues[0]["metadata"]["name"] == "lab" and name < "c" else "root"
        )
        queues.append(queue(name, parent=parent, weight=rng.randint(1, 5), **limits))
    now = cluster(
        *queues,
        config=rng.choice([SHIPPED, SWAPPED, reclaiming(SHIPPED), reclaiming(SWAPPED)]),
        running=rng.choices(names.replace("b", ""), k=rng.randint(0, 8)),
        waiting=rng.choices(names.replace("b", ""), k=3),
    )
    report = route(now)
    assert not [each for each in report.effects if each.outcome == "Evicted"]
    done = after(now, report)
    if done.state.config.reclaims:
        assert not [each for each in diagnose(done) if each.is_fault]
    assert route(done).steps == []
    for state in states_along(now, [*report.steps, *report.way_back]):
        specs = {name: each["spec"] for name, each in state.queue_objects.items()}
        assert not faults_in(specs | {"root": {}})
    assert state.config_map["data"] == now.config_map["data"]
    assert {name: specs[name] for name in now.queue_objects} == {
        name: each["spec"] for name, each in now.queue_objects.items()
    }
