import random
from dataclasses import replace

import pytest

from queueledger.domain.queues.converters import request_of
from queueledger.domain.queues.grants import decide
from queueledger.domain.queues.limits import Limits, check_consistent
from queueledger.domain.queues.mirrors import grants_in, mirror_of, mirrors_for, plan
from queueledger.domain.queues.model import ClusterParent, ClusterQueue, QuotaContext
from queueledger.domain.queues.references import MIRROR_OF
from tests.support.queue_checker import faults_in
from tests.support.queues import random_limits

NAMES = "abcdef"
POOL = {
    "capability": {"cpu": "12"},
    "deserved": {"cpu": "8", "memory": "8"},
    "guarantee": {"resource": {"cpu": "4", "memory": "4"}},
}
ANCHORS = {
    f"cluster/{name}": ClusterParent(ClusterQueue(name, limits=Limits.of_spec(POOL), allowed={"*"}))
    for name in ("x", "y")
}


def mutate(rng, requests):
    name = rng.choice(NAMES)
    if name in requests and rng.random() < 0.15:
        del requests[name]
    elif name in requests and rng.random() < 0.1:
        requests[name] = replace(requests[name], deleting=True)
    else:
        stays = name in requests and rng.random() < 0.7
        parent = requests[name].parent if stays else rng.choice([*ANCHORS, *ANCHORS, *NAMES])
        spec = {"parent": parent, **random_limits(rng, ["cpu", "memory"])}
        requests[name] = request_of({"metadata": {"name": name}, "spec": spec})


def faults(mirrors):
    for mirror in mirrors.values():
        check_consistent(mirror.limits)
    return faults_in({"x": POOL, "y": POOL, **{name: m.spec() for name, m in mirrors.items()}})


def with_random_caps(rng):
    def cap():
        return Limits.of_spec(random_limits(rng, ["cpu", "memory"]))

    return {
        name: replace(parent, queue=replace(parent.queue, caps={"*": cap()}))
        for name, parent in ANCHORS.items()
    }


@pytest.mark.parametrize("has_caps", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_every_step_is_valid_even_when_the_last_plan_was_cut_short(seed, has_caps):
    rng = random.Random(seed)
    requests, grants, actual, taken = {}, {}, {}, 0
    anchors = ANCHORS
    for _ in range(1000):
        for _ in range(rng.randint(1, 4)):
            mutate(rng, requests)
        busy = {m.owner for m in mirrors_for("n", grants).values() if m.is_leaf}
        if has_caps and rng.random() < 0.2:
            anchors = rng.choice([ANCHORS, with_random_caps(rng)])
        around = QuotaContext("n", anchors, {name for name in sorted(busy) if rng.random() < 0.2})
        before, grants = grants, decide(requests, grants, around).grants
        target = mirrors_for("n", grants)
        for grant in grants.values():
            if grant.parent in anchors and (cap := anchors[grant.parent].queue.caps.get("*")):
                for resource, most in cap.capability.items():
                    floor = grant.limits.deserved.get(resource, 0)
                    assert grant.limits.capability[resource] <= max(most, floor)
        assert grants_in(target) == grants
        for name in around.busy:
            assert target[f"nq.n.{name}"].parent == mirrors_for("n", before)[f"nq.n.{name}"].parent

        steps = plan(actual, target)
        ordered = [*steps.remove, *steps.shrink, *steps.grow]
        done = rng.randint(0, len(ordered)) if rng.random() < 0.3 else len(ordered)
        for index, mirror in enumerate(ordered[:done]):
            if index < len(steps.remove):
                del actual[mirror.name]
            else:
                assert actual.get(mirror.name, mirror).parent == mirror.parent
                actual[mirror.name] = mirror
            assert faults(actual) == []
        assert done < len(ordered) or actual == target
        taken += done
    assert taken > 500


@pytest.mark.parametrize(
    ("name", "mark", "ours"),
    [
        ("nq.team.main", "team/main", True),
        ("nqp.team.main", "team/main", True),
        ("nq.team.main", "", False),
        ("nq.team.main", "team/other", False),
        ("production", "team/main", False),
    ],
)
def test_a_mirror_has_both_the_mark_and_the_name(name, mark, ours):
    queue = {"metadata": {"name": name, "annotations": {MIRROR_OF: mark}}}
    assert (mirror_of(queue) is not None) is ours
