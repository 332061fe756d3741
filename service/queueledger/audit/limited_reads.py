"""Reading a file that an auditor names, up to a limit."""

from pathlib import Path

from queueledger.domain.errors import InputError


def read_small_file(path: Path, max_bytes: int, advice: str) -> bytes:
    """`advice` ends the message for a file that is too large."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is over {max_bytes >> 20} MiB{advice}")
    return content
