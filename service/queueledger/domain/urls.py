"""Which URLs a credential may be sent to."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_confidential(url: str) -> bool:
    """Whether it is HTTPS, or HTTP that does not leave the machine."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return bool(host) if parts.scheme == "https" else parts.scheme == "http" and is_loopback(host)
