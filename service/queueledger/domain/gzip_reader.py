"""Unpacking gzip from anyone."""

import gzip
import io
from typing import Any, BinaryIO

MAX_PADDING_BYTES = 2**20


class _MeteredFile(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.allowance = MAX_PADDING_BYTES

    def read(self, size: int = -1, /) -> bytes:
        data = self._file.read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise OSError(f"more than {MAX_PADDING_BYTES >> 20} MiB of it unpacks to nothing")
        return data


class GzipReader(io.RawIOBase):
    """`gzip` alone skips any amount of zeros, file names and empty members, a byte at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self._packed = _MeteredFile(file)
        self._unpacked = gzip.GzipFile(fileobj=self._packed, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        size = self._unpacked.readinto1(buffer)
        self._packed.allowance = min(self._packed.allowance + 2 * size, MAX_PADDING_BYTES)
        return size
