"""Chain heads that an auditor kept: in a saved statement or digest, or given by --head."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from queueledger.audit.chain_check import TrustedHead
from queueledger.audit.limited_reads import read_small_file
from queueledger.domain.accounting.events import Serial
from queueledger.domain.errors import InputError

MAX_BYTES = 2**28

_HEAD = re.compile(r"([0-9]{1,3}):([0-9]{1,18}):([0-9a-fA-F]{64})")


class _Point(msgspec.Struct):
    partition: Serial
    sequence: Serial
    head: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]


class _SavedStatement(msgspec.Struct):
    tenant: str
    lines: list[dict[str, Any]]


class _SavedFile(msgspec.Struct):
    cut: Annotated[list[_Point], Meta(min_length=1)]
    month: str = ""
    quarantined: int | None = None
    statements: list[_SavedStatement] = []


class TrustedHeads(NamedTuple):
    name: str
    heads: list[TrustedHead]
    statement: dict[str, Any] | None
    """None for a digest."""
    tenants: frozenset[str] = frozenset()
    is_whole: bool = False
    """Whether it was saved with every tenant's statement."""

    @property
    def month(self) -> str | None:
        return self.statement["month"] if self.statement else None

    def covers(self, tenant: str) -> bool:
        return self.is_whole or tenant in self.tenants


def read_trusted_heads(path: Path) -> TrustedHeads:
    """The output of `statement -o json` or of `audit digest -o json`."""
    content = read_small_file(path, MAX_BYTES, "; give one tenant's statement")
    try:
        document = json.loads(content)
        saved = msgspec.convert(document, _SavedFile)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is not the JSON of `statement -o json` or `audit digest -o json` ({error})"
        ) from None
    heads = [
        TrustedHead(p.partition, p.sequence, bytes.fromhex(p.head), str(path)) for p in saved.cut
    ]
    # The count is no part of any bill, and a tenant's copy lacks it.
    statement = {"statements": [], **document, "quarantined": None}
    tenants = frozenset(each.tenant for each in saved.statements)
    is_whole = saved.quarantined is not None
    return TrustedHeads(str(path), heads, statement if saved.month else None, tenants, is_whole)


def parse_head(text: str) -> TrustedHead:
    if (match := _HEAD.fullmatch(text.strip())) is None:
        raise InputError(
            f"--head {text[:100]!r} is not PARTITION:SEQUENCE:HEAD, with 64 hex digits"
        )
    return TrustedHead(int(match[1]), int(match[2]), bytes.fromhex(match[3]), "--head")
