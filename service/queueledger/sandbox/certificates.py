"""Keys and certificates for servers on loopback."""

from dataclasses import dataclass
from pathlib import Path

from queueledger.embedded.process import LOOPBACK, write_private
from queueledger.installation.certificates import self_signed


@dataclass(frozen=True)
class Certificate:
    """The PEM files of a self-signed certificate. Clients use the certificate as their CA."""

    certificate: Path
    key: Path


def loopback_certificate(directory: Path, name: str) -> Certificate:
    """Create `name.crt` and `name.key` in `directory` for 127.0.0.1 and localhost, if missing."""
    files = Certificate(directory / f"{name}.crt", directory / f"{name}.key")
    if not files.certificate.exists():
        certificate, key = self_signed(LOOPBACK, "localhost", name=name)
        write_private(files.key, key)
        write_private(files.certificate, certificate)
    return files
