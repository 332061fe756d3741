"""From an uploaded file to CSV, within limits on what it may expand to."""

import asyncio
import io
import os
import sys
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from queueledger.billing.importing.cells import Spelling
from queueledger.domain.errors import InputError
from queueledger.domain.gzip_reader import GzipReader
from queueledger.supervision import in_thread

MAX_BYTES = 2**30
"""Of a file, both as it is sent and unpacked."""
WORKBOOK_MEMORY_BYTES = 384 * 2**20
"""Four imports at once must fit in the API's container."""
WORKBOOK_CPU_SECONDS = 120

_GZIP = b"\x1f\x8b"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@asynccontextmanager
async def as_csv(file: BinaryIO, spelling: Spelling) -> AsyncIterator[tuple[BinaryIO, Spelling]]:
    """The file's table as text, and how that is written."""
    with ExitStack() as stack:
        if _begins(file, _GZIP):
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            await in_thread(partial(_gunzip, packed, file))
        if _begins(file, _WORKBOOKS):
            workbook, file = file, stack.enter_context(tempfile.TemporaryFile())
            await _convert(workbook, file, spelling)
            spelling = replace(spelling, encoding="utf-8")
        yield file, spelling


def _begins(file: BinaryIO, magic: bytes | tuple[bytes, ...]) -> bool:
    file.seek(0)
    head = file.read(4)
    file.seek(0)
    return head.startswith(magic)


def _gunzip(packed: BinaryIO, unpacked: BinaryIO) -> None:
    reader = io.BufferedReader(GzipReader(packed))
    while True:
        try:
            chunk = reader.read(2**20)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"the gzip file is damaged or cut short: {error}") from None
        if not chunk:
            return
        if unpacked.tell() + len(chunk) > MAX_BYTES:
            raise InputError(
                f"the file unpacks to more than the limit of {MAX_BYTES // 2**20:,} MiB; "
                "import it in parts"
            )
        unpacked.write(chunk)


async def _convert(workbook: BinaryIO, text: BinaryIO, spelling: Spelling) -> None:
    """calamine holds a sheet's whole rectangle, and aborts its process if that does not fit."""
    limits = WORKBOOK_MEMORY_BYTES, WORKBOOK_CPU_SECONDS, MAX_BYTES
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-Wignore", "-m", f"{__spec__.parent}.workbook"),
        *(*map(str, limits), spelling.sheet or "", "," if spelling.decimal == "comma" else "."),
        env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        stdin=workbook,
        stdout=text,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        _, said = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode == os.EX_DATAERR:
        raise InputError(said.decode(errors="replace").strip())
    if child.returncode:
        raise InputError(
            f"the workbook is damaged, or cannot be read within the limits of "
            f"{WORKBOOK_MEMORY_BYTES // 2**20} MiB of memory and {WORKBOOK_CPU_SECONDS} seconds; "
            "save it as CSV"
        )
