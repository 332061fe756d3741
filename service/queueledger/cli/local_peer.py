"""Who is at the other end of a loopback connection. Any user of a host can listen on its ports."""

import os
import select
import socket
import sys
import time
from pathlib import Path

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_LISTEN = "0A"
_IPV4_MAPPED = bytes(10) + b"\xff\xff"


def peer_uid(connection: socket.socket, seconds: float) -> int | None:
    """The user whose process has the other end of this IPv4 connection, or None if unknown.

    It looks at the connection and not at the listener, which could change hands in between.
    """
    try:
        ends = connection.getpeername(), connection.getsockname()
    except OSError:  # It has been reset already.
        return None
    wanted = [[_spelled(prefix, *end) for end in ends] for prefix in (b"", _IPV4_MAPPED)]
    places = {_spelled(b"", host, ends[0][1]) for host in (ends[0][0], "0.0.0.0")}
    places.add(f"{0:032}:{ends[0][1]:04X}")
    tables = [table for table in _TABLES if table.exists()]
    deadline = time.monotonic() + seconds
    while tables and time.monotonic() < deadline:
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        # Until it is accepted, a connection has no inode, and some kernels show it as root's.
        if owners := [int(row[7]) for row in rows if row[1:3] in wanted and row[9] != "0"]:
            return owners[0]
        # Another user's listener may never accept, and nothing would be sent if it did.
        listeners = {int(row[7]) for row in rows if row[3] == _LISTEN and row[1] in places}
        if listeners and listeners.isdisjoint((os.geteuid(), 0)):
            return min(listeners)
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
