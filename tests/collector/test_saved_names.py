"""The names' state goes into every checkpoint, so no number of namespaces may make it large."""

import msgspec

from queueledger.collector.checkpoint import Checkpoint, copy_for_lease
from queueledger.collector.invented_names import MAX_MISSING_QUEUES, InventedNames, NameState
from queueledger.domain.accounting.facts import PodFact, PodGroupFact
from queueledger.domain.resource_names import MAX_INVENTED, OTHER
from tests.support.invented_names import invented

FPGA = "example.com/fpga"


def requests(names, namespace, wanted):
    return names.bound(namespace, PodFact(requests=dict(wanted)), []).requests


def use_up_limits(names, namespace):
    requests(names, namespace, invented(namespace, MAX_INVENTED))
    for number in range(MAX_MISSING_QUEUES):
        group = PodGroupFact(queue=f"{namespace}/{number}", queue_is_missing=True)
        names.bound(namespace, group, [])


def restarted(names):
    checkpoint = msgspec.json.encode(Checkpoint(names=names.saved()))
    assert copy_for_lease(checkpoint) == checkpoint
    return InventedNames(Checkpoint.read(checkpoint).names, print)


def test_a_thousand_full_namespaces_fit_and_cost_the_others_nothing():
    names = InventedNames(NameState({FPGA}), print)
    for number in range(1000):
        use_up_limits(names, f"full-{number}")
    requests(names, "full-999", {"late.io/device": "1"})
    requests(names, "modest", invented("modest", MAX_INVENTED))
    after = restarted(names)

    assert requests(names, "full-999", {"more.io/x": "1"}) == {OTHER: "1"}
    assert requests(after, "modest", {"more.io/x": "1", FPGA: "1"}) == {OTHER: "1", FPGA: "1"}
    after.offered(["late.io/device"])
    assert "full-999" in after.stale_namespaces(PodFact.kind)


def test_what_is_saved_follows_each_change():
    names = InventedNames(NameState(), print)
    for change in (
        lambda: use_up_limits(names, "a"),
        lambda: requests(names, "a", {FPGA: "1"}),
        lambda: names.offered([FPGA]),
        lambda: names.read_again("a", PodFact.kind),
        lambda: names.named(["a.io/0"]),
        lambda: names.queue_exists("a", "a/0"),
        lambda: names.forget("a"),
    ):
        before = restarted(names).state
        change()
        assert before != restarted(names).state == names.state
