"""The chart's own PostgreSQL: the private server, opened to the release's other pods.

The password and the certificate are kept on the volume, and copied from there to a Secret that the
chart leaves empty. So no rendering of the chart can change them, and a lost Secret loses nothing.
"""

import asyncio
import logging
import math
import pwd
from pathlib import Path
from urllib.parse import urlsplit

from queueledger.embedded.postgres import ROLE, Postgres, give
from queueledger.embedded.process import LOOPBACK, write_private
from queueledger.installation.certificates import is_good_for, self_signed
from queueledger.kube.client import CLUSTER_ERRORS, Cluster
from queueledger.kube.resources import SECRETS
from queueledger.settings import Settings
from queueledger.supervision import describe, together

logger = logging.getLogger(__name__)

NAME = "queueledger-postgres"
"""The name of the Secret, and of the service account that may write it."""

_CLIENT_OPTIONS = "sslmode=verify-full&sslrootcert=/etc/queueledger/database/ca.crt"
_ACCESS = f"hostssl all {ROLE} all scram-sha-256\nhost all {ROLE} {LOOPBACK}/32 scram-sha-256\n"
_PUBLISH_SECONDS = 5


class _ChartPostgres(Postgres):
    # In an upgrade from one pod, that pod holds the folder until it has shut down.
    lock_wait_s = math.inf

    def __init__(self, directory: Path, host: str, port: int, address: str) -> None:
        # To PostgreSQL, "::" means only IPv6.
        listen = {"listen_addresses": "*" if host == "::" else host, "ssl": "on"}
        super().__init__(directory, settings=listen)
        self.port = port
        self.log = None
        self._address = address
        self._certificate = self._data / "server.crt"

    def secret(self) -> dict[str, str]:
        url = f"postgresql://{ROLE}:{self.password}@{self._address}/postgres?{_CLIENT_OPTIONS}"
        return {"url": url, "ca.crt": self._certificate.read_text()}

    def _configure(self, user: pwd.struct_passwd | None) -> None:
        name = urlsplit(f"//{self._address}").hostname or ""
        key, access = self._data / "server.key", self._data / "pg_hba.conf"
        has_both = key.exists() and self._certificate.exists()
        if not (has_both and is_good_for(self._certificate.read_bytes(), name)):
            # After a crash between the two writes, the next start must make both again.
            self._certificate.unlink(missing_ok=True)
            certificate_pem, key_pem = self_signed(name)
            write_private(key, key_pem)
            write_private(self._certificate, certificate_pem)
        key.chmod(0o600)  # PostgreSQL refuses a key that an fsGroup has made group-readable.
        write_private(access, _ACCESS)
        if user:
            for path in (key, self._certificate, access):
                give(path, user)


async def run_chart_postgres(settings: Settings, address: str) -> None:
    """Run until cancelled, or until the server exits. Clients reach it at `address`."""
    server = _ChartPostgres(settings.data_dir / "postgres", settings.host, settings.port, address)

    async def fail_on_exit() -> None:
        raise await server.exited()

    logger.info('starting PostgreSQL in "%s", once no other pod uses it', server.directory)
    async with Cluster.chosen_by(settings) as cluster, server:
        await together(fail_on_exit(), _publish(cluster, settings.namespace, server))


async def _publish(cluster: Cluster, namespace: str, server: _ChartPostgres) -> None:
    """Write the Secret again and again, since Helm may replace it with an empty one at any time.

    The API server stores nothing for a patch that changes nothing.
    """
    reported = ""
    while True:
        try:
            await cluster.patch(SECRETS, NAME, {"stringData": server.secret()}, namespace=namespace)
            reported = ""
        except CLUSTER_ERRORS as error:
            if reported != describe(error):
                reported = describe(error)
                logger.warning(
                    'cannot write the Secret "%s", which new pods need (%s); '
                    "if it or its Role was deleted, run `helm upgrade`",
                    NAME,
                    reported,
                )
        await asyncio.sleep(_PUBLISH_SECONDS)
