"""Atomic file creation."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from queueledger.domain.errors import InputError


@contextmanager
def new_file(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Create `path` atomically, readable only by its owner.

    Yields the function that writes to it.
    """
    if path.exists():
        raise InputError(
            f'"{path}" already exists, and archives are never overwritten; choose another name'
        )

    @contextmanager
    def writing() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f'cannot write "{path}": {error.strerror}') from None

    def write(chunk: bytes) -> None:
        with writing():
            partial.write(chunk)

    with writing():
        descriptor, name = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with writing(), os.fdopen(descriptor, "wb") as partial:
            yield write
            partial.flush()
            os.fsync(descriptor)
            Path(name).rename(path)
    finally:
        Path(name).unlink(missing_ok=True)
