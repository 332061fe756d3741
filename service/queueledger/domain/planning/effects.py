"""What a change does to running and waiting jobs, found by running the model of the scheduler."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from enum import StrEnum

from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.quantities import NANO, Resources, quantity_text, quantity_texts, total
from queueledger.domain.scheduling.cycle import Cycle, Job
from queueledger.domain.scheduling.state import PODS, ClusterState, Key, Pod

# One cycle evicts, and the next binds.
_MOST_CYCLES = 4
MAX_PODS_TO_COME = 10_000
"""For each namespace. A tenant can write any minMember without creating a pod."""


class Outcome(StrEnum):
    EVICTED = "Evicted"
    NEVER_FITS = "NeverFits"
    HELD_BACK = "HeldBack"
    OVER_LIMIT = "OverLimit"
    STARTS = "Starts"
    WAITS = "Waits"


@dataclass(frozen=True)
class Effect:
    job: str
    queue: str
    outcome: Outcome
    detail: str


@dataclass(frozen=True)
class Exposure:
    """The most that reclaim could take from one queue, once others ask for their share."""

    queue: str
    pods: int
    resources: dict[str, str]
    cause: str


class _Future:
    """Where the scheduler comes to rest if no job arrives or ends."""

    def __init__(self, state: ClusterState) -> None:
        self.started: Counter[Key] = Counter()
        self.evicted: defaultdict[Key, list[str]] = defaultdict(list)
        """For each evicted pod of a PodGroup, the job that takes its place."""
        pods = {pod.key: pod for pod in (*state.pods, *_pods_to_come(state)) if not pod.deleted}
        self.now = Cycle(replace(state, pods=list(pods.values())))
        for _ in range(_MOST_CYCLES):
            cycle = Cycle(replace(state, pods=list(pods.values()))).run()
            for pod, node in cycle.bindings:
                pods[pod.key] = replace(pod, node=node, phase="Running")
                self.started[pod.key[0], pod.group] += 1
            for pod, taker in cycle.evictions:
                del pods[pod.key]
                self.evicted[pod.key[0], pod.group].append(f"{taker.key[0]}/{taker.job}")
            if not (cycle.bindings or cycle.evictions):
                break
            state = replace(
                state, groups=[replace(j.group, phase=j.phase) for j in cycle.jobs.values()]
            )


def _pods_to_come(state: ClusterState) -> list[Pod]:
    """A Job has no pods until its PodGroup is admitted. They are taken to be of equal size."""
    have = {(pod.key[0], pod.group) for pod in state.pods}
    pods, room = [], defaultdict[str, int](lambda: MAX_PODS_TO_COME)
    for group in state.groups:
        namespace, name = group.key
        fits = 0 < group.min_member <= min(state.size.get(PODS, 0) // NANO, room[namespace])
        if group.key not in have and group.phase in ("Pending", "Inqueue") and fits:
            room[namespace] -= group.min_member
            each = {n: amount // group.min_member for n, amount in group.min_resources.items()}
            request = each | {PODS: NANO}
            for at in range(group.min_member):
                pods.append(Pod((namespace, f"{name}/{at}"), "", name, request, "", {}, "", False))
    return pods


def effects_of(before: Snapshot, after: Snapshot) -> list[Effect]:
    """The worst first. Jobs that run on as before are left out."""
    old, new = _Future(before.state), _Future(after.state)
    effects = [
        Effect(f"{key[0]}/{job.group.job}", after.shown(job.group.queue), *found)
        for key, job in new.now.jobs.items()
        if (found := _effect(job, old, new, after))
    ]
    return sorted(effects, key=lambda each: (list(Outcome).index(each.outcome), each.job))


def _effect(job: Job, old: _Future, new: _Future, after: Snapshot) -> tuple[Outcome, str] | None:
    key, queue = job.group.key, job.group.queue
    if len(takers := new.evicted[key]) > len(old.evicted[key]):
        whole = "; that breaks its gang" if job.ready - len(takers) < job.group.min_member else ""
        return Outcome.EVICTED, f"loses {len(takers)} of {job.ready} pods to {takers[0]}{whole}"
    minimum = job.group.min_resources
    if (limit := _limit(new, queue, minimum, after)) and not _limit(old, queue, minimum, after):
        if job.held:
            return Outcome.OVER_LIMIT, f"keeps running, but could not start again: {limit}"
        return Outcome.NEVER_FITS, f"can never start: {limit}"
    if more := new.started[key] - old.started[key]:
        if more > 0:
            return (
                Outcome.STARTS,
                f"{new.started[key]} of its {len(job.waiting)} waiting pods start",
            )
        return Outcome.HELD_BACK, f"{-more} of its pods would have started, and now wait"
    if job.held and (limit := _excess(new, job, after)) and not _excess(old, job, after):
        return Outcome.OVER_LIMIT, f"keeps running, but no new pod starts: {limit}"
    if len(job.waiting) > new.started[key]:
        return Outcome.WAITS, f"{len(job.waiting) - new.started[key]} pods wait, as they do now"
    return None


def _limit(future: _Future, queue: str, wanted: Resources, after: Snapshot) -> str:
    policy = future.now.policy
    for name in policy.path(queue):
        if text := _beyond(future, name, wanted, after):
            return f"it needs {text}"
    return ""


def _excess(future: _Future, job: Job, after: Snapshot) -> str:
    policy = future.now.policy
    for name in policy.path(job.group.queue):
        held = {resource: policy.allocated[name][resource] for resource in job.held}
        if text := _beyond(future, name, held, after):
            return f"the queue holds {text}"
    return ""


def _beyond(future: _Future, queue: str, amounts: Resources, after: Snapshot) -> str:
    for resource, most in future.now.policy.ceilings.get(queue, {}).items():
        if resource != PODS and amounts.get(resource, 0) > most:
            return (
                f"{quantity_text(amounts[resource])} {resource}, and "
                f'"{after.shown(queue)}" allows {quantity_text(most)}'
            )
    return ""


def exposures(snapshot: Snapshot) -> list[Exposure]:
    state, tree = snapshot.state, snapshot.tree
    if not state.config.reclaims:
        return []
    cycle = Cycle(state)
    policy = cycle.policy
    running: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in cycle.evictable():
        running[cycle.job_of(pod).group.queue].append(pod)
    found = []
    for queue, pods in sorted(running.items()):
        # A sibling with a share of its own is not held back by the parent's.
        siblings = (n for n in tree.children(tree.parent(queue)) if policy.deserved.get(n))
        rivals = ["", next((name for name in siblings if name != queue), "")]
        victims = max((cycle.victims(rival, state.size, pods) for rival in rivals), key=len)
        if not victims:
            continue
        taken = total(pod.request for pod in victims)
        owners = policy.path(queue)[: state.config.reclaim_level + 1]
        if state.config.overriding_plugins:
            cause = "reclaim ignores shares"
        elif owner := next((name for name in owners if policy.deserved.get(name)), ""):
            cause = f'beyond the share of "{snapshot.shown(owner)}"'
        else:
            cause = "it has no share"
        del taken[PODS]
        found.append(Exposure(snapshot.shown(queue), len(victims), quantity_texts(taken), cause))
    return found
