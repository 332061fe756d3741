"""The hash chain over one partition's events.

Offsets are not hashed, so a topic restored from the database has the same chain.
"""

from hashlib import sha256

GENESIS = bytes(32)


def link(head: bytes, recorded_ms: int, payload: bytes) -> bytes:
    return sha256(head + recorded_ms.to_bytes(8, signed=True) + payload).digest()
