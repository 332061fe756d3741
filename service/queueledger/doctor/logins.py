"""The check that users can reach the API with nothing but a kubeconfig."""

from http import HTTPStatus

from queueledger.api.logins import is_policy_enforced
from queueledger.doctor.cluster import INSTALL
from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.installation.login_access import login_objects
from queueledger.installation.manifest_files import place_of, resource_of
from queueledger.kube.client import ApiError, Cluster
from queueledger.kube.logins import POLICY, ROLE, ApiLocation
from queueledger.kube.resources import CLUSTER_ROLES


async def logins(cluster: Cluster) -> Check:
    if (role := await cluster.get(CLUSTER_ROLES, ROLE)) is None:
        yield Finding(CheckResult.SKIPPED, "Logins are not installed, so clients need --server")
        return
    location = ApiLocation.of(role)
    missing = [
        f'{body["kind"]} "{body["metadata"]["name"]}"'
        for body in login_objects(location.namespace, location)
        if not await cluster.get(resource_of(body), *place_of(body))
    ]
    if missing:
        detail = f"these objects are missing: {', '.join(missing)}"
        yield Finding(CheckResult.FAILED, detail, INSTALL)
    elif not await is_policy_enforced(cluster):
        yield Finding(
            CheckResult.FAILED,
            f'the policy "{POLICY}" is not in force, so the API refuses Logins',
            "its binding must say Deny, and the API server must run ValidatingAdmissionPolicy",
        )
    elif location.service:
        yield await _through_proxy(cluster, location)
    else:
        yield Finding(CheckResult.OK, f"clients are sent to {location.url}")


async def _through_proxy(cluster: Cluster, location: ApiLocation) -> Finding:
    try:
        async with await cluster.open("GET", f"{location.proxy_path}/healthz", seconds=20):
            return Finding(CheckResult.OK, f"the API server reaches {location.service}")
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            raise
        cause = error.message
    except TimeoutError:
        cause = "no answer"
    return Finding(
        CheckResult.WARNING,
        f"the API server cannot reach {location.service}, so clients need --server: {cause}",
        "check that an API pod is ready, and that the control plane can reach its port 8470",
    )
