"""Writing a file that must never be half there."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from queueledger.domain.errors import InputError


@contextmanager
def new_file(path: Path) -> Iterator[Callable[[bytes], None]]:
    """It appears whole or not at all, readable by its owner alone."""
    if path.exists():
        raise InputError(f"{path} exists, and an earlier archive is evidence; choose another name")

    @contextmanager
    def writing() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    def write(chunk: bytes) -> None:
        with writing():
            draft.write(chunk)

    with writing():
        descriptor, name = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with writing(), os.fdopen(descriptor, "wb") as draft:
            yield write
            draft.flush()
            os.fsync(descriptor)
            Path(name).rename(path)
    finally:
        Path(name).unlink(missing_ok=True)
