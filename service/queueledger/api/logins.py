"""Checks the token of a Login, as a TokenReview does any other, and deletes expired Logins."""

import asyncio
import hmac
import logging
import time
from datetime import datetime
from http import HTTPStatus

from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Cluster, Object, lost_race
from queueledger.kube.logins import LIFETIME_SECONDS, POLICY, LoginToken
from queueledger.kube.resources import LOGINS, POLICIES, POLICY_BINDINGS
from queueledger.supervision import describe

logger = logging.getLogger(__name__)

_POLICY_DELAY_SECONDS = 5
"""An API server loads new policies every second."""
_PAGE_SIZE = 20
"""Small, because users choose how large their Logins are."""


class UnguardedLoginError(Exception):
    """The admission policy may not have checked this Login, so it could name anybody."""

    def __init__(self, message: str, *, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


async def user_of(cluster: Cluster, token: LoginToken) -> Object | None:
    """The UserInfo of a valid token."""
    login = await cluster.get(LOGINS, token.name)
    if login is None or not hmac.compare_digest(login["spec"]["secretHash"], token.secret_hash):
        return None
    if _has_expired(login):
        return None
    guards = [await cluster.get(kind, POLICY) for kind in (POLICIES, POLICY_BINDINGS)]
    if all(guards) and any(
        _created(login) < _changed(guard) + _POLICY_DELAY_SECONDS for guard in guards if guard
    ):
        raise UnguardedLoginError(
            "queueledger has only just been installed or changed", passing=True
        )
    if not (all(guards) and await is_policy_enforced(cluster)):
        problem = f'Logins are refused while the admission policy "{POLICY}" is not in force'
        logger.warning(problem)
        raise UnguardedLoginError(f"{problem}; an administrator can run `queueledger doctor`")
    return dict(login["spec"]["user"])


async def is_policy_enforced(cluster: Cluster) -> bool:
    """By a dry run, since a policy can exist and yet only warn, or its plugin be switched off."""
    nobody = "queueledger:nobody"
    login = LoginToken.new(nobody).login({"username": nobody})
    try:
        await cluster.request("POST", LOGINS.path(), login, params={"dryRun": "All"})
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN and f"'{POLICY}'" in error.message:
            return "must describe the user" in error.message
        if error.status != HTTPStatus.CONFLICT:
            raise
    return False


async def keep_deleting_expired(cluster: Cluster) -> None:
    """Nothing else removes the Logins of a killed command or a deleted service account."""
    while True:
        await asyncio.sleep(LIFETIME_SECONDS)
        try:
            await delete_expired(cluster)
        except CLUSTER_ERRORS as error:
            # Without the CRD there are no Logins.
            if not lost_race(error):
                logger.warning("cannot delete expired Logins: %s", describe(error))


async def delete_expired(cluster: Cluster) -> None:
    params = {"limit": str(_PAGE_SIZE)}
    while True:
        page = await cluster.request("GET", LOGINS.path(), params=params)
        for login in filter(_has_expired, page["items"]):
            name, uid = login["metadata"]["name"], login["metadata"]["uid"]
            try:
                # Its user may have taken the name again since.
                await cluster.delete(LOGINS, name, preconditions={"uid": uid})
            except ApiError as error:
                if not lost_race(error):
                    raise
        if not (token := page["metadata"].get("continue")):
            return
        params["continue"] = token


def _has_expired(login: Object) -> bool:
    return time.time() > _created(login) + LIFETIME_SECONDS


def _changed(guard: Object) -> float:
    """Until its last edit, a policy or binding may have let any Login through."""
    edits = (
        datetime.fromisoformat(entry["time"]).timestamp()
        for entry in guard["metadata"].get("managedFields", ())
        if "time" in entry and not entry.get("subresource")
    )
    return max([_created(guard), *edits])


def _created(body: Object) -> float:
    return datetime.fromisoformat(body["metadata"]["creationTimestamp"]).timestamp()
