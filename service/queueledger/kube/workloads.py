"""Asks the API server which queues PodGroups and Volcano Jobs use.

Volcano deletes a Job's PodGroup whenever it restarts the Job or a part of it, and terminates the
Job if it cannot make a new one. So a Job needs its queue even while it has no PodGroup.
"""

from collections import defaultdict
from collections.abc import Iterable

from queueledger.domain.queues.model import ENDED_GROUP_PHASES, ENDED_JOB_PHASES
from queueledger.domain.queues.references import DEFAULT_QUEUE, mirror_name
from queueledger.kube.client import Cluster, Object, list_if_served
from queueledger.kube.resources import CRON_JOBS, JOBS, POD_GROUPS


def queue_of(workload: Object) -> str:
    """Of a PodGroup, Job, CronJob or JobTemplate."""
    spec = workload.get("spec", {})
    return str(spec.get("jobTemplate", workload).get("spec", {}).get("queue") or DEFAULT_QUEUE)


def is_unfinished(pod_group: Object) -> bool:
    return pod_group.get("status", {}).get("phase") not in ENDED_GROUP_PHASES


def is_unfinished_job(job: Object) -> bool:
    return job.get("status", {}).get("state", {}).get("phase") not in ENDED_JOB_PHASES


async def queues_in_use(cluster: Cluster, namespace: str = "") -> set[str]:
    """The queues that unfinished PodGroups and Jobs name, from fresh lists."""
    groups = filter(is_unfinished, await cluster.list(POD_GROUPS, namespace))
    jobs = filter(is_unfinished_job, await list_if_served(cluster, JOBS, namespace))
    return set(map(queue_of, [*groups, *jobs]))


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
