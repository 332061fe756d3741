"""Locks between processes, which the kernel releases when their holders die."""

import asyncio
import fcntl
import os
import time
from pathlib import Path
from typing import IO

from queueledger.embedded.errors import ServerError


async def lock_file(path: Path, *, wait_s: float) -> IO[bytes] | None:
    """Lock `path` until the returned file is closed; None if it stays taken for `wait_s`."""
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


async def claim_folder(directory: Path) -> IO[bytes]:
    """Make `directory` if need be, private, and become its only user."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The wait covers the servers of a killed owner, which take a moment to exit.
        lock = await lock_file(directory / "lock", wait_s=3)
    except OSError as error:
        raise ServerError(f"cannot use the folder {directory}: {error.strerror}") from error
    if lock is None:
        raise ServerError(
            f"{directory} is in use by another queueledger: stop that one, or choose another folder"
        )
    return lock
