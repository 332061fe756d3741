"""`pending` and `why` on the phases, pods and messages that Volcano v1.15.1 produces.

tests/acceptance/test_waiting_volcano.py reaches the same states with the real scheduler.
"""

import pytest

from queueledger.domain.accounting.facts import Condition, GrantFact, NamespaceQueueFact, QueueFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import NotFoundError
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.holders_text import holders_text
from queueledger.domain.queues.node_room import NodeState
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.domain.scheduling.config import DEFAULT_CONFIG, SchedulerConfig
from queueledger.queue_queries.index_loader import IndexLoader
from queueledger.queue_queries.queries import QueueQueries
from queueledger.queue_queries.scheduler_config import Scheduling
from tests.queue_queries.scene import READY, limits, namespace_queue, queue, waiting
from tests.queue_queries.test_answers import ledger  # noqa: F401
from tests.support.objects import GPU, unique
from tests.support.story import Story, at

HIERARCHY = SchedulerPlugins(job_order=("priority", "gang", "drf"), overcommit_factor=1.2)
NODES = {f"node-{n}": NodeState({GPU: 8 * NANO, "pods": 250 * NANO}) for n in range(8)}
NO_ROOM = Condition(
    "Unschedulable",
    "True",
    "NotEnoughResources",
    "1/1 tasks in gang unschedulable: pod group is not ready, 1 Pending, 1 minAvailable; Pending: "
    "1 Unschedulable. Origin reason is bare: 0/8 nodes are unavailable: 8 Insufficient "
    "nvidia.com/gpu.",
)


class Scene:
    """64 GPUs, and the cluster Queue `pool`."""

    def __init__(self, ledger):  # noqa: F811
        self.ledger, self.story, self.plugins = ledger, Story(unique("cluster")), HIERARCHY
        self.loader = IndexLoader(ledger.database, self.story.cluster)
        for name in ("vision", "speech"):
            self.story.namespace(at(0), name, uid=name)
        queue(self.story, "root", "")
        queue(self.story, "pool")

    def leaf(self, name, parent="pool", deserved=None, weight=1, hour=0):
        amounts = {GPU: str(deserved)} if deserved else {}
        fact = QueueFact(parent, deserved=amounts, state="Open", weight=weight)
        self.story.see(at(hour), "", name, fact, uid=name)

    def job(self, name, queue, phase="Pending", each=8, gang=1, on=(), waits=0, hour=2, **fields):
        """`on` has the numbers of the Nodes that its pods run on."""
        waiting(self.story, name, queue, each * gang, hour, phase, min_member=gang, **fields)
        namespace, own = name.split("/")
        for number, node in enumerate([*(f"node-{n}" for n in on), *[""] * waits]):
            state = {"node": node, "phase": "Running" if node else "Pending"}
            self.story.pod(at(hour), namespace, f"{own}-{number}", each, group=own, **state)

    async def ask(self, question, *arguments, tenant=None, **options):
        await self.ledger.tell(self.story)
        scopes = tenant and {tenant: TenantScope(self.story.cluster, tenant, tenant)}
        queries = QueueQueries(self.loader, Scheduling(plugins=self.plugins), scopes, NODES)
        return await getattr(queries, question)(*arguments, **options)

    async def listed(self, **options):
        return [row.name for row in (await self.ask("pending", **options)).rows]

    async def reasons(self, name, **options):
        causes = (await self.ask("why", name, **options)).causes
        assert all(each.next_step for each in causes)
        return [(each.reason, each.queue) for each in causes]


@pytest.fixture
def scene(ledger):  # noqa: F811
    return Scene(ledger)


async def test_the_lowest_share_is_first_and_a_gang_that_never_fits_is_last(scene):
    queue(scene.story, "pool", capability=24)
    for name in ("vision/busy", "speech/idle"):
        namespace_queue(scene.story, name, "pool", guarantee=1)
    scene.job("vision/holder", "vision/busy", "Running", gang=2, on=(0, 1), hour=1)
    scene.job("speech/giant", "speech/idle", gang=4, hour=1)
    for hour, name in enumerate(("vision/a", "vision/b"), 2):
        scene.job(name, "vision/busy", each=4, hour=hour)
    scene.job("speech/c", "speech/idle", each=4, hour=4)
    rows = (await scene.ask("pending")).rows
    assert [(row.name, row.position, row.fits, row.blocked) for row in rows] == [
        ("c", 1, True, False),
        ("a", 2, True, False),
        ("b", 3, True, False),
        ("giant", 4, False, True),
    ]
    assert (await scene.ask("why", "b", tenant="vision")).podgroup.position == 3
    queue(scene.story, "pool", capability=64)
    assert await scene.listed() == ["giant", "c", "a", "b"]


async def test_shares_count_where_paths_part_and_a_tie_goes_to_the_older_leaf(scene):
    for name, parent, deserved, hour in (
        *(("left", "pool", 16, 0), ("right", "pool", 16, 0)),
        *(("left-full", "left", 4, 0), ("left-idle", "left", 4, 1), ("right-a", "right", 8, 0)),
    ):
        scene.leaf(name, parent, deserved, hour=hour)
    scene.job("vision/holder", "left-full", "Running", on=[0])
    scene.job("speech/holder", "right-a", "Running", each=4, on=[1])
    for name in ("left-full", "left-idle", "right-a"):
        scene.job(f"vision/{name}", name, each=1)
    assert await scene.listed() == ["right-a", "left-idle", "left-full"]
    scene.job("speech/holder", "right-a", "Running", each=4, on=[1, 1, 2])
    assert await scene.listed() == ["left-idle", "left-full", "right-a"]
    scene.job("speech/more", "right-a", "Running", each=4, on=[3])
    scene.job("vision/more", "left-full", "Running", on=[4])
    assert await scene.listed() == await scene.listed(tenant="vision")
    assert await scene.listed() == ["right-a", "left-idle", "left-full"]


async def test_a_job_without_pods_is_first_only_if_its_admission_keeps_the_other_out(scene):
    scene.job("vision/job", "pool", hour=1)
    scene.job("vision/pods", "pool", waits=1)
    assert await scene.listed() == ["pods", "job"]
    queue(scene.story, "pool", capability=8)
    assert await scene.listed() == ["job", "pods"]
    assert (await scene.ask("why", "pods")).podgroup.position == 2
    assert (await scene.ask("queues", queue="pool")).rows[0].admitted == {}


async def test_weights_order_and_limit_queues_under_the_shipped_configuration(scene):
    scene.plugins = SchedulerPlugins.of(DEFAULT_CONFIG)
    scene.leaf("large", "root", weight=3)
    scene.leaf("small", "root")
    scene.job("vision/small", "small", "Running", on=(0, 1), waits=6, hour=1)
    scene.job("speech/large", "large", "Running", on=(2, 3, 4), waits=5)
    assert [(row.name, row.fits) for row in (await scene.ask("pending")).rows] == [
        ("large", True),
        ("small", False),
    ]
    (cause,) = (await scene.ask("why", "small")).causes
    assert (cause.reason, cause.needed, cause.available) == ("QueueShareUsed", "8", "0")
    assert "share of the cluster is 16" in cause.message
    queue(scene.story, "idle", guarantee=48)
    assert ("GuaranteedToOthers", None) in await scene.reasons("large")


async def test_pods_wait_in_groups_that_are_running_or_completed(scene):
    namespace_queue(scene.story, "vision/main", "pool", capability=4)
    # Volcano never clears the condition from before the gang started.
    stale = {"conditions": [NO_ROOM]}
    scene.job("vision/elastic", "vision/main", "Running", each=2, on=(0, 0), waits=1, **stale)
    scene.job("vision/steps", "vision/main", "Completed", each=1)
    scene.story.pod(at(2), "vision", "step-1", 1, group="steps", phase="Succeeded")
    assert await scene.reasons("steps") == [("NotWaiting", None)]
    scene.story.pod(at(3), "vision", "step-2", 1, group="steps", phase="Pending", node="")
    for name in ("elastic", "steps", "step-2"):
        assert await scene.reasons(name) == [("QueueFull", "vision/main")]
    rows = (await scene.ask("pending", tenant="vision")).rows
    assert [(row.name, row.phase, row.waiting_pods, row.needs) for row in rows] == [
        ("steps", "Completed", 1, {GPU: "1"}),
        ("elastic", "Running", 1, {GPU: "2"}),
    ]
    assert rows[1].waited_seconds - rows[0].waited_seconds == 3600
    scene.story.pod(at(4), "vision", "step-2", 1, group="steps", phase="Succeeded")
    assert await scene.listed() == ["elastic"]


async def test_overcommit_holds_a_job_behind_a_bare_pod(scene):
    for number in range(8):
        scene.story.pod(at(1), "speech", f"other-{number}", 8, node=f"node-{number}")
    # The podgroup controller annotates a bare pod after it is created.
    scene.story.pod(at(2), "vision", "bare", 8, phase="Pending", node="")
    with pytest.raises(NotFoundError, match="no pod of that name has a PodGroup"):
        await scene.ask("why", "bare")
    scene.job("vision/podgroup-0e1f", "pool", "Inqueue", conditions=[NO_ROOM])
    scene.story.pod(at(2), "vision", "bare", 8, phase="Pending", node="", group="podgroup-0e1f")
    assert await scene.reasons("bare") == [("NodesFull", None), ("SchedulerMessage", None)]
    with pytest.raises(NotFoundError):
        await scene.ask("why", "bare", tenant="speech")

    scene.job("vision/held", "pool")
    held, full = (await scene.ask("why", "held")).causes
    assert (held.reason, held.available, full.reason) == ("OvercommitLimit", "4.8", "NodesFull")
    assert "overcommit-factor" in held.next_step
    scene.story.pod(at(3), "speech", "other-0", 8, node="node-0", removed=True)
    assert await scene.reasons("held") == [("NoLimitReached", None)]


async def test_nodes_that_are_too_small_or_have_their_room_in_pieces(scene):
    scene.job("speech/spread", "pool", "Running", each=5, on=range(8))
    scene.job("vision/four", "pool", "Inqueue", each=4, waits=1)
    scene.job("vision/three", "pool", "Inqueue", each=3, gang=8, waits=8)
    scene.job("vision/wide", "pool", "Inqueue", each=9, waits=1, hour=1)
    (pieces,) = (await scene.ask("why", "four")).causes
    assert (pieces.reason, pieces.available) == ("NodesFull", "0")
    assert await scene.reasons("three") == [("NoLimitReached", None)]
    assert await scene.reasons("wide") == [("GangTooLarge", None)]
    assert await scene.listed() == ["four", "three", "wide"]


async def test_each_full_queue_is_named_with_what_holds_it(scene):
    queue(scene.story, "pool", capability=16)
    namespace_queue(scene.story, "vision/top", "pool", leaf=False, capability=10)
    namespace_queue(scene.story, "vision/leaf", "vision/top", capability=8)
    namespace_queue(scene.story, "vision/side", "vision/top")
    namespace_queue(scene.story, "speech/secret", "pool")
    scene.job("vision/first", "vision/leaf", "Running", on=[0])
    scene.job("vision/beside", "vision/side", "Running", each=2, on=[1])
    scene.job("speech/whisper", "speech/secret", "Running", each=6, on=[2])
    scene.job("vision/second", "vision/leaf", each=2)

    def held(report):
        return [
            (cause.queue, [(each.name or each.kind, each.amount) for each in cause.held_by])
            for cause in report.causes
        ]

    first, side = ("vision/first", "8"), ("vision/side", "2")
    own = [("vision/leaf", [first]), ("vision/top", [first, side])]
    assert held(await scene.ask("why", "second")) == [
        *own,
        ("pool", [first, ("speech/secret", "6"), side]),
    ]
    report = await scene.ask("why", "second", tenant="vision")
    assert held(report) == [*own, ("pool", [first, side, ("Other", "6")])]
    assert not [
        word for word in ("speech", "secret", "whisper") if word in report.model_dump_json()
    ]
    assert report.causes[-1].next_step == (
        f"Wait for 2 {GPU} to be freed, or ask an administrator to raise the capability of "
        '"pool" to 18.'
    )


async def test_a_shared_cluster_queue_shows_a_tenant_only_its_own_jobs(scene):
    queue(scene.story, "pool", capability=16)
    scene.job("vision/own", "pool", "Running", on=[0])
    scene.job("speech/whisper", "pool", "Running", on=[1])
    scene.job("vision/next", "pool")
    for tenant, other in ((None, ("Namespace", "speech")), ("vision", ("Other", None))):
        (cause,) = (await scene.ask("why", "next", tenant=tenant)).causes
        assert {(each.kind, each.name) for each in cause.held_by} == {
            ("PodGroup", "vision/own"),
            other,
        }


async def test_a_holder_is_shown_by_its_jobs_name(scene):
    queue(scene.story, "pool", capability=8)
    scene.job("vision/train-4f1c", "pool", "Running", on=[0], job="train")
    scene.job("vision/next", "pool")
    (cause,) = (await scene.ask("why", "next")).model_dump(mode="json")["causes"]
    assert cause["held_by"][0]["name"] == "vision/train-4f1c"
    assert holders_text(cause) == "vision/train (8)"


async def test_the_cluster_queue_is_named_when_its_capability_is_the_limit(scene):
    queue(scene.story, "pool", capability=16)
    namespace_queue(scene.story, "vision/main", "pool")
    namespace_queue(scene.story, "speech/idle", "pool", guarantee=8)
    scene.job("vision/first", "vision/main", "Running", on=[0])
    scene.job("vision/second", "vision/main")
    (cause,) = (await scene.ask("why", "second", tenant="vision")).causes
    assert (cause.reason, cause.queue) == ("AncestorFull", "pool")
    assert (cause.held_by[-1].kind, cause.held_by[-1].amount) == ("Guarantees", "8")


async def test_only_a_queue_that_the_scheduler_sees_as_closed_is_blamed(scene):
    namespace_queue(scene.story, "vision/main", "pool", capability=8)
    closing = NamespaceQueueFact(
        "pool", state="Closing", conditions=READY, granted=GrantFact("pool"), **limits(8)
    )
    scene.story.see(at(1), "vision", "main", closing, uid="NamespaceQueue-vision-main")
    scene.job("vision/first", "vision/main", "Running", on=[0])
    scene.job("vision/second", "vision/main")
    queue(scene.story, "pool", state="Closing")
    assert await scene.reasons("second") == [("QueueFull", "vision/main")]
    namespace_queue(scene.story, "vision/main", "pool", state="Closing")
    assert await scene.reasons("second") == [("QueueClosed", "pool")]


async def test_a_podgroup_on_a_parent_stops_everyone(scene):
    scene.leaf("child")
    scene.leaf("elsewhere", "root")
    scene.job("speech/stray", "pool")
    scene.job("vision/job", "elsewhere")
    assert await scene.reasons("job") == [("SchedulerStopped", "pool")]
    assert await scene.reasons("job", tenant="vision") == [("SchedulerStopped", None)]


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        ("{name: overcommit, arguments: {overcommit-factor: 2}}, {name: capacity}", (True, 2)),
        ("{name: overcommit, arguments: {overcommit-factor: 0.5}}", (False, 1.2)),
        ("{name: overcommit, arguments: [1]}", (False, 1.2)),
        ("{name: capacity}]}, {plugins: [{name: overcommit}", (True, None)),
        ("{name: capacity, enableJobEnqueued: false}", (False, None)),
    ],
)
def test_which_plugins_decide_on_admission(tiers, expected):
    text = f"{{actions: 'enqueue, allocate', tiers: [{{plugins: [{tiers}]}}]}}"
    plugins = SchedulerPlugins.of(SchedulerConfig.of_text(text))
    assert (plugins.queues_admit, plugins.overcommit_factor) == expected
