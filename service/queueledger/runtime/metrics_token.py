"""The token that guards the metrics port.

Comparing it with a file asks nothing of the API server, whoever scrapes and however often. And a
scraper never has to send its own Kubernetes token over plain HTTP.
"""

from hmac import compare_digest
from pathlib import Path

from cachetools.func import ttl_cache


def is_authorized(authorization: str, token_file: Path | None) -> bool:
    """While the file is missing or empty, nobody is."""
    scheme, _, given = authorization.partition(" ")
    expected = _token_in(token_file) if token_file else b""
    matches = compare_digest(given.strip().encode(errors="replace"), expected)
    return bool(expected) and scheme.lower() == "bearer" and matches


@ttl_cache(ttl=1)
def _token_in(path: Path) -> bytes:
    try:
        return path.read_bytes().strip()
    except OSError:
        return b""
