"""TLS and SASL toward Kafka."""

import ssl
from typing import Any

from queueledger.domain.errors import FatalError
from queueledger.settings import Settings


def security_of(settings: Settings) -> dict[str, Any]:
    """aiokafka's keywords. The files are read anew for each client, so they may be rotated."""
    user, password = settings.kafka_username, settings.kafka_password
    has_files = settings.kafka_ca_file or settings.kafka_cert_file
    protocol = settings.kafka_protocol or (
        "SASL_SSL" if user or password else "SSL" if has_files else "PLAINTEXT"
    )
    options: dict[str, Any] = {"security_protocol": protocol}
    if protocol.startswith("SASL"):
        if not (user and password):
            raise FatalError(
                f"{protocol} needs QUEUELEDGER_KAFKA_USERNAME and QUEUELEDGER_KAFKA_PASSWORD"
            )
        options["sasl_mechanism"] = settings.kafka_mechanism
        options["sasl_plain_username"] = user
        options["sasl_plain_password"] = password.get_secret_value()
    if protocol.endswith("SSL"):
        options["ssl_context"] = _context(settings)
    return options


def _context(settings: Settings) -> ssl.SSLContext:
    reading = f"QUEUELEDGER_KAFKA_CA_FILE ({settings.kafka_ca_file})"
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
        # Like Kafka's own clients, accept a private CA that lacks optional extensions.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if certificate := settings.kafka_cert_file:
            reading = f"QUEUELEDGER_KAFKA_CERT_FILE ({certificate}) with its key"
            # With no password given, an encrypted key would prompt on the terminal.
            context.load_cert_chain(certificate, settings.kafka_key_file, password="")
    except OSError as error:
        raise FatalError(f"cannot read {reading} as PEM: {error.strerror}") from error
    return context
