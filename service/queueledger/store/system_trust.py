"""libpq's `sslrootcert=system`, which asyncpg would take for the name of a file."""

import asyncio
import os
import ssl
from collections.abc import Mapping
from urllib.parse import parse_qsl

from queueledger.domain.errors import FatalError

_OPTIONS = ("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl")


async def system_trust(url: str) -> ssl.SSLContext | None:
    """A context that verifies the server with the system's CAs, if the URL asks for that."""
    options = {name: os.environ.get(f"PG{name.upper()}", "") for name in _OPTIONS}
    options.update(parse_qsl(url.partition("?")[2]))
    if options["sslrootcert"] != "system":
        return None
    if options["sslmode"] not in ("", "verify-full"):
        # Anyone can get a certificate for some name from a public CA.
        raise FatalError(
            f"sslrootcert=system needs sslmode=verify-full, not sslmode={options['sslmode']}"
        )
    return await asyncio.to_thread(_context, options)


def _context(options: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As in libpq.
    if options["sslcert"]:
        key, password = options["sslkey"] or None, options.get("sslpassword", "")
        context.load_cert_chain(options["sslcert"], key, password)
    if options["sslcrl"]:
        context.load_verify_locations(options["sslcrl"])
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    return context
