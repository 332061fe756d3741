"""A stand-in for Volcano's queue controller, which writes each Queue's state."""

from queueledger.kube.client import Cluster, Object
from queueledger.kube.informer import Informer, ObjectKey, key_of
from queueledger.kube.resources import COMMANDS, POD_GROUPS, QUEUES
from queueledger.kube.workloads import queue_of
from queueledger.sandbox.stand_ins.base import StandIn

_WANTED = {"OpenQueue": "Open", "CloseQueue": "Closing"}


def state_of(queue: Object) -> str:
    return str(queue.get("status", {}).get("state", ""))


class StandInQueueController(StandIn):
    """Opens new Queues and obeys Commands. A closed Queue is Closing while it has PodGroups."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._queues = self._watch(
            Informer(cluster, QUEUES),
            lambda queue: self._soon(self._settle, queue["metadata"]["name"]),
        )
        self._groups = self._watch(
            Informer(cluster, POD_GROUPS), lambda group: self._soon(self._settle, queue_of(group))
        )
        self._commands = self._watch(
            Informer(cluster, COMMANDS), lambda command: self._soon(self._obey, key_of(command))
        )

    async def _obey(self, key: ObjectKey) -> None:
        command = self._commands.objects.get(key)
        if command is None or command.get("target", {}).get("kind") != QUEUES.kind:
            return
        queue = await self._cluster.get(QUEUES, command["target"]["name"])
        state = _WANTED.get(command.get("action", ""))
        if queue and state and queue["metadata"]["name"] != "root":
            await self._set_state(queue, state)
        await self._delete(COMMANDS, command)

    async def _settle(self, name: str) -> None:
        if (queue := self._queues.get(name)) is None:
            return
        if not state_of(queue):
            await self._set_state(queue, "Open")
        elif state_of(queue) == "Closing" and name not in map(
            queue_of, self._groups.objects.values()
        ):
            await self._set_state(queue, "Closed")

    async def _set_state(self, queue: Object, state: str) -> None:
        status = {"allocated": {}, **queue.get("status", {}), "state": state}
        written = await self._cluster.replace(QUEUES, {**queue, "status": status}, "status")
        self._queues.remember(written)
