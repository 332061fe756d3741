"""Keys and certificates for servers on loopback."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from queueledger.embedded.process import LOOPBACK, write_private


@dataclass(frozen=True)
class Certificate:
    """PEM files. The certificate signs itself, so clients take it as their authority too."""

    certificate: Path
    key: Path


def loopback_certificate(directory: Path, name: str) -> Certificate:
    """`name.crt` and `name.key` in `directory`, for 127.0.0.1 and localhost; made once."""
    files = Certificate(directory / f"{name}.crt", directory / f"{name}.key")
    if files.certificate.exists():
        return files
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    names = [x509.IPAddress(ip_address(LOOPBACK)), x509.DNSName("localhost")]
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.TraditionalOpenSSL
    write_private(files.key, key.private_bytes(pem, key_format, serialization.NoEncryption()))
    write_private(files.certificate, certificate.public_bytes(pem))
    return files
