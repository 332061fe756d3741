"""Checks of Kubernetes, Volcano and queueledger's installed objects."""

import re
from http import HTTPStatus

from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.doctor.snapshot import scheduler_images
from queueledger.domain.queues.volcano_support import unsupported
from queueledger.installation.manifest_files import manifests, resource_of
from queueledger.installation.tenant_label_policies import tenant_label_policies
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.crd_mode import Mode, read_mode
from queueledger.kube.resources import (
    CONFIG_MAPS,
    CRDS,
    NAMESPACE_QUEUES,
    POD_GROUPS,
    QUEUES,
)
from queueledger.kube.workloads import try_submitting
from queueledger.settings import Settings

_OLDEST_KUBERNETES = (1, 30)
INSTALL = "run `helm upgrade --install`, or `queueledger install`"


async def kubernetes(cluster: Cluster) -> Check:
    version = (await cluster.request("GET", "/version"))["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_KUBERNETES:
        yield Finding(CheckResult.FAILED, version, "upgrade to Kubernetes 1.30 or later")
    else:
        yield Finding(CheckResult.OK, f"{version} at {cluster.configuration.host}")


async def volcano(cluster: Cluster, settings: Settings) -> Check:
    if await cluster.get(CRDS, POD_GROUPS.crd_name) is None:
        yield Finding(CheckResult.FAILED, "the cluster has no PodGroup CRD", "install Volcano")
        return
    namespace = settings.scheduler_config_key[0]
    if images := await scheduler_images(cluster, settings):
        yield Finding(CheckResult.OK, ", ".join(images))
    else:
        yield Finding(
            CheckResult.WARNING,
            f'the CRDs exist, but namespace "{namespace}" has no scheduler Deployment',
            "if the scheduler runs elsewhere, name its ConfigMap in --scheduler-config",
        )


async def scheduler(cluster: Cluster, settings: Settings) -> Check:
    if await read_mode(cluster) is Mode.NATIVE:
        yield Finding(CheckResult.OK, "accounting works with any configuration")
        return
    namespace, name = settings.scheduler_config_key
    config = await cluster.get(CONFIG_MAPS, name, namespace)
    crd = await cluster.get(CRDS, QUEUES.crd_name)
    if not (problem := unsupported(crd, config, settings.scheduler_config)):
        yield Finding(CheckResult.OK, "Volcano 1.14 or later, with the capacity plugin's hierarchy")
        return
    cause, _, fix = problem.partition("; ")
    if await read_mode(cluster) is Mode.MIRROR and await cluster.list(NAMESPACE_QUEUES):
        yield Finding(
            CheckResult.FAILED, f"NamespaceQueues get no share or guarantee: {cause}", fix
        )
    else:
        yield Finding(CheckResult.WARNING, f"only accounting works: {cause}", fix)


async def installation(cluster: Cluster) -> Check:
    mode = await read_mode(cluster)
    if mode is Mode.ABSENT:
        yield Finding(
            CheckResult.WARNING,
            "NamespaceQueues are not installed, so only accounting works",
            INSTALL,
        )
        return
    folders = ["crds", "billing", "authors"]
    folders += ["policies", "webhooks"] if mode is Mode.MIRROR else []
    bodies = [body for folder in folders for body in manifests(folder)]
    missing = [
        f'{body["kind"]} "{body["metadata"]["name"]}"'
        for body in bodies + await tenant_label_policies(cluster)
        if await cluster.get(resource_of(body), body["metadata"]["name"]) is None
    ]
    if missing:
        yield Finding(
            CheckResult.FAILED,
            f"{mode} mode, but these objects are missing: {', '.join(missing)}",
            INSTALL,
        )
    else:
        yield Finding(CheckResult.OK, f"{mode} mode")


async def webhook(cluster: Cluster) -> Check:
    """Submit a dry-run workload, to check that the API server can reach the webhook."""
    if await read_mode(cluster) is not Mode.MIRROR:
        yield Finding(CheckResult.SKIPPED, "this mode has no webhook for workloads")
        return
    try:
        answer = await try_submitting(cluster, "default", "namespace/queueledger-doctor")
        reached = "/" not in answer["spec"]["queue"]
    except ApiError as error:
        reached = 'queueledger.io" denied' in error.message
        if "failed calling webhook" in error.message:
            yield Finding(CheckResult.FAILED, error.message, _webhook_fix(error.message))
            return
        if not reached and error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
    if reached:
        yield Finding(CheckResult.OK, "the API server reaches the webhook")
    else:
        yield Finding(CheckResult.FAILED, "the API server did not call the webhook", INSTALL)


def _webhook_fix(message: str) -> str:
    if "x509" in message:
        return f"the webhook's caBundle does not match its certificate; {INSTALL}"
    return (
        "check that an admission pod is ready, and that the control plane can reach its port 8443"
    )
