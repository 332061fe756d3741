"""What an auditor brings along: a saved statement or digest, or heads copied from paper."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from queueledger.audit.chains import Anchor
from queueledger.domain.errors import InputError
from queueledger.domain.events import Serial

MAX_BYTES = 2**28

_HEAD = re.compile(r"([0-9]{1,3}):([0-9]{1,18}):([0-9a-fA-F]{64})")


class _Point(msgspec.Struct):
    partition: Serial
    sequence: Serial
    head: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]


class _Statement(msgspec.Struct):
    tenant: str
    lines: list[dict[str, str]]


class _Saved(msgspec.Struct):
    cut: Annotated[list[_Point], Meta(min_length=1)]
    month: str = ""
    statements: list[_Statement] = []


class Voucher(NamedTuple):
    name: str
    anchors: list[Anchor]
    statement: dict[str, Any] | None
    """None for a digest."""


def read_voucher(path: Path) -> Voucher:
    """The output of `statement -o json` or of `audit digest -o json`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB; give one tenant's statement")
    try:
        document = json.loads(content)
        saved = msgspec.convert(document, _Saved)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is not the JSON of `statement -o json` or `audit digest -o json` ({error})"
        ) from None
    anchors = [Anchor(p.partition, p.sequence, bytes.fromhex(p.head), str(path)) for p in saved.cut]
    # The count is no part of any bill, and a tenant's copy lacks it.
    statement = {"statements": [], **document, "quarantined": None}
    return Voucher(str(path), anchors, statement if saved.month else None)


def parse_head(text: str) -> Anchor:
    if (match := _HEAD.fullmatch(text.strip())) is None:
        raise InputError(
            f"--head {text[:100]!r} is not PARTITION:SEQUENCE:HEAD, with 64 hex digits"
        )
    return Anchor(int(match[1]), int(match[2]), bytes.fromhex(match[3]), "--head")
