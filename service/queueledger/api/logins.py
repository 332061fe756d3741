"""Checks the token of a Login, as a TokenReview does any other."""

import hmac
import logging
import time
from datetime import datetime
from http import HTTPStatus

from queueledger.kube.client import ApiError, Cluster, Object
from queueledger.kube.logins import LIFETIME_SECONDS, POLICY, LoginToken
from queueledger.kube.resources import LOGINS, POLICIES, POLICY_BINDINGS

logger = logging.getLogger(__name__)

_POLICY_DELAY_SECONDS = 5
"""An API server loads new policies every second."""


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
    if time.time() > _created(login) + LIFETIME_SECONDS:
        return None
    guards = [await cluster.get(kind, POLICY) for kind in (POLICIES, POLICY_BINDINGS)]
    if all(guards) and any(
        _created(login) < _created(guard) + _POLICY_DELAY_SECONDS for guard in guards if guard
    ):
        raise UnguardedLoginError("queueledger has only just been installed", passing=True)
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


def _created(body: Object) -> float:
    return datetime.fromisoformat(body["metadata"]["creationTimestamp"]).timestamp()
