"""The webhooks' certificate, for installations without Helm or cert-manager."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from queueledger.domain.errors import InputError
from queueledger.settings import Settings

CERTIFICATE = "tls.crt"
KEY = "tls.key"

_LIFETIME = timedelta(days=3650)
_RENEW_WITHIN = timedelta(days=365)


def certificate_folder(settings: Settings) -> Path:
    return settings.admission_cert_dir or settings.data_dir / "admission"


def self_signed(*hosts: str, name: str = "queueledger") -> tuple[bytes, bytes]:
    """Create a self-signed certificate and its key, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName(map(_name_of, hosts)), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.TraditionalOpenSSL
    return certificate.public_bytes(pem), key.private_bytes(
        pem, key_format, serialization.NoEncryption()
    )


def certificates_in(path: Path) -> str:
    """In PEM, without any key that the file also holds."""
    try:
        found = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} holds no certificate in PEM") from None
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in found).decode()


def is_good_for(certificate: bytes, host: str) -> bool:
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        names = parsed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except ValueError, x509.ExtensionNotFound:
        return False
    lasts = parsed.not_valid_after_utc - datetime.now(UTC) > _RENEW_WITHIN
    return lasts and _name_of(host) in names


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
