"""Installing the CRDs, roles, policies and webhooks without Helm. It is idempotent."""

import base64
from dataclasses import replace
from urllib.parse import urlsplit

from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.queues.mirrors import mirror_of
from queueledger.domain.queues.references import LEAF_PREFIX, MIRROR_PREFIXES, PARENT_PREFIX
from queueledger.embedded.process import write_private
from queueledger.installation.certificates import (
    CERTIFICATE,
    KEY,
    certificate_folder,
    certificates_in,
    is_good_for,
    self_signed,
)
from queueledger.installation.crds import install_crds
from queueledger.installation.login_access import in_cluster, login_objects
from queueledger.installation.manifest_files import MANAGER, manifests, resource_of
from queueledger.installation.tenant_label_policies import tenant_label_policies
from queueledger.kube.client import Cluster, Object
from queueledger.kube.crd_mode import Mode, read_mode
from queueledger.kube.logins import ApiLocation
from queueledger.kube.resources import (
    CONFIG_MAPS,
    CRDS,
    NAMESPACES,
    QUEUES,
    SECRETS,
)
from queueledger.settings import Settings

SERVICE = "queueledger-admission"
SECRET = "queueledger-admission-tls"


async def install(
    cluster: Cluster,
    settings: Settings,
    *,
    url: str | None = None,
    service: str = SERVICE,
    api: ApiLocation | None = None,
) -> Mode:
    """Install everything, and return the mode that the cluster is in.

    With `url`, the webhooks point there and their certificate goes in the settings' folder.
    Otherwise they point at port 443 of `service`, and the certificate goes in a Secret. Both are in
    the settings' namespace. Clients are sent to `api`, which by default is beside the webhooks.
    """
    if api and api.url:
        _host_of(api.url, "API")
    host = _host_of(url, "webhook") if url else f"{service}.{settings.namespace}.svc"
    if await read_mode(cluster) is not Mode.NATIVE:
        await _check_names_are_free(cluster)
    mode = await install_crds(cluster)
    if await cluster.get(NAMESPACES, settings.namespace) is None:
        await cluster.create(NAMESPACES, {"metadata": {"name": settings.namespace}})
    bodies = manifests("roles") + manifests("billing") + manifests("authors")
    bodies += await tenant_label_policies(cluster)
    if mode is Mode.MIRROR:
        bodies += manifests("policies") + manifests("webhooks")
    authority = (
        _certificate_in_folder(settings, host)
        if url
        else await _certificate_in_secret(cluster, settings.namespace, host)
    )
    if api is None:
        beside = url and f"https://{f'[{host}]' if ':' in host else host}:{settings.port}"
        api = ApiLocation(url=beside) if beside else in_cluster(settings.namespace)
    if api.url:
        api = replace(api, ca=authority.decode() + _api_authority(settings))
    bodies += login_objects(settings.namespace, api)
    for body in bodies:
        for rule in body.get("rules", ()):
            if rule["resources"] == [CONFIG_MAPS.plural]:
                rule["resourceNames"] = [settings.scheduler_config_key[1]]
        for webhook in body.get("webhooks", ()):
            # Otherwise AKS rewrites each namespaceSelector.
            body["metadata"].setdefault("annotations", {})["admissions.enforcer/disabled"] = "true"
            path = webhook["clientConfig"]["service"]["path"]
            target = {"name": service, "namespace": settings.namespace, "path": path}
            webhook["clientConfig"] = {
                **({"url": url.rstrip("/") + path} if url else {"service": target}),
                "caBundle": _encoded(authority),
            }
        await cluster.apply(resource_of(body), body, manager=MANAGER)
    return mode


def _api_authority(settings: Settings) -> str:
    """The CA beside the API's certificate, or else that certificate. A key is never published."""
    paths = (
        [settings.cert_dir / name for name in ("ca.crt", CERTIFICATE)] if settings.cert_dir else []
    )
    return next((certificates_in(path) for path in paths if path.exists()), "")


def _host_of(url: str, what: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" or not parts.hostname or parts.path.strip("/") or parts.query:
        raise InputError(f"the {what} URL must look like https://host:port, not {url!r}")
    return parts.hostname


async def _check_names_are_free(cluster: Cluster) -> None:
    """Fail if a user's Queue has a mirror's prefix, since the policies would block its jobs."""
    if await cluster.get(CRDS, QUEUES.crd_name) is None:
        return
    taken = [
        name
        for queue in await cluster.list(QUEUES)
        if (name := queue["metadata"]["name"]).startswith(MIRROR_PREFIXES)
        and mirror_of(queue) is None
    ]
    if taken:
        raise QueueledgerError(
            f"Queue names that begin with {LEAF_PREFIX} or {PARENT_PREFIX} are reserved for "
            "mirrors; "
            f"replace {', '.join(taken)} first. Nothing was installed."
        )


def _certificate_in_folder(settings: Settings, host: str) -> bytes:
    folder = certificate_folder(settings)
    path = folder / CERTIFICATE
    if not (path.exists() and (folder / KEY).exists() and is_good_for(path.read_bytes(), host)):
        certificate, key = self_signed(host)
        folder.mkdir(parents=True, exist_ok=True)
        write_private(folder / KEY, key)
        write_private(path, certificate)
    return path.read_bytes()


async def _certificate_in_secret(cluster: Cluster, namespace: str, host: str) -> bytes:
    stored: Object = await cluster.get(SECRETS, SECRET, namespace) or {}
    certificate = base64.b64decode(stored.get("data", {}).get(CERTIFICATE, ""))
    if not is_good_for(certificate, host):
        certificate, key = self_signed(host)
        secret = {
            "metadata": {"name": SECRET, "namespace": namespace},
            "type": "kubernetes.io/tls",
            "data": {CERTIFICATE: _encoded(certificate), KEY: _encoded(key)},
        }
        await cluster.apply(SECRETS, secret, manager=MANAGER)
    return certificate


def _encoded(pem: bytes) -> str:
    return base64.b64encode(pem).decode()
