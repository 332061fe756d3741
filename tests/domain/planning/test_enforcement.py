import pytest
import yaml

from queueledger.domain.planning.diagnosis import diagnose
from queueledger.domain.planning.scheduler_setup import with_hierarchy, with_reclaim
from queueledger.domain.queues.enforcement import Enforcement, enforced
from queueledger.domain.queues.limits import Limits
from queueledger.domain.queues.model import Grant
from queueledger.domain.scheduling.config import DEFAULT_CONFIG
from tests.support.objects import DEVICE
from tests.support.queues import gpus
from tests.support.scheduling import SWAPPED
from tests.support.snapshots import cluster, queue

PLANNED = yaml.safe_dump(with_reclaim(with_hierarchy(DEFAULT_CONFIG), reclaims=True).document)
GATED = PLANNED.replace("enableJobEnqueued: false", "enableJobEnqueued: true")
TOP = queue("top", **gpus(64, 64, 16))
IDLE = queue("default", **gpus(0))


def ours(allowed="team", parent="top", **spec):
    return queue("ours", allowed, parent=parent, **(spec or gpus(None, 32, 8)))


def rival(name="rival", **spec):
    return queue(name, "others", parent="top", **spec)


def judged(config, queues, grants):
    state = cluster(*queues, config=config).state
    parent = Enforcement(state.config, state.queues, state.size).of("ours")
    return enforced("leaf", grants, parent)


@pytest.mark.parametrize(
    ("config", "queues", "cause"),
    [
        (SWAPPED, [TOP, IDLE, ours(), rival()], ""),
        (SWAPPED, [TOP, ours(), rival()], "other queues can take"),
        (SWAPPED, [TOP, IDLE, ours(), rival(), rival("third")], "no reclaim action"),
        (
            SWAPPED,
            [queue("top", **gpus(99, 64, 8)), IDLE, ours(), rival()],
            "other queues can take",
        ),
        (SWAPPED, [TOP, IDLE, ours("a,b")], ""),
        (SWAPPED, [TOP, IDLE, ours("*")], "other namespaces"),
        (PLANNED, [TOP, ours("*"), rival(**gpus(None, 32)), rival("third")], ""),
        (GATED, [TOP, ours(), rival(), rival("third")], "keep the job Pending"),
        (PLANNED, [TOP, ours(), rival(reclaimable=False), rival("x", **gpus(9, 9))], "enough back"),
        (PLANNED, [TOP, ours(), *(queue(n, parent="top") for n in "xy")], "enough back"),
        (PLANNED, [ours(parent="root")], "no capability"),
        (PLANNED, [ours(parent="root", **gpus(99, 80, 80))], "the Nodes have 64"),
    ],
)
def test_a_guarantee_is_granted_only_if_nobody_can_keep_its_room(config, queues, cause):
    limits = Limits.of_spec(gpus(None, 8, 8))
    found = judged(config, queues, {"leaf": Grant("cluster/ours", limits)})
    assert found.limits.guarantee == ({} if cause else limits.guarantee)
    assert found.limits.deserved == limits.deserved
    assert found.cause.reason == ("GuaranteeNotEnforced" if cause else "Enforced")
    assert cause in found.cause.message


def test_only_an_administrator_is_told_which_queue_can_take_the_room():
    queues = [queue("top", **gpus(99, 64, 8)), IDLE, ours(), rival()]
    grants = {"leaf": Grant("cluster/ours", Limits.of_spec(gpus(None, 8, 8)))}
    told = judged(SWAPPED, queues, grants).cause
    assert told.reason == "GuaranteeNotEnforced"
    assert "rival" not in told.message
    problems = diagnose(cluster(*queues, config=SWAPPED))
    assert any('see Queue "rival"' in each.cause for each in problems)


def test_claimed_devices_have_no_guarantee_or_share():
    spec = {"deserved": {DEVICE: 1}, "guarantee": {"resource": {DEVICE: 1}}}
    grants = {"leaf": Grant("cluster/ours", Limits.of_spec(spec))}
    assert judged(PLANNED, [ours(parent="root", **spec)], grants).limits == Limits()


@pytest.mark.parametrize(("top", "reason"), [({}, "ShareNotEnforced"), (gpus(None, 8), "Enforced")])
def test_a_share_protects_only_the_nearest_queues_below_it(top, reason):
    grants = {"top": Grant("cluster/ours", Limits.of_spec(top)), "leaf": Grant("top")}
    assert judged(PLANNED, [TOP, ours()], grants).cause.reason == reason
