"""Opening a port before anything else starts, so that a taken port fails at once."""

import socket

from queueledger.domain.errors import FatalError


def listen(host: str, port: int, flag: str) -> socket.socket:
    """The address :: takes IPv4 too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise FatalError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another with {flag}"
        ) from error
