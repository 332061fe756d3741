import uuid
from contextlib import suppress

import asyncpg
import pytest

from queueledger.domain.accounting.facts import Condition, GrantFact, NamespaceQueueFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.queues.pending_order import Priorities
from queueledger.domain.queues.references import mirror_name
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.queue_queries.index_loader import IndexLoader
from queueledger.queue_queries.queries import QueueQueries
from queueledger.queue_queries.scheduler_config import Scheduling
from tests.queue_queries.scene import limits, namespace_queue, queue, running, two_tenants, waiting
from tests.support.objects import GPU, unique
from tests.support.story import Ledger, Story, at

VISION = {"vision": ("vision", "vision")}


@pytest.fixture(scope="module")
async def ledger(postgres):
    """Shared: each test's story is that of a cluster of its own."""
    name = f"queries{uuid.uuid4().hex}"
    connection = await asyncpg.connect(postgres.url)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    async with Ledger.open(postgres.url_of(name)) as opened:
        yield opened


@pytest.fixture
def story():
    story = Story(unique("cluster"))
    two_tenants(story)
    return story


@pytest.fixture
def ask(ledger, story):
    loader = IndexLoader(ledger.database, story.cluster)

    async def ask(question, *arguments, scopes=None, hierarchical=True, **options):
        await ledger.tell(story)
        scopes = scopes and {name: TenantScope(story.cluster, *own) for name, own in scopes.items()}
        scheduling = Scheduling(
            Priorities({"urgent": 100, "idle": -1}), SchedulerPlugins(hierarchical=hierarchical)
        )
        queries = QueueQueries(loader, scheduling, scopes)
        return await getattr(queries, question)(*arguments, **options)

    return ask


def gpus(report):
    return [
        (row.name, row.depth, row.allocated.get(GPU), (row.headroom or {}).get(GPU))
        for row in report.rows
    ]


async def reasons(ask, name, **options):
    return [(each.reason, each.queue) for each in (await ask("why", name, **options)).causes]


async def test_the_tree_sums_descendants_and_finds_the_least_room(ask):
    report = await ask("queues")
    assert gpus(report) == [
        ("root", 0, "13", None),
        ("finance", 1, None, "2"),
        ("research", 1, "13", "3"),
        ("speech/secret", 2, "6", "3"),
        ("vision/all", 2, "7", "3"),
        ("vision/dev", 3, "2", "0"),
        ("vision/train", 3, "5", "3"),
    ]
    assert [row.limited_by[GPU] for row in report.rows[-2:]] == ["vision/dev", "research"]
    assert report.rows[2].counts.running == 3
    assert "nq." not in report.model_dump_json()


async def test_idle_guarantees_and_admitted_groups_take_room(ask, story):
    story.pod(at(2), "speech", "whisper-0", 6, group="whisper", phase="Succeeded")
    rooms = {name: room for name, _, _, room in gpus(await ask("queues"))}
    assert (rooms["research"], rooms["vision/all"], rooms["vision/train"]) == ("9", "5", "5")
    waiting(story, "vision/next", "vision/train", 4, phase="Inqueue")
    assert gpus(await ask("queues", queue="vision/train")) == [("vision/train", 3, "5", "1")]
    waiting(story, "vision/huge", "vision/train", 12)
    cause, full = (await ask("why", "huge")).causes
    assert (cause.reason, cause.queue) == ("GangTooLarge", "research")
    assert cause.message == (
        f'Ancestor queue "research" allows at most 11 {GPU} and the gang needs 12. '
        "Its capability is 16, of which other queues' guarantees keep 5."
    )
    assert (full.reason, full.queue) == ("AncestorFull", "vision/all")
    assert await reasons(ask, "next") == [("NoLimitReached", None)]


async def test_without_hierarchy_only_a_queues_own_capability_binds(ask):
    rooms = {name: room for name, _, _, room in gpus(await ask("queues", hierarchical=False))}
    assert (rooms["vision/train"], rooms["vision/dev"]) == (None, "0")


async def test_a_spec_that_is_not_in_force_gives_and_takes_nothing(ask, story):
    before = gpus(await ask("queues"))
    edited = NamespaceQueueFact("research", granted=GrantFact("research"), **limits(guarantee=99))
    story.see(at(3), "speech", "secret", edited)
    refused = [Condition("Ready", "False", "NamespaceNotAllowed", "finance does not allow vision")]
    wish = NamespaceQueueFact("finance", conditions=refused, **limits(guarantee=2))
    story.see(at(3), "vision", "wish", wish)
    waiting(story, "vision/hopeful", "vision/wish", 1, hour=3)
    after = gpus(await ask("queues"))
    assert after == [*before[:2], ("vision/wish", 2, None, None), *before[2:]]
    assert "finance" not in [row.name for row in (await ask("queues", scopes=VISION)).rows]
    report = await ask("why", "hopeful")
    assert report.podgroup.position is None
    assert report.causes[0].message.endswith("not ready: finance does not allow vision")


async def test_hierarchy_annotations_cycles_and_missing_parents(ask, story):
    for name, path, weights in (("ml", "root/sci/ml", "1/3/2"), ("bio", "root/sci/bio", "1/3/5")):
        hdrf = {"volcano.sh/hierarchy": path, "volcano.sh/hierarchy-weights": weights}
        queue(story, name, "", annotations=hdrf)
    running(story, "vision/fold", "bio", 1)
    for name, parent in (("hen", "egg"), ("egg", "hen"), ("orphan", "gone")):
        queue(story, name, parent, capability=1)
    rows = (await ask("queues", queue="(root/sci)")).rows
    assert [(row.name, row.weight, row.allocated) for row in rows] == [
        ("(root/sci)", "3", {GPU: "1"}),
        ("bio", "5", {GPU: "1"}),
        ("ml", "2", {}),
    ]
    assert [(name, depth) for name, depth, *_ in gpus(await ask("queues"))[-3:]] == [
        ("orphan", 0),
        ("egg", 0),
        ("hen", 1),
    ]


async def test_one_line_for_each_cluster_queue_by_priority_share_and_age(ask, story):
    namespace_queue(story, "speech/fast", "research", priority=5)
    sla = {"volcano.sh/sla-waiting-time": "1h30m"}
    waiting(story, "vision/old", "vision/train", 4, hour=2, annotations=sla)
    waiting(story, "speech/middle", "speech/secret", 4, hour=3, phase="")
    waiting(story, "vision/young", "vision/dev", 1, hour=4, annotations={"sla-waiting-time": "9"})
    waiting(story, "vision/rush", "vision/train", 4, hour=5, priority_class="urgent")
    waiting(story, "speech/express", "speech/fast", 4, hour=6, priority_class="idle")
    waiting(story, "speech/books", "finance", 1)
    waiting(story, "speech/lost", "nowhere", 1)
    rows = (await ask("pending")).rows
    assert [(row.line, row.position, row.name) for row in rows] == [
        ("research", 1, "express"),
        ("finance", 1, "books"),
        *(("research", at, name) for at, name in enumerate(ORDER, 2)),
        (None, None, "lost"),
    ]
    assert [(row.name, row.sla_seconds) for row in rows if row.sla_breached] == [("old", 5400)]
    assert rows[3].needs == {GPU: "4"}
    page = await ask("pending", queue="vision/all", offset=1, limit=1)
    assert ([row.position for row in page.rows], page.total, page.next_offset) == ([4], 3, 2)
    own = await ask("pending", scopes=VISION)
    assert [(row.position, row.line_length) for row in own.rows] == [(3, 5), (4, 5), (5, 5)]
    assert (await ask("pending", scopes=VISION, queue="speech/secret")).total == 0


ORDER = ["middle", "rush", "old", "young"]


async def test_each_cause(ask, story):
    namespace_queue(story, "vision/shut", "vision/all", state="Closing")
    said = [Condition("Unschedulable", "True", "", "0/8 nodes fit in nq.vision.train")]
    waiting(story, "vision/own", "vision/dev", 1)
    waiting(story, "vision/above", "vision/train", 4)
    waiting(story, "vision/gang", "vision/dev", 3)
    waiting(story, "vision/closed", "vision/shut", 1)
    waiting(story, "vision/inner", "vision/all", 1)
    waiting(story, "vision/nodes", "vision/train", conditions=said)
    waiting(story, "vision/short", "vision/train", phase="Inqueue", min_member=3)
    waiting(story, "vision/bare-0a1b", "vision/train", phase="Inqueue", min_member=2, job="bare")
    for index in range(3):
        story.pod(at(2), "vision", f"bare-{index}", 2, group="bare-0a1b", node="", phase="Pending")
    expected = {
        "own": ("QueueFull", "vision/dev"),
        "above": ("AncestorFull", "research"),
        "gang": ("GangTooLarge", "vision/dev"),
        "closed": ("QueueClosed", "vision/shut"),
        "inner": ("QueueHasChildren", "vision/all"),
        "nodes": ("SchedulerMessage", None),
        "short": ("GangIncomplete", None),
        "bare": ("AncestorFull", "research"),
        "big": ("NotWaiting", None),
    }
    assert {name: await reasons(ask, name) for name in expected} == {
        name: [cause] for name, cause in expected.items()
    }
    assert (await ask("why", "above")).causes[0].message == (
        f'Ancestor queue "research" has 3 {GPU} left and the gang needs 4. Its capability is 16.'
    )
    assert (await ask("why", "nodes")).causes[0].message.endswith("fit in vision/train")
    waiting(story, "speech/own", "speech/secret")
    with pytest.raises(InputError, match='"speech/own" or "vision/own"'):
        await ask("why", "own")


async def test_a_tenant_learns_no_name_of_anothers(ask, story):
    said = [Condition("Unschedulable", "True", "", "lost to nq.speech.secret and speech/secret")]
    waiting(story, "vision/job", "vision/train", 4, conditions=said)
    waiting(story, "speech/rival", "speech/secret", 4, hour=1.5)
    tree = await ask("queues", scopes=VISION)
    assert gpus(tree) == [
        ("root", 0, "7", None),
        ("research", 1, "7", None),
        ("vision/all", 2, "7", "3"),
        ("vision/dev", 3, "2", "0"),
        ("vision/train", 3, "5", "3"),
    ]
    assert (tree.rows[1].capability, tree.rows[1].counts.pending) == ({GPU: "16"}, 1)
    reports = tree, await ask("pending", scopes=VISION), await ask("why", "job", scopes=VISION)
    text = "".join(report.model_dump_json() for report in reports)
    assert not [word for word in ("speech", "secret", "rival", "finance") if word in text]
    assert reports[2].podgroup.position == 2
    with pytest.raises(NotFoundError):
        await ask("why", "rival", scopes=VISION)
    with pytest.raises(NotFoundError):
        await ask("queues", queue="speech/secret", scopes=VISION)


@pytest.mark.parametrize("spelling", ["speech/{}", "nq.speech.{}"])
async def test_anothers_queue_looks_like_one_that_does_not_exist(ask, story, spelling):
    answers = []
    for name in ("secret", "absent"):
        waiting(story, f"vision/to-{name}", spelling.format(name), 1)
        report = await ask("why", f"to-{name}", scopes=VISION)
        report.podgroup.waited_seconds = 0
        answers.append(report.model_dump_json().replace(name, "x"))
    assert answers[0] == answers[1]
    assert "QueueNotFound" in answers[0]
    assert (await ask("queues", scopes=VISION)).total == 5


LONG = "long-" * 12 + "name"


@pytest.mark.parametrize("scopes", [None, VISION])
async def test_every_spelling_of_a_queue(ask, story, scopes):
    namespace_queue(story, f"vision/{LONG}", "vision/all")
    waiting(story, "vision/one", "vision/train", 1)
    waiting(story, "vision/two", f"vision/{LONG}", 1)
    spellings = {
        "vision/train": ["namespace/train", "nq.vision.train"],
        "vision/all": ["namespace/all", "nqp.vision.all"],
        f"vision/{LONG}": [mirror_name("vision", LONG)],
        "research": ["cluster/research"],
    }
    for name, others in spellings.items():
        for question in ("queues", "pending"):
            found = []
            for text in (name, *others):
                namespace = "vision" if scopes or text.startswith("namespace/") else ""
                options = {"namespace": namespace, "scopes": scopes}
                expected = await ask(question, queue=name, **options)
                report = await ask(question, queue=text, **options)
                found += report.rows
                assert [row.name for row in report.rows] == [row.name for row in expected.rows]
            assert found
    for question in ("queues", "pending"):
        with pytest.raises(InputError, match="--namespace"):
            await ask(question, queue="namespace/train", scopes=scopes)


async def test_no_spelling_reveals_anothers_queue(ask, story):
    spellings = [f"speech/{LONG}", f"nq.speech.{LONG}", mirror_name("speech", LONG), "cluster/hr"]

    async def answers():
        for text in spellings:
            with pytest.raises(NotFoundError) as error:
                await ask("queues", queue=text, scopes=VISION)
            yield str(error.value), await ask("pending", queue=text, scopes=VISION)

    before = [each async for each in answers()]
    queue(story, "hr")
    namespace_queue(story, f"speech/{LONG}", "hr")
    waiting(story, "speech/job", f"speech/{LONG}", 1)
    assert [each async for each in answers()] == before


async def test_a_new_tenant_sees_each_earlier_job_from_when_it_pays_for_it(ask, story):
    heir, names = {"vision": ("vision", "heir")}, ("runs", "ends", "ended", "waits", "partial")
    for name in ("runs", "ends"):
        running(story, f"vision/{name}", "vision/train", 1)
    story.group(at(2), "vision", "ended", "vision/train", "Completed")
    for name in ("waits", "partial"):
        waiting(story, f"vision/{name}", "vision/train", 1)
    story.pod(at(2), "vision", "partial-0", group="partial", scheduled_at=at(2))
    story.namespace(at(3), "vision", "heir", uid="vision")
    story.group(at(4), "vision", "ends", "vision/train", "Completed")
    story.pod(at(4), "vision", "ends-0", group="ends", phase="Succeeded", finished_at=at(4))

    async def visible():
        found = []
        for name in names:
            with suppress(NotFoundError):
                found.append((await ask("why", name, scopes=heir)).podgroup.name)
        return found

    assert await visible() == ["runs", "ends", "partial"]
    waiting(story, "vision/waits", "vision/train", 1, hour=5, phase="Inqueue")
    assert await visible() == ["runs", "ends", "waits", "partial"]


async def test_what_an_earlier_tenant_or_namespace_left_is_hidden(ask, story):
    waiting(story, "vision/before", "vision/train", 4, hour=2)
    heir = {"vision": ("vision", "heir")}
    assert (await ask("queues", scopes=heir)).rows == []  # The ledger has not heard yet.
    story.namespace(at(3), "vision", "heir", uid="vision")
    waiting(story, "vision/after", "vision/train", 4, hour=4)
    assert [(r.name, r.position) for r in (await ask("pending", scopes=heir)).rows] == [
        ("after", 2)
    ]
    counts = (await ask("queues", scopes=heir)).rows[0].counts
    assert (counts.pending, counts.running) == (1, 2)
    with pytest.raises(NotFoundError):
        await ask("why", "before", scopes=heir)

    story.namespace(at(5), "vision", "heir", uid="vision", removed=True)
    story.namespace(at(6), "vision", "heir", uid="second")
    namesake = {"vision": ("second", "heir")}
    assert (await ask("queues", scopes=namesake)).rows == []
    assert (await ask("pending", scopes=namesake)).rows == []
