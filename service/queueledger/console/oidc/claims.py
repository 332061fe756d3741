"""An ID token's claims as a Kubernetes user, by the rules of kube-apiserver's --oidc-* flags."""

from typing import Any

from queueledger.api.authorization import Caller, UnauthenticatedError
from queueledger.settings import RESERVED_PREFIX, Settings

Claims = dict[str, Any]


def caller_of(claims: Claims, settings: Settings) -> Caller:
    """The claims must come from a verified token. It may have been verified under other settings,
    since a session keeps its claims."""
    if claims["iss"] != settings.oidc_issuer_url or (
        settings.oidc_client_id not in _listed(claims["aud"])
    ):
        raise UnauthenticatedError("Your session has ended")
    for name, _, value in (each.partition("=") for each in settings.oidc_required_claims):
        if claims.get(name) != value:
            raise UnauthenticatedError(f"Your account lacks the required value of the claim {name}")
    # kube-apiserver adds this group to every user that it authenticates.
    groups = [*_groups(claims, settings), "system:authenticated"]
    return Caller.of({"username": _username(claims, settings), "groups": groups})


def _username(claims: Claims, settings: Settings) -> str:
    claim, prefix = settings.oidc_username_claim, settings.oidc_username_prefix
    value = claims.get(claim)
    if not isinstance(value, str) or not value or "\0" in value:
        raise UnauthenticatedError(f"The identity provider sent no user name in the claim {claim}")
    if claim == "email" and claims.get("email_verified", True) is not True:
        raise UnauthenticatedError("The identity provider has not verified your email address")
    if not prefix:
        prefix = "" if claim == "email" else f"{settings.oidc_issuer_url}#"
    name = value if prefix == "-" else prefix + value
    if name.startswith(RESERVED_PREFIX):
        raise UnauthenticatedError(f"Kubernetes reserves names that begin with {RESERVED_PREFIX}")
    return name


def _groups(claims: Claims, settings: Settings) -> list[str]:
    if not (claim := settings.oidc_groups_claim):
        return []
    if claim not in claims and claim in (claims.get("_claim_names") or ()):
        raise UnauthenticatedError(
            "The identity provider left your groups out of the token, probably because you have "
            "too many. Ask an administrator to limit the groups that it sends"
        )
    values = _listed(claims.get(claim))
    if not all(isinstance(value, str) for value in values):
        raise UnauthenticatedError(f"The claim {claim} is not a string or a list of strings")
    names = ((settings.oidc_groups_prefix or "") + value for value in values)
    return [name for name in names if not name.startswith(RESERVED_PREFIX)]


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
