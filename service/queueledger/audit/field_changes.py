"""What changed between two facts, field by field, as people write the values."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import msgspec

from queueledger.domain.accounting.facts import Fact, Quantities, Time
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text
from queueledger.domain.quantities import parse_quantity, quantity_text

_TIMES = (Time, Time | None)
# One version of a pod can mislead about its end: a reclaimed pod's last says "preempted".
_SHOWN_APART = (".author", ".disruption", ".endReason")
_fields = cache(msgspec.structs.fields)


class Difference(NamedTuple):
    field: str
    before: str | None
    after: str | None


def differences(before: dict[str, str], after: dict[str, str]) -> list[Difference]:
    return [
        Difference(field, before.get(field), after.get(field))
        for field in {**after, **before}
        if before.get(field) != after.get(field)
    ]


def fields_of(fact: Fact) -> dict[str, str]:
    """By path, such as `capability.cpu`."""
    return {path[1:]: text for path, text in _leaves("", fact, None) if path not in _SHOWN_APART}


def _leaves(path: str, value: Any, kind: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, msgspec.Struct):
        for field in _fields(type(value)):
            part = getattr(value, field.name)
            if part or part != field.default:
                yield from _leaves(f"{path}.{field.encode_name}", part, field.type)
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(f"{path}.{key}", part, kind)
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from _leaves(f"{path}[{index}]", part, None)
    else:
        yield path, _text(value, kind)


def _text(value: Any, kind: object) -> str:
    if kind == Quantities:
        with suppress(InputError):
            return quantity_text(parse_quantity(value))
    if kind in _TIMES:
        return instant_text(value)
    return value if isinstance(value, str) else json.dumps(value)
