"""An opening's bytes: JSON Lines in Zstandard frames. Each expiry adds to the end."""

import hashlib
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from typing import IO

import msgspec

from queueledger.domain.accounting.events import Serial
from queueledger.domain.accounting.facts import Data, Name, Short, Time
from queueledger.domain.accounting.holdings import Account
from queueledger.domain.errors import InputError, IntegrityError
from queueledger.signing.close_signature import ForgeryError, manifest_of
from queueledger.snapshots.format import MAX_LINE_BYTES, EventLine
from queueledger.snapshots.parts import parts_of
from queueledger.store.expiry import expiry_of

_COMPRESSION = 9


class _Line(Data, tag_field="type", tag=lambda name: name.removesuffix("Line").lower()):
    pass


class EdgesLine(_Line):
    """Instants within an hour up to which totals are kept. It precedes the totals that use them."""

    times: list[Time]


class KeptEventLine(_Line):
    """A `Close` or `Statement` event from before the cut."""

    partition: Serial
    event: EventLine


class OldGapLine(_Line):
    cluster: Short
    kind: Name
    start: Time
    end: Time


class TotalsLine(_Line):
    """The steps of one account's expired holdings. Each bucket begins at an hour or an edge."""

    account: Account
    resource: Name
    buckets: list[tuple[Time, int, int]]
    """Its start, the sum of its steps, and that of step x the seconds since its start."""


type Line = EdgesLine | KeptEventLine | OldGapLine | TotalsLine

_encode = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Line).decode


def append_lines(file: IO[bytes], lines: Iterable[Line]) -> None:
    file.seek(0, 2)
    file.write(zstd.compress(_encode(list(lines)), _COMPRESSION))


def read_lines(file: IO[bytes], start: int = 0) -> Iterator[Line]:
    """From the frame at `start` on. One reader at a time."""
    if file.seek(0, 2) == start:
        return
    file.seek(start)
    try:
        with zstd.ZstdFile(file) as stream:
            while text := stream.readline(MAX_LINE_BYTES):
                yield _decode(text)
    except (zstd.ZstdError, EOFError, ValueError, RecursionError) as error:
        raise IntegrityError(f"the ledger's opening is damaged ({error})") from None


def hash_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts_of(file):
        digest.update(part)
    return digest.hexdigest()


class Opening:
    """The bytes in `file`, once they are known to be those that the `Expiry` event names."""

    def __init__(self, event: bytes, file: IO[bytes]) -> None:
        self.event, self.file = event, file
        with _checking():
            self.expiry = expiry_of(event)
            if (manifest := manifest_of(event)) is None:
                raise ForgeryError
        self.key = manifest.key
        """Whose signature holds, whoever it belongs to."""
        if hash_of(file) != self.expiry.opening_hash:
            raise IntegrityError(
                f"the totals that were carried forward when {self.expiry.month} expired do not "
                "have the SHA-256 that was signed; they were changed or cut short"
            )

    def lines(self) -> Iterator[Line]:
        return read_lines(self.file)


@contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except ForgeryError, InputError:
        raise IntegrityError(
            "the Expiry event that the ledger begins with was changed after it was signed"
        ) from None
