"""The `sharing` of a RateCard: which of the cluster's costs its tenants share, and by what."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from queueledger.domain.accounting.facts import Data
from queueledger.domain.errors import InputError
from queueledger.domain.pricing.money import PRICE, parse_minor

ALLOCATION, GUARANTEE, EVENLY = "allocation", "guarantee", "evenly"
MAX_FIXED = 20
MAX_NAMESPACES = 200

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class Method(Data, forbid_unknown_fields=True, kw_only=True):
    by: str = ALLOCATION
    resource: str = ""
    """Weigh the hours of this resource alone, instead of the value of all."""


class System(Method):
    namespaces: Annotated[frozenset[str], Meta(min_length=1, max_length=MAX_NAMESPACES)]


class Fixed(Method):
    name: Annotated[str, Meta(min_length=1, max_length=63)]
    per_month: str | int | float


class SharingPolicy(Data, forbid_unknown_fields=True):
    idle: Method | None = None
    unavailable: Method | None = None
    system: System | None = None
    fixed: Annotated[list[Fixed], Meta(max_length=MAX_FIXED)] = []

    @property
    def shares_capacity(self) -> bool:
        return bool(self.idle or self.unavailable)

    @property
    def namespaces(self) -> frozenset[str]:
        """The system namespaces."""
        return self.system.namespaces if self.system else frozenset()

    def methods(self) -> Iterator[tuple[str, Method]]:
        """Each with where it is in the spec."""
        for name in ("idle", "unavailable", "system"):
            if method := getattr(self, name):
                yield f"sharing.{name}", method
        for fixed in self.fixed:
            yield f'the fixed amount "{fixed.name}"', fixed


def check_sharing(sharing: SharingPolicy, currency: str) -> None:
    for where, method in sharing.methods():
        if method.by not in (ALLOCATION, GUARANTEE, EVENLY):
            raise InputError(
                f'{where} has by: "{method.by[:40]}", which must be {ALLOCATION}, {GUARANTEE} '
                f"or {EVENLY}"
            )
        if method.by == EVENLY and method.resource:
            raise InputError(f"{where} is shared evenly, so it takes no resource")
    for name in sorted(sharing.namespaces):
        if not _DNS_LABEL.fullmatch(name):
            raise InputError(
                f'"{name[:70]}" in sharing.system.namespaces is not a namespace\'s name; '
                "list each in full, without patterns"
            )
    names = [fixed.name for fixed in sharing.fixed]
    for fixed in sharing.fixed:
        if names.count(fixed.name) > 1:
            raise InputError(f'two fixed amounts are named "{fixed.name}"')
        if not (isinstance(fixed.per_month, str) and PRICE.fullmatch(fixed.per_month)):
            raise InputError(
                f'the perMonth of the fixed amount "{fixed.name}" is {fixed.per_month!r:.40}, but '
                'must be an amount in quotes, such as "1200": only digits, with a point before '
                "any decimals"
            )
        try:
            parse_minor(fixed.per_month, currency)
        except InputError as error:
            raise InputError(f'the fixed amount "{fixed.name}" cannot be billed: {error}') from None
