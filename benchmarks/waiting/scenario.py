"""Random trees and loads. Nothing here knows how the scheduler or queueledger would judge them."""

import random
from dataclasses import dataclass, field

from tests.support.objects import GPU

NODES, NODE_GPUS, NODE_CORES = 4, 8, 64
MODES = {"hierarchy": 6, "proportion": 3, "flat": 1}
PRIORITY_CLASSES = {"low": -10, "high": 10}


@dataclass
class Job:
    name: str
    queue: str
    replicas: int
    gang: int
    gpus: int
    cores: int
    priority: str = ""
    nodes: list[str] = field(default_factory=list)
    """Where its first pods run from the start."""
    pods_after_admission: bool = False
    """As for a Volcano Job. Other operators create their pods at once."""
    has_minimum: bool = True
    absent: int = 0
    """Pods that nobody creates."""
    finished: int = 0
    has_wrong_selector: bool = False

    def requests(self, pods=1):
        return {GPU: str(self.gpus * pods), "cpu": str(self.cores * pods)}


class Scenario:
    def __init__(self, seed, number):
        self.number = number
        self.random = chance = random.Random(f"{seed}/{number}")
        self.mode = chance.choices(list(MODES), list(MODES.values()))[0]
        self.overcommit = chance.choice([1.2, 1.2, 1.0, None])
        self.queues, self.leaves, self.jobs, self.foreign = {}, [], [], []
        whole = NODES * NODE_GPUS
        self._add_children("root", whole, whole // 2, 3 if self.mode == "hierarchy" else 1)
        self.closed = [leaf for leaf in self.leaves if chance.random() < 0.05]
        self._fill_nodes()
        for _ in range(chance.randint(4, 7)):
            self.jobs.append(self._waiting_job())

    def _add_children(self, parent, deserved, guarantee, levels):
        chance = self.random
        count = chance.randint(1 if levels == 3 else 2, 4 if self.mode != "hierarchy" else 2)
        for _ in range(count):
            name = f"t{self.number}-{chance.choice('abcdef')}{len(self.queues)}"
            own = chance.randint(1, max(deserved // count, 1)) * (chance.random() < 0.8)
            own = min(own, deserved // count)
            kept = min(chance.randint(1, 6), own, guarantee // count) * (chance.random() < 0.35)
            spec = {"parent": parent, "weight": chance.randint(1, 4)}
            if own:
                spec["deserved"] = {GPU: str(own)}
                if chance.random() < 0.25:
                    spec["deserved"]["cpu"] = str(own * 4)
            if kept:
                spec["guarantee"] = {"resource": {GPU: str(kept)}}
            if chance.random() < 0.5:
                spec["capability"] = {GPU: str(chance.randint(max(own, 4), 10 + 8 * levels))}
                if chance.random() < 0.25:
                    spec["capability"]["cpu"] = str(max(own * 4, chance.randint(16, 96)))
            if chance.random() < 0.12:
                spec["priority"] = chance.randint(1, 2)
            self.queues[name] = spec
            if levels == 3 or (levels == 2 and chance.random() < 0.5):
                self._add_children(name, own, kept, levels - 1)
            else:
                self.leaves.append(name)

    def _job(self, **fields):
        chance = self.random
        name = f"t{self.number}-{chance.choice('abcdef')}{len(self.jobs)}-{chance.randrange(999)}"
        priority = chance.choice(["", "", "", *PRIORITY_CLASSES])
        cores = chance.choice([1, 2, 4, 8])
        return Job(name, chance.choice(self.leaves), cores=cores, priority=priority, **fields)

    def _fill_nodes(self):
        chance = self.random
        for node in map(node_name, range(NODES)):
            free = NODE_GPUS - chance.choice([0, 0, 0, 1, 2])
            while free:
                gpus = min(chance.choice([2, 4, 4, 8]), free)
                free -= gpus
                if chance.random() < 0.08:
                    self.foreign.append((node, gpus))
                else:
                    replicas = chance.choice([1, 1, 1, 1, 1, 2])
                    self.jobs.append(self._job(replicas=replicas, gang=1, gpus=gpus, nodes=[node]))

    def _waiting_job(self):
        chance = self.random
        replicas = chance.choice([1, 1, 1, 2, 2, 3])
        gang = chance.choice([replicas, replicas, 1])
        job = self._job(replicas=replicas, gang=gang, gpus=chance.choice([1, 2, 2, 4, 4, 8]))
        match chance.choices(["job", "pods", "bare", "short", "huge", "done"], [9, 8, 1, 1, 1, 1]):
            case ["job"]:
                job.pods_after_admission = True
            case ["bare"]:
                job.has_minimum = False
            case ["short"]:
                job.replicas, job.gang, job.absent = replicas + 1, replicas + 1, 1
            case ["huge"]:
                job.replicas, job.gang, job.gpus = chance.choice([(5, 5, 8), (1, 1, 12)])
            case ["done"]:
                job.replicas, job.gang, job.finished = 2, 1, 1
        job.has_wrong_selector = not job.pods_after_admission and chance.random() < 0.05
        return job


def node_name(number):
    return f"node-{number}"
