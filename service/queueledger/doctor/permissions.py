"""The check that each service account has the RBAC permissions that its roles need."""

import asyncio
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from itertools import product

from queueledger.collector import restore_detector
from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.installation import chart_postgres
from queueledger.installation.manifest_files import bindings, manifests
from queueledger.kube.client import ApiError, Cluster, Object
from queueledger.kube.resources import ACCESS_REVIEWS, LEASES, SECRETS, SELF_REVIEWS, Resource
from queueledger.settings import Role, Settings
from queueledger.signing import key_stores

_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
_OWN_ACCESS = Resource(
    ACCESS_REVIEWS.api_version, "SelfSubjectAccessReview", "selfsubjectaccessreviews"
)
_SHOWN = 6


async def permissions(cluster: Cluster, settings: Settings) -> Check:
    """Check the chart's service accounts or, if none can be listed, the current user."""
    try:
        # The account behind the metrics token needs no permission.
        selector = "app.kubernetes.io/name=queueledger,app.kubernetes.io/component!=metrics"
        accounts = await cluster.list(_ACCOUNTS, settings.namespace, labelSelector=selector)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        accounts = []
    for account in accounts:
        user = f"system:serviceaccount:{settings.namespace}:{account['metadata']['name']}"
        subject = {"user": user, "groups": ["system:serviceaccounts", "system:authenticated"]}
        yield await _review(cluster, settings, user, ACCESS_REVIEWS, subject)
    if not accounts:
        user = (await cluster.create(SELF_REVIEWS, {}))["status"]["userInfo"]["username"]
        yield await _review(cluster, settings, user, _OWN_ACCESS, {})


async def _review(
    cluster: Cluster, settings: Settings, user: str, kind: Resource, subject: Object
) -> Finding:
    if user.endswith(f":{chart_postgres.NAME}"):
        purpose, fix = "the database", "run `helm upgrade`"
        secret = {"namespace": settings.namespace, "name": chart_postgres.NAME, "subresource": ""}
        needs: list[Object] = [{"resource": SECRETS.plural, "verb": "patch", **secret}]
    else:
        roles = [role for role in Role if user.endswith(f":queueledger-{role}")] or list(Role)
        wanted = ", ".join(dict.fromkeys(name for role in roles for name in bindings()[role]))
        purpose = ", ".join(roles)
        fix = (
            f"run `helm upgrade`, or bind {wanted} and grant access to Leases and to the Secret "
            f'{key_stores.SECRET} in "{settings.namespace}"'
        )
        needs = list(_needs(roles, settings, kind is ACCESS_REVIEWS))
    reviews = await asyncio.gather(
        *(cluster.create(kind, {"spec": {**subject, "resourceAttributes": each}}) for each in needs)
    )
    refused = [
        f"{need['verb']} {need['resource']}/{need['subresource']}".rstrip("/")
        for need, review in zip(needs, reviews, strict=True)
        if not review["status"]["allowed"]
    ]
    if not refused:
        return Finding(CheckResult.OK, f'"{user}" has the permissions for {purpose}')
    more = f" and {len(refused) - _SHOWN} more" if len(refused) > _SHOWN else ""
    return Finding(CheckResult.FAILED, f'"{user}" may not {", ".join(refused[:_SHOWN])}{more}', fix)


def _needs(roles: Sequence[Role], settings: Settings, is_account: bool) -> Iterator[Object]:
    wanted = {name for role in roles for name in bindings()[role]}
    rules = [
        rule
        for manifest in manifests("roles")
        if manifest["metadata"]["name"] in wanted
        for rule in manifest["rules"]
    ]
    leases = {"apiGroups": [LEASES.group], "resources": [LEASES.plural]}
    for role in {Role.COLLECTOR, Role.RECONCILER}.intersection(roles):
        held = [f"queueledger-{role}", *([restore_detector.NAME] if role is Role.COLLECTOR else [])]
        named = {"resourceNames": held, "verbs": ["get", "update"]}
        rules += [leases | named, leases | {"verbs": ["create"]}]
    if Role.API in roles and not settings.signing_key_dir and (is_account or settings.database_url):
        secret = {"resources": [SECRETS.plural], "resourceNames": [key_stores.SECRET]}
        rules.append({"apiGroups": [""], "verbs": key_stores.SECRET_VERBS, **secret})
    for rule in rules:
        names = rule.get("resourceNames", [""])
        for group, path, verb, name in product(
            rule["apiGroups"], rule["resources"], rule["verbs"], names
        ):
            resource, _, subresource = path.partition("/")
            namespace = settings.namespace if resource in (LEASES.plural, SECRETS.plural) else ""
            if resource == "configmaps":
                namespace, name = settings.scheduler_config_key
            place = {"namespace": namespace, "name": name, "subresource": subresource}
            yield {"group": group, "resource": resource, "verb": verb, **place}
