"""Who is asking, and what they may see. Kubernetes decides both."""

import asyncio
import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import msgspec
from cachetools import LRUCache, TTLCache

from queueledger.api import logins
from queueledger.api.outages import asking_kubernetes
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import ForbiddenError, QueueledgerError
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.logins import LoginToken
from queueledger.kube.resources import (
    ACCESS_REVIEWS,
    NAMESPACE_USAGES,
    TOKEN_REVIEWS,
)

CACHE_SECONDS = 10
"""How long a revoked token or role may go on working."""
MAX_TOKEN_LENGTH = 16384

_REVIEWERS = 16
_MAX_STRANGERS = 256
_PENALTY_SECONDS = 0.2


class UnauthenticatedError(QueueledgerError):
    """The caller is not known."""


class MissingRoleError(ForbiddenError):
    """RBAC refuses the caller. `advice` says so without RBAC's terms."""

    def __init__(self, advice: str, refusal: str) -> None:
        super().__init__(f"{advice} ({refusal})")
        self.advice, self.refusal = advice, refusal


class BusyError(QueueledgerError):
    """The caller should try again shortly."""


@dataclass(frozen=True, eq=False)
class Caller:
    name: str
    user: Object
    """Kubernetes' UserInfo."""
    key: bytes
    """Callers with the same key have the same rights."""

    @classmethod
    def of(cls, user: Object) -> Self:
        """A caller without a token, from a UserInfo that the code which calls this has verified."""
        key = hashlib.sha256(msgspec.json.encode(user, order="sorted")).digest()
        # A token's key is a bare hash, so no token can have this one.
        return cls(user["username"], user, b"user:" + key)


class Access:
    def __init__(self, cache: ClusterCache) -> None:
        self._cluster = cache.cluster
        self._cluster_name = cache.settings.cluster_name
        self._callers: TTLCache[bytes, Caller] = TTLCache(4096, CACHE_SECONDS)
        self._verdicts: TTLCache[tuple[object, ...], bool] = TTLCache(100_000, CACHE_SECONDS)
        self._reviewers = asyncio.Semaphore(_REVIEWERS)
        # A token that has been accepted before does not wait behind a flood of bad ones.
        self._familiar: LRUCache[bytes, bool] = LRUCache(16384)
        self._door = asyncio.Semaphore(_REVIEWERS)
        self._strangers = 0
        # Anyone can send tokens, and the Leases are renewed over the same 100 connections.
        self._authenticators = asyncio.Semaphore(_REVIEWERS)
        # Live, not from the ledger: a ledger that is behind still has a namespace's last tenant.
        self.namespaces = cache.namespaces

    def namespace_names(self) -> set[str]:
        return {name for _, name in self.namespaces.objects}

    async def authenticate(self, token: str) -> Caller:
        if not token or len(token) > MAX_TOKEN_LENGTH:
            raise UnauthenticatedError("send a Kubernetes token as `Authorization: Bearer <token>`")
        key = hashlib.sha256(token.encode()).digest()
        if key in self._familiar:
            return await self._review(token, key)
        if self._strangers >= _MAX_STRANGERS:
            raise BusyError("too many unknown tokens are waiting to be checked; try again shortly")
        self._strangers += 1
        try:
            async with self._door:
                try:
                    return await self._review(token, key)
                except UnauthenticatedError:
                    # Keeping its place is what bounds the rate of reviews that bad tokens cost.
                    await asyncio.sleep(_PENALTY_SECONDS)
                    raise
        finally:
            self._strangers -= 1

    async def _review(self, token: str, key: bytes) -> Caller:
        if (caller := self._callers.get(key)) is None:
            async with self._authenticators, asking_kubernetes():
                user = await self._user_of(token)
            if user is None:
                self._familiar.pop(key, None)
                raise UnauthenticatedError(
                    "Kubernetes does not accept this token; it may have expired"
                )
            caller = self._callers[key] = Caller(user["username"], user, key)
            self._familiar[key] = True
        return caller

    async def _user_of(self, token: str) -> Object | None:
        if login := LoginToken.parse(token):
            try:
                return await logins.user_of(self._cluster, login)
            except logins.UnguardedLoginError as error:
                raise (BusyError if error.passing else UnauthenticatedError)(str(error)) from None
        status = (await self._cluster.create(TOKEN_REVIEWS, {"spec": {"token": token}}))["status"]
        return status["user"] if status.get("authenticated") else None

    async def may(self, caller: Caller, verb: str, resource: str, namespace: str = "") -> bool:
        """Whether RBAC lets the caller do this to a resource of `queueledger.io`."""
        known = self.namespaces.get(namespace)
        # A verdict must not outlive the namespace, or the tenant, that it was given for.
        key = caller.key, verb, resource, namespace, known and known["metadata"]["resourceVersion"]
        if (verdict := self._verdicts.get(key)) is None:
            attributes = {"group": NAMESPACE_USAGES.group, "resource": resource, "verb": verb}
            spec = {
                **{name: caller.user.get(name) for name in ("uid", "groups", "extra")},
                "user": caller.name,
                "resourceAttributes": {**attributes, "namespace": namespace},
            }
            async with self._reviewers, asking_kubernetes():
                review = await self._cluster.create(ACCESS_REVIEWS, {"spec": spec})
            verdict = self._verdicts[key] = review["status"]["allowed"]
        return bool(verdict)

    async def require(self, caller: Caller, verb: str, resource: str) -> None:
        """Refuse unless the caller may do this cluster-wide."""
        if not await self.may(caller, verb, resource):
            raise MissingRoleError(
                "this needs a role for the whole cluster, which an administrator can give you",
                f"{caller.name} may not {verb} {resource}.{NAMESPACE_USAGES.group} cluster-wide",
            )

    async def visible(
        self, caller: Caller, among: Collection[str] = ()
    ) -> dict[str, TenantScope] | None:
        """By namespace, the scopes whose data the caller may see; None for all there is.

        Naming the namespaces of interest in `among` saves asking about the others.
        """
        if await self.may(caller, "get", NAMESPACE_USAGES.plural):
            return None
        async with asking_kubernetes():
            await self.namespaces.synced.wait()
        names = [name for _, name in self.namespaces.objects if not among or name in among]
        verdicts = await asyncio.gather(
            *(self.may(caller, "get", NAMESPACE_USAGES.plural, name) for name in names)
        )
        scopes = {
            name: TenantScope.of(self._cluster_name, namespace["metadata"])
            for name, allowed in zip(names, verdicts, strict=True)
            if allowed and (namespace := self.namespaces.get(name))
        }
        if not scopes:
            where = f"the namespace {', '.join(sorted(among))[:200]}" if among else "any namespace"
            check, place = ("check the name, or ", "it") if among else ("", "your namespace")
            raise MissingRoleError(
                f'you cannot read {where}; {check}ask an administrator for "view" in {place}',
                f"{caller.name} may not get {NAMESPACE_USAGES.crd_name} in {where}",
            )
        return scopes
