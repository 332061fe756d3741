"""Asks the API server which queues PodGroups and Volcano Jobs use.

Volcano deletes a Job's PodGroup whenever it restarts the Job or a part of it, and terminates the
Job if it cannot make a new one. So a Job needs its queue even while it has no PodGroup.

A PodGroup is Completed whenever its scheduled pods have ended, although others may be waiting or
yet to be made. So that phase alone never shows that a queue has drained.
"""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from queueledger.domain.conditions import condition_of
from queueledger.domain.queues.model import ENDED_GROUP_PHASES, ENDED_JOB_PHASES
from queueledger.domain.queues.references import DEFAULT_QUEUE, LEAF_PREFIX, mirror_name
from queueledger.kube.client import Cluster, Object, list_if_served
from queueledger.kube.list_watch import WatchSource, list_pages
from queueledger.kube.resources import BATCH_JOBS, CRON_JOBS, JOBS, POD_GROUPS, PODS

GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
_UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"
_BATCH_JOB = BATCH_JOBS.api_version, BATCH_JOBS.kind
_FINISHING = {(each.api_version, each.kind) for each in (PODS, BATCH_JOBS, JOBS)}
"""The controllers whose end we can see. Any other may make a pod at any time."""


def queue_of(workload: Object) -> str:
    """Of a PodGroup, Job, CronJob or JobTemplate."""
    spec = workload.get("spec", {})
    return str(spec.get("jobTemplate", workload).get("spec", {}).get("queue") or DEFAULT_QUEUE)


def flow_queues(job_flow: Object) -> list[str]:
    """The queue that each step of a JobFlow sets. It is empty where the JobTemplate's applies."""
    queues = []
    for step in job_flow.get("spec", {}).get("flows") or ():
        match step:
            case {"patch": {"jobSpec": {"queue": str() as queue}}}:
                queues.append(queue)
            case _:
                queues.append("")
    return queues


def is_unfinished_job(job: Object) -> bool:
    return job.get("status", {}).get("state", {}).get("phase") not in ENDED_JOB_PHASES


async def queues_in_use(cluster: Cluster, namespace: str = "") -> set[str]:
    """The leaf mirrors that unfinished PodGroups and Jobs name, from fresh lists."""
    groups = await cluster.list(POD_GROUPS, namespace)
    jobs = filter(is_unfinished_job, await list_if_served(cluster, JOBS, namespace))
    in_use = {*map(queue_of, jobs), *(queue_of(each) for each in groups if not _is_completed(each))}
    unsure = defaultdict(list)
    for group in groups:
        if (queue := queue_of(group)).startswith(LEAF_PREFIX) and queue not in in_use:
            unsure[group["metadata"]["namespace"]].append(group)
    for own_namespace, completed in unsure.items():
        in_use.update(map(queue_of, await _still_needed(cluster, own_namespace, completed)))
    return {queue for queue in in_use if queue.startswith(LEAF_PREFIX)}


def _is_completed(pod_group: Object) -> bool:
    return pod_group.get("status", {}).get("phase") in ENDED_GROUP_PHASES


async def _still_needed(cluster: Cluster, namespace: str, completed: list[Object]) -> list[Object]:
    """Those of these Completed PodGroups that have an unfinished pod, or may get one."""
    # Jobs first: one that has finished by now makes no pod that the next list could miss.
    unfinished_jobs = set()
    if any(_controller_of(group)[0] == _BATCH_JOB for group in completed):
        jobs = WatchSource(BATCH_JOBS, _uid_if_unfinished, namespace)
        unfinished_jobs = {uid async for page, _ in list_pages(cluster, jobs) for uid in page}
    # A tenant chooses the number and size of its pods, so only one page of them is held at a time.
    pods = WatchSource(PODS, _group_of, namespace, _UNFINISHED_PODS, metadata_only=True)
    names = {group["metadata"]["name"] for group in completed}
    with_pods = {
        name async for page, _ in list_pages(cluster, pods) for name in page if name in names
    }

    def is_needed(group: Object) -> bool:
        kind, uid = _controller_of(group)
        may_get_pods = uid in unfinished_jobs or (kind is not None and kind not in _FINISHING)
        return may_get_pods or group["metadata"]["name"] in with_pods

    return list(filter(is_needed, completed))


def _uid_if_unfinished(raw: msgspec.Raw) -> str | None:
    job = msgspec.json.decode(raw, type=Object)
    ends = (condition_of(job.get("status", {}), end) for end in ("Complete", "Failed"))
    return None if any(end.get("status") == "True" for end in ends) else job["metadata"]["uid"]


def _group_of(raw: msgspec.Raw) -> str:
    metadata = msgspec.json.decode(raw, type=Object)["metadata"]
    return str(metadata.get("annotations", {}).get(GROUP_ANNOTATION, ""))


def _controller_of(pod_group: Object) -> tuple[tuple[str, str] | None, str]:
    """Its API version and kind, and its UID."""
    for owner in pod_group["metadata"].get("ownerReferences") or ():
        if owner.get("controller"):
            return (owner["apiVersion"], owner["kind"]), owner["uid"]
    return None, ""


async def queue_users(cluster: Cluster, *, cron_jobs: bool = True) -> dict[str, set[str]]:
    """By queue, the namespaces that sealing it would disturb, from fresh lists.

    A PodGroup counts in any phase, as it does for the scheduler's check of the hierarchy.
    """
    workloads = await cluster.list(POD_GROUPS)
    workloads += filter(is_unfinished_job, await list_if_served(cluster, JOBS))
    if cron_jobs:
        workloads += await list_if_served(cluster, CRON_JOBS)
    users = defaultdict(set)
    for workload in workloads:
        users[queue_of(workload)].add(workload["metadata"]["namespace"])
    return dict(users)


async def continues_a_job(cluster: Cluster, namespace: str, pod_group: Object) -> bool:
    """Whether it is the one PodGroup of an unfinished Job in the same queue.

    Anyone can write an owner reference, so only the Job itself is believed.
    """
    metadata = pod_group["metadata"]
    for owner in metadata.get("ownerReferences") or ():
        if metadata.get("name") == f"{owner['name']}-{owner['uid']}":
            job = await cluster.get(JOBS, owner["name"], namespace)
            return (
                job is not None
                and job["metadata"]["uid"] == owner["uid"]
                and queue_of(job) == queue_of(pod_group)
                and is_unfinished_job(job)
            )
    return False


def busy_among(namespace: str, names: Iterable[str], in_use: set[str]) -> set[str]:
    """Those of a namespace's NamespaceQueues whose leaf mirror is in use."""
    return {name for name in names if mirror_name(namespace, name) in in_use} if in_use else set()


async def try_submitting(cluster: Cluster, namespace: str, queue: str) -> Object:
    """What admission makes of a PodGroup in this queue, by a dry run. A refusal is raised."""
    probe = {
        "apiVersion": POD_GROUPS.api_version,
        "kind": POD_GROUPS.kind,
        "metadata": {"generateName": "probe-", "namespace": namespace},
        "spec": {"queue": queue, "minMember": 1},
    }
    path = POD_GROUPS.path(namespace)
    return await cluster.request("POST", path, probe, params={"dryRun": "All"})
