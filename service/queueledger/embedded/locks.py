"""File locks between processes. The kernel releases a lock when its holder dies."""

import asyncio
import fcntl
import os
import time
from pathlib import Path
from typing import IO

from queueledger.embedded.errors import ServerError


async def lock_file(path: Path, *, wait_s: float) -> IO[bytes] | None:
    """Lock `path` until the returned file is closed. Returns None after waiting `wait_s`."""
    deadline = time.monotonic() + wait_s
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
    try:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    file.close()
                    return None
                await asyncio.sleep(0.05)
            else:
                return file
    except BaseException:
        file.close()
        raise


async def claim_folder(directory: Path, wait_s: float = 3) -> IO[bytes]:
    """Create `directory` with private permissions if needed, and lock it for this process.

    It waits, because the servers of a killed process take a moment to exit.
    """
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = await lock_file(directory / "lock", wait_s=wait_s)
    except OSError as error:
        raise ServerError(f"cannot use the folder {directory}: {error.strerror}") from error
    if lock is None:
        raise ServerError(
            f"{directory} is in use by another queueledger: stop that one, or choose another folder"
        )
    return lock
