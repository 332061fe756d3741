import msgspec

from queueledger.collector.metadata import CustomObject
from queueledger.collector.queue_names import QueueNames
from queueledger.kube.resources import QUEUES


async def test_a_list_of_queues_during_a_look_up_does_not_make_one_seem_missing():
    class Cluster:
        async def get(self, _resource, name):
            if name == "second" and not lists:
                lists.append(names.forget_all(QUEUES))
            return {"metadata": {"name": name}}

    def group(queue):
        metadata = {"name": "job", "namespace": "a", "uid": "1", "resourceVersion": "1"}
        metadata["creationTimestamp"] = "2026-03-01T00:00:00Z"
        return msgspec.convert({"metadata": metadata, "spec": {"queue": queue}}, CustomObject)

    names, lists, groups = QueueNames(Cluster()), [], [group("first"), group("second")]
    await names.look_up(groups)
    assert (len(lists), [*map(names.is_missing, groups)]) == (1, [False, False])
