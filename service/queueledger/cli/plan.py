"""`queueledger plan`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from queueledger.cli.flags import Several, Switch
from queueledger.cli.output import print_json
from queueledger.cli.plan_output import print_manifests, print_report
from queueledger.cli.settings_flags import settings_from
from queueledger.doctor.snapshot import read_snapshot
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.planning.change import change
from queueledger.domain.planning.queue_files import MAX_FILE_BYTES, is_name, read_manifests
from queueledger.domain.planning.route import route
from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.queues.converters import Json
from queueledger.domain.queues.references import MIRROR_PREFIXES
from queueledger.domain.queues.volcano_support import too_old
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.resources import CRDS, QUEUES
from queueledger.settings import Settings
from queueledger.supervision import describe


def plan(
    *,
    filename: Annotated[
        list[str] | None,
        Parameter(name=["--filename", "-f"], negative=(), allow_leading_hyphen=True),
    ] = None,
    namespace: Annotated[str, Parameter(name=["--namespace", "-n"])] = "",
    output: Annotated[
        Literal["table", "json", "yaml"], Parameter(name=["--output", "-o"])
    ] = "table",
    parent: str = "",
    resource: Several = None,
    allow_evictions: Switch = False,
    kubeconfig: Path | None = None,
    context: str | None = None,
    scheduler_config: str | None = None,
) -> None:
    """Show the steps that make tenants' queues work in this cluster, or what a change would do.

    It reads the scheduler's configuration, Queues, Nodes and workloads, and writes nothing. The
    service need not be installed. The exit status is 1 if the steps could not be applied.

    Parameters
    ----------
    filename
        Manifests of Queues, NamespaceQueues or the scheduler's ConfigMap, to try instead of the
        plan. `-` reads standard input. Can be repeated.
    namespace
        The namespace of the NamespaceQueues in --filename that name none.
    output
        `yaml` prints the steps for kubectl, and the way back as comments.
    parent
        The name of the Queue that stands for the whole cluster. By default, the one that does so
        already, or else all-queues.
    resource
        A resource to divide by weight. By default the Nodes' accelerators, or else cpu. Can be
        repeated.
    allow_evictions
        Turn reclaim on even if that evicts running pods.
    kubeconfig
        The kubeconfig file.
    context
        The kubeconfig's context. Default: its current context.
    scheduler_config
        The Volcano scheduler's ConfigMap, as namespace/name.
    """
    if filename and (parent or resource or allow_evictions):
        raise InputError("--parent, --resource and --allow-evictions cannot be used with -f")
    if parent and (not is_name(parent) or parent == "root" or parent.startswith(MIRROR_PREFIXES)):
        raise InputError(f'--parent "{parent}" cannot name a new Queue; try one like all-queues')
    if scheduler_config and scheduler_config.count("/") != 1:
        raise InputError(f'--scheduler-config "{scheduler_config}" must be namespace/name')
    given = {"kubeconfig": kubeconfig, "context": context, "scheduler_config": scheduler_config}
    settings = settings_from(None).model_copy(update={k: v for k, v in given.items() if v})
    manifests, others = _read(filename or [])
    snapshot = asyncio.run(_snapshot(settings))
    if filename:
        report = change(snapshot, manifests, namespace)
        report.notes.extend(f"Objects of the kind {kind} were left out." for kind in others)
    else:
        report = route(
            snapshot, parent=parent, resources=resource or (), allow_evictions=allow_evictions
        )
    if output == "json":
        print_json(msgspec.to_builtins(report))
    if report.blockers:
        raise QueueledgerError("\n  ".join(["this cannot be applied:", *report.blockers]))
    if output == "yaml":
        print_manifests(report)
    elif output == "table":
        print_report(report)


def _read(names: list[str]) -> tuple[list[Json], list[str]]:
    manifests: list[Json] = []
    others: set[str] = set()
    for name in names:
        try:
            with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f'cannot read "{name}": {error.strerror}') from None
        found, kinds = read_manifests(content, "standard input" if name == "-" else f'"{name}"')
        manifests += found
        others.update(kinds)
    if names and not manifests:
        raise InputError("-f found no Queue, NamespaceQueue or ConfigMap; check the file's kinds")
    return manifests, sorted(others)


async def _snapshot(settings: Settings) -> Snapshot:
    try:
        async with Cluster.chosen_by(settings) as cluster:
            if problem := too_old(await cluster.get(CRDS, QUEUES.crd_name)):
                raise QueueledgerError(problem)
            return await read_snapshot(cluster, settings)
    except CLUSTER_ERRORS as error:
        raise QueueledgerError(
            f"cannot read the cluster: {describe(error)}; use an administrator's kubeconfig"
        ) from error
