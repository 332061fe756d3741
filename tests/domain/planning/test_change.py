import json
from dataclasses import replace

import pytest
import yaml

from queueledger.domain.errors import InputError
from queueledger.domain.planning import effects as model
from queueledger.domain.planning.change import change
from queueledger.domain.planning.queue_files import read_manifests
from queueledger.domain.planning.route import route
from tests.support.queues import gpus
from tests.support.scheduling import SHIPPED, SWAPPED
from tests.support.snapshots import TYPE, after, cluster, config_map, namespace_queue, queue

A, B = queue("a", weight=3), queue("b", **gpus(8))
DOCUMENTS = yaml.safe_dump_all([A, B])
LIVE = [
    {**each, "metadata": each["metadata"] | {"uid": "1", "resourceVersion": "7"}, "status": {}}
    for each in (A, B)
]


def effects(now, *manifests):
    report = change(now, manifests)
    assert not report.blockers
    return {each.job.removeprefix("team/"): each.outcome for each in report.effects}


def planned(*queues, **load):
    now = cluster(*queues, **load)
    return after(now, route(now))


def test_a_lower_capability_strands_waiting_jobs_and_evicts_none():
    now = cluster(queue("a"), running="aa", waiting="a")
    assert effects(now, queue("a", **gpus(4))) == {
        "a-0": "OverLimit",
        "a-1": "OverLimit",
        "a-2": "NeverFits",
    }
    assert effects(now, queue("a", **gpus(16))) == {"a-2": "HeldBack"}


def test_a_higher_capability_starts_jobs():
    now = cluster(queue("a", **gpus(8)), running="a", waiting="aa")
    assert effects(now, queue("a", **gpus(16))) == {"a-1": "Starts", "a-2": "Waits"}


def test_moving_a_share_evicts_and_the_smaller_is_written_first():
    now = planned(queue("a", weight=3), queue("b"), running="aaaaaabb", waiting="b")
    moved = [
        queue(name, parent="all-queues", **gpus(None, share))
        for name, share in (("b-share", 24), ("a-share", 40))
    ]
    found = [(each.queue, each.outcome) for each in change(now, moved).effects]
    assert found == [("a", "Evicted"), ("b", "Starts")]
    (step,) = change(now, moved).steps
    assert [each["metadata"]["name"] for each in step.objects] == ["a-share", "b-share"]
    assert "72 in all, but it has 64" in change(now, moved[:1]).blockers[0]


def test_a_guarantee_is_raised_in_the_planned_parents_too():
    now = planned(queue("a"))
    report = change(now, [queue("a", parent="a-share", **gpus(None, 8, 8))])
    names = [each["metadata"]["name"] for each in report.steps[0].objects]
    assert names == ["all-queues", "a-share", "a"]
    assert not report.problems


def test_swapping_the_plugin_is_shown_to_lose_the_weights():
    (problem,) = change(cluster(A, B), [config_map(SWAPPED)]).problems
    assert 'weight of Queue "a"' in problem.cause


def test_namespace_queues_are_judged_as_the_reconciler_would():
    now = cluster(queue("pool", "team", **gpus(16, 8)), config=SWAPPED)
    top, leaf = namespace_queue("top", "cluster/pool"), namespace_queue("leaf", "top")
    report = change(now, [leaf, top])
    assert [row.name for row in report.queues if row.change] == ["team/top", "team/leaf"]
    assert [each["metadata"]["name"] for each in report.steps[0].objects] == ["top", "leaf"]
    greedy = namespace_queue("top", "cluster/pool", **gpus(None, 9))
    assert "has 8 left" in change(now, [greedy]).blockers[0]
    assert "no hierarchy" in change(now, [top, config_map(SHIPPED)]).blockers[0]


def test_a_child_under_a_busy_queue_is_refused():
    report = change(cluster(A, waiting="a"), [queue("child", parent="a")])
    assert "stops all scheduling" in report.blockers[0]


def test_the_clusters_own_objects_change_nothing():
    now = planned(A, B)
    assert change(now, list(now.queue_objects.values())).steps == []


@pytest.mark.parametrize(
    "content",
    [
        f"# queues\n---\n{DOCUMENTS}---\n".encode(),
        DOCUMENTS.replace("\n", "\r\n").encode("utf-8-sig"),
        DOCUMENTS.encode("utf-16"),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": LIVE}).encode(),
        json.dumps({"kind": "List", "items": LIVE}, indent="\t").encode("utf-8-sig"),
        json.dumps({"kind": "List", "items": LIVE}, indent=2).encode("utf-16"),
        json.dumps(
            {
                **TYPE,
                "kind": "QueueList",
                "items": [{key: each[key] for key in ("metadata", "spec")} for each in LIVE],
            }
        ).encode(),
    ],
)
def test_files_are_read_as_people_and_tools_write_them(content):
    assert read_manifests(content, "f") == ([A, B], [])


def test_other_kinds_are_named():
    kueue = {"apiVersion": "kueue.x-k8s.io/v1", "kind": "Queue"}
    content = yaml.safe_dump_all([A, {"kind": "Namespace"}, kueue]).encode()
    assert read_manifests(content, "f") == ([A], ["Namespace", "Queue"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (yaml.safe_dump(queue("a", deserve={})), "unknown field `deserve`"),
        (yaml.safe_dump(queue("a", guarantee={"cpu": 1})), r"spec\.guarantee"),
        (yaml.safe_dump(queue("a", weight="3")), r"spec\.weight"),
        (yaml.safe_dump(queue("A b")), r"metadata\.name"),
        (yaml.safe_dump(A) + yaml.safe_dump(B), 'line 8.*"apiVersion" twice'),
        (yaml.safe_dump(A | {"kind": "queue"}), 'no kind "queue"'),
        ("a: [", "not YAML or JSON.*line 1"),
        ("a: 2027-13-45", "not YAML or JSON"),
        ("name,weight\na,3\n", "has no kind"),
        ("[" * 5000, "nested too deeply"),
        ("&a [*a]", "more than"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(text, message):
    with pytest.raises(InputError, match=message):
        read_manifests(text.encode(), "f")


def test_pod_groups_without_pods_cannot_inflate_the_model(monkeypatch):
    monkeypatch.setattr(model, "MAX_PODS_TO_COME", 5)
    state = cluster(queue("a"), waiting="aaaa").state
    groups = [replace(each, min_member=2, phase="Pending") for each in state.groups]
    assert len(model._pods_to_come(replace(state, groups=groups, pods=[]))) == 4


@pytest.mark.parametrize("name", ["Big", "équipe", "a\n", ""])
def test_a_bad_name_is_quoted_with_the_rule(name):
    with pytest.raises(InputError, match="is not a Kubernetes name; use lower-case") as refused:
        read_manifests(json.dumps(queue(name)).encode(), "file")
    assert repr(name) in str(refused.value)
