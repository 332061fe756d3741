"""The archive folder. A file gets its name only once it is on disk and has been read back."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from queueledger.domain.accounting.facts import CloseFact, ExpiryFact
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.opening.format import Opening

_OPENING = ".opening.zst"


class ArchiveFolder:
    def __init__(self, path: Path) -> None:
        """It is not created, since a volume that failed to mount must not go unnoticed."""
        if not path.is_dir():
            raise InputError(f'the archive folder "{path}" does not exist')
        self.path = path

    async def keep(
        self, name: str, chunks: AsyncIterable[bytes], check: Callable[[Path], object]
    ) -> str:
        """Returns the file's SHA-256. One that is there already is checked, and never replaced."""
        path = self.path / name
        with _reporting(path):
            is_new = not path.exists()
            written = await self._write(name, chunks) if is_new else path
            try:
                digest = await asyncio.to_thread(_read_back, written, check)
            except QueueledgerError as error:
                if is_new:
                    written.unlink()
                advice = "" if is_new else "; move it aside, and it will be written again"
                raise QueueledgerError(f'"{path}" fails its check ({error}){advice}') from None
            written.rename(path)
            await asyncio.to_thread(_sync, self.path)
        return digest

    async def _write(self, name: str, chunks: AsyncIterable[bytes]) -> Path:
        for abandoned in self.path.glob("*.queueledger-part"):
            abandoned.unlink()
        descriptor, partial = tempfile.mkstemp(".queueledger-part", f"{name}.", self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                async for chunk in chunks:
                    await asyncio.to_thread(file.write, chunk)
        except BaseException:
            Path(partial).unlink()
            raise
        return Path(partial)

    @contextmanager
    def opening(self, event: bytes, expiry: ExpiryFact) -> Iterator[Opening]:
        path = self.path / opening_name(expiry)
        with _reporting(path):
            file = path.open("rb")
        with file:
            yield Opening(event, file)

    def remove_openings(self, closes: Iterable[CloseFact], current: ExpiryFact) -> None:
        """Those of earlier expiries and of failed attempts. The current one has all they had."""
        prefixes = tuple(_prefix(close.month, close.id) for close in closes)
        with _reporting(self.path):
            for path in self.path.glob(f"*{_OPENING}"):
                if path.name.startswith(prefixes) and path.name != opening_name(current):
                    path.unlink()


def opening_name(expiry: ExpiryFact) -> str:
    name = f"{_prefix(expiry.month, expiry.close_id)}{expiry.opening_hash[:8]}{_OPENING}"
    return name.replace("/", "")  # The event may come from anywhere.


def _prefix(month: str, close_id: str) -> str:
    """With the close's id, since several ledgers may share a folder."""
    return f"{month}-{close_id[:8]}-"


def _read_back(path: Path, check: Callable[[Path], object]) -> str:
    _sync(path)
    check(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    """It also leaves the page cache, so that what is read next comes from the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QueueledgerError(f'cannot use "{path}": {error.strerror or error}') from error
