import pytest

from queueledger.domain.quantities import NANO
from queueledger.domain.queues.converters import (
    cluster_queue_of,
    grant_of,
    grant_record,
    request_of,
)
from queueledger.domain.queues.grants import decide
from queueledger.domain.queues.limits import Limits
from queueledger.domain.queues.mirrors import mirrors_for
from queueledger.domain.queues.model import (
    ClusterParent,
    ClusterQueue,
    QuotaContext,
    SchedulingPolicy,
)
from tests.support.objects import GPU
from tests.support.queues import gpus

POOL = "cluster/pool"


def ask(name, parent=POOL, created="1", **spec):
    metadata = {"name": name, "creationTimestamp": created}
    return request_of({"metadata": metadata, "spec": {"parent": parent, **spec}})


def cluster_parent(policy=None, state="Open", limits=None, **more):
    limits = Limits.of_spec(limits or gpus(16, 8, 4))
    return ClusterParent(
        ClusterQueue("pool", "root", limits, policy or SchedulingPolicy(), frozenset("*"), state),
        **more,
    )


def outcome(*requests, grants=None, pool=None, **more):
    around = QuotaContext("team", {POOL: pool or cluster_parent()}, **more)
    return decide({request.name: request for request in requests}, grants or {}, around)


def reasons(decision):
    return {name: verdict.ready.reason for name, verdict in decision.verdicts.items()}


def test_the_older_of_two_that_do_not_both_fit_is_granted():
    top = ask("top", **gpus(deserved=8))
    late, early = (ask(n, "top", at, **gpus(deserved=5)) for n, at in (("a", "3"), ("b", "2")))
    decision = outcome(top, late, early)
    assert reasons(decision) == {"top": "Ready", "a": "ParentConstraintViolation", "b": "Ready"}
    assert "is 5 but top has 3 left of its 8" in decision.verdicts["a"].ready.message


def test_an_older_queues_edit_does_not_displace_a_grant():
    top, young = ask("top", **gpus(deserved=8)), ask("young", "top", "9", **gpus(deserved=5))
    grants = outcome(top, ask("old", "top", **gpus(deserved=3)), young).grants
    decision = outcome(top, ask("old", "top", **gpus(deserved=4)), young, grants=grants)
    assert decision.grants == grants
    assert decision.verdicts["old"].serving
    assert reasons(decision)["young"] == "Ready"


def test_a_parent_and_its_child_can_shrink_or_grow_together():
    small = [ask("top", **gpus(2, 2)), ask("leaf", "top", **gpus(2, 2))]
    large = [ask("top", **gpus(8, 8)), ask("leaf", "top", **gpus(8, 8))]
    assert outcome(*small, grants=outcome(*large).grants) == outcome(*small)
    assert outcome(*large, grants=outcome(*small).grants) == outcome(*large)


@pytest.mark.parametrize(
    ("spec", "told"), [(gpus(8, 3), "children of top hold 4"), (gpus(5, 4), "above the 5 of top")]
)
def test_a_parent_cannot_shrink_below_its_children(spec, told):
    below = [ask("mid", "top", **gpus(deserved=4)), ask("leaf", "mid", **gpus(6))]
    grants = outcome(ask("top", **gpus(8, 8)), *below).grants
    decision = outcome(ask("top", **spec), *below, grants=grants)
    assert told in decision.verdicts["top"].ready.message
    assert decision.grants == grants
    assert reasons(decision)["leaf"] == "Ready"


def test_a_grant_can_be_lowered_after_the_administrator_cut_the_parent():
    grants = outcome(ask("main", **gpus(deserved=8))).grants
    cut = cluster_parent(limits=gpus(deserved=2))
    assert outcome(ask("main", **gpus(deserved=6)), grants=grants, pool=cut).grants != grants


def test_depth_counts_the_administrators_levels():
    chain = [ask("1"), *(ask(str(level), str(level - 1)) for level in range(2, 6))]
    assert list(reasons(outcome(*chain)).values()) == ["Ready"] * 4 + ["HierarchyDepthExceeded"]
    nested = cluster_parent(ancestors=(ClusterQueue("org"),))
    assert len(outcome(*chain, pool=nested).grants) == 3


def test_a_capability_is_bounded_by_the_administrators_ancestors():
    org = ClusterQueue("org", limits=Limits.of_spec({"capability": {"cpu": "10", "memory": "0"}}))
    pool = cluster_parent(ancestors=(org,))
    assert outcome(ask("main", capability={"cpu": "10", "memory": "1Ti"}), pool=pool).grants
    verdict = outcome(ask("main", capability={"cpu": "11"}), pool=pool).verdicts["main"]
    assert "above the 10 of cluster/org" in verdict.ready.message


def test_a_queue_with_no_limits_points_at_its_parent():
    policy = SchedulingPolicy(priority=7, reclaimable=False)
    grant = outcome(ask("main"), pool=cluster_parent(policy)).grants["main"]
    assert (grant.limits, grant.policy) == (Limits(), policy)


def test_a_queue_waits_for_its_parent_to_be_sealed_and_open():
    for pool in (cluster_parent(unsealed="not yet"), cluster_parent(state="Closed")):
        decision = outcome(ask("main"), pool=pool)
        assert (decision.grants, reasons(decision)) == ({}, {"main": "ParentNotReady"})


def test_a_busy_queue_stays_where_it_is_and_takes_no_more_work():
    rest = [ask("top"), ask("other", "top")]
    grants = outcome(*rest, ask("leaf", "top")).grants
    decision = outcome(*rest, ask("leaf", "other"), grants=grants, busy={"leaf"})
    assert (decision.grants, decision.verdicts["leaf"].serving) == (grants, False)
    assert reasons(decision)["leaf"] == "ParentChangeRequiresDrain"


@pytest.mark.parametrize(
    ("spec", "told"),
    [
        ({"capability": {"cpu": "1K"}}, "spec.capability[cpu]"),
        ({"deserved": {"cpu": "-1"}}, "spec.deserved[cpu]: '-1' is negative"),
        ({"capability": {GPU: "0.5"}}, "whole number"),
        (gpus(deserved=1, guarantee=2), "set deserved to at least the guarantee"),
        (gpus(1, 2), "may not exceed capability"),
    ],
)
def test_unusable_limits_are_refused_with_the_field(spec, told):
    decision = outcome(ask("main", **spec))
    assert (decision.grants, reasons(decision)) == ({}, {"main": "InvalidResources"})
    assert told in decision.verdicts["main"].ready.message


def test_a_grant_is_exact_and_its_mirror_stays_within_volcanos_integers():
    spec = {"capability": {"cpu": "1E", "memory": "1E", "ephemeral-storage": "0.0001"}}
    grants = outcome(ask("main", **spec)).grants
    assert grant_of(grant_record(grants["main"])) == grants["main"]
    assert grants["main"].limits.capability["cpu"] == 10**18 * NANO
    mirrored = mirrors_for("team", grants)["nq.team.main"].limits.capability
    assert mirrored["memory"] == 10**18 * NANO
    assert 0 < mirrored["cpu"] * 1000 // NANO < 2**63
    assert mirrored["ephemeral-storage"] == NANO // 1000


@pytest.mark.parametrize(
    ("name", "annotation", "field", "allowed"),
    [
        ("pool", " a, team\n", [], True),
        ("pool", "teams,a", [], False),
        ("pool", "", ["team"], True),
        ("default", "", ["*"], False),
        ("default", "*", [], True),
        ("root", "*", [], False),
    ],
)
def test_who_a_queue_allows(name, annotation, field, allowed):
    metadata = {"name": name, "annotations": {"queueledger.io/allowed-namespaces": annotation}}
    queue = cluster_queue_of({"metadata": metadata, "spec": {"allowedNamespaces": field}})
    assert queue.allows("team") is allowed
