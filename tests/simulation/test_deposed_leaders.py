"""What a queue reconciler can still do after it has been replaced."""

from collections import defaultdict
from itertools import groupby

import pytest

from tests.simulation import queues
from tests.simulation.checker import ViolationError
from tests.simulation.world import GPU, stamp


class QueueScenario(queues.Run):
    """No random edits or faults. `written` has the objects by action, such as "wrote queues"."""

    def __init__(self, **options):
        self.written = defaultdict(list)
        super().__init__(
            0, lambda what, obj: self.written[what.split(maxsplit=1)[1]].append(obj), **options
        )

    def _act(self):
        pass

    _strike = _act


def test_a_leader_whose_watches_are_behind_brings_no_withdrawn_grant_back():
    """A paused leader wakes, and still sees the queue and mirror that its successor has deleted."""
    run = QueueScenario()
    api, spec = run.api, {"parent": "cluster/research", "deserved": {GPU: "4"}}

    def delete_unseen():
        for plural in ("queues", "namespacequeues"):
            api.break_watches("silent", plural)
        queue = api.objects["namespacequeues"]["a", "p"]
        metadata = queue["metadata"] | {"deletionTimestamp": stamp(20)}
        api.store("namespacequeues", {**queue, "metadata": metadata})
        run._leaders[0].pause(2)
        run._lead()

    metadata = {"namespace": "a", "name": "p"}
    run.loop.at(1, api.store, "namespacequeues", {"metadata": metadata, "spec": spec})
    run.loop.at(20, delete_unseen)
    run.loop.at(30, lambda: run._leaders[0].kill())
    run.play()
    is_granted = (bool(each["status"]["grants"]) for each in run.written["wrote queuegrants"])
    assert [granted for granted, _ in groupby(is_granted)] == [True, False]
    trees = (
        each for each in run.written["wrote queuetrees"] if each["metadata"]["name"] == "research"
    )
    has_share = (bool(each["status"].get("shares")) for each in trees)
    assert [held for held, _ in groupby(has_share)] == [False, True, False]
    assert [each["metadata"]["name"] for each in run.written["removed queues"]] == ["nq.a.p"]


def create(run, namespace, gpus):
    spec = {"parent": "cluster/research", "deserved": {GPU: str(gpus)}}
    metadata = {"namespace": namespace, "name": "p"}
    run.api.store("namespacequeues", {"metadata": metadata, "spec": spec})


def delete(run, namespace):
    queue = run.api.objects["namespacequeues"][namespace, "p"]
    metadata = queue["metadata"] | {"deletionTimestamp": stamp(int(run.loop.now))}
    run.api.store("namespacequeues", {**queue, "metadata": metadata})


def test_a_leader_that_has_missed_a_deletion_does_not_grant_the_queue_again():
    """It sees the QueueGrant emptied and the mirror removed, but still has the NamespaceQueue."""
    run = QueueScenario()

    def delete_unseen():
        run.api.break_watches("silent", "namespacequeues")
        delete(run, "a")
        run._lead()

    run.loop.at(1, create, run, "a", 4)
    run.loop.at(20, delete_unseen)
    run.play()
    assert [each["metadata"]["name"] for each in run.written["removed queues"]] == ["nq.a.p"]


class LateApi(queues.WritableApi):
    """Holds back the first creation of a mirror until namespace b's has been created."""

    held = None

    def receive(self, *request):
        method, _, body, _ = request[2:]
        name = body["metadata"].get("name") if method == "POST" else None
        if name == "nq.a.p" and not self.held:
            self.held = request
            return
        super().receive(*request)
        if name == "nq.b.p":
            super().receive(*self.held)


class LateApiWithoutFence(LateApi):
    def check_fence(self, *_):
        pass


def give_the_share_to_another(api, lag=0):
    run = QueueScenario(api=api)
    run.loop.at(5, create, run, "a", 8)
    run.loop.at(8, lambda: (run._leaders[0].kill(), run._lead()))
    run.loop.at(10, create, run, "b", 8)
    run.loop.at(11, setattr, run.api, "fence_lag", lag)
    run.loop.at(12, delete, run, "a")
    return run.play()


@pytest.mark.parametrize("lag", [0, 5])
def test_a_late_creation_is_refused_once_its_share_is_another_namespace_s(lag):
    assert give_the_share_to_another(LateApi, lag)["late creations refused"] == 1


def test_removing_the_fence_is_caught():
    with pytest.raises(ViolationError, match=r"is gone|oversubscribed"):
        give_the_share_to_another(LateApiWithoutFence)
