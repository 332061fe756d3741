"""Who is at the other end of a loopback connection. Any user of a host can listen on its ports."""

import select
import socket
import sys
import time
from pathlib import Path

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_IPV4_MAPPED = bytes(10) + b"\xff\xff"


def peer_uid(connection: socket.socket, seconds: float) -> int | None:
    """The user whose process accepted this IPv4 connection, or None if that cannot be told.

    It looks at the connection and not at the listener, which could change hands in between.
    """
    try:
        ends = connection.getpeername(), connection.getsockname()
    except OSError:  # It has been reset already.
        return None
    wanted = [[_spelled(prefix, *end) for end in ends] for prefix in (b"", _IPV4_MAPPED)]
    tables = [table for table in _TABLES if table.exists()]
    deadline = time.monotonic() + seconds
    while tables and time.monotonic() < deadline:
        rows = (line.split() for table in tables for line in table.read_text().splitlines())
        # Until it is accepted, a connection has no inode, and some kernels show it as root's.
        if owners := [int(row[7]) for row in rows if row[1:3] in wanted and row[9] != "0"]:
            return owners[0]
        if select.select([connection], [], [], 0.02)[0]:
            break  # It was closed, perhaps by a service that failed to start.
    return None


def _spelled(prefix: bytes, host: str, port: int) -> str:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    address = prefix + socket.inet_aton(host)
    words = (
        int.from_bytes(address[at : at + 4], sys.byteorder) for at in range(0, len(address), 4)
    )
    return f"{''.join(f'{word:08X}' for word in words)}:{port:04X}"
