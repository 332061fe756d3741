"""The check for mirrors that nothing manages any more."""

from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.domain.queues.mirrors import mirror_of
from queueledger.kube.client import Cluster, list_if_served
from queueledger.kube.crd_mode import Mode, read_mode
from queueledger.kube.resources import QUEUES

_MOST_NAMED = 5


async def leftovers(cluster: Cluster) -> Check:
    if (mode := await read_mode(cluster)) is Mode.MIRROR:
        return
    mirrors = filter(None, map(mirror_of, await list_if_served(cluster, QUEUES)))
    if not (names := sorted(f'"{mirror.name}"' for mirror in mirrors)):
        return
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    origin, flag = "an earlier installation", ""
    if mode is Mode.NATIVE:
        origin, flag = "before Volcano had NamespaceQueues", " --mirrors-only"
    yield Finding(
        CheckResult.WARNING,
        f"mirrors are left from {origin}: {', '.join(names[:_MOST_NAMED])}{more}",
        f"let their workloads finish, then run `queueledger uninstall{flag}`",
    )
