"""A TLS serving certificate that is reloaded when its files change."""

import asyncio
import logging
import ssl
from pathlib import Path

from queueledger.installation.certificates import CERTIFICATE, KEY

logger = logging.getLogger(__name__)

_RELOAD_SECONDS = 2


class ServingCertificate:
    """Load the certificate from a folder. `remedy` is logged while it has no usable one."""

    def __init__(self, folder: Path, remedy: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = folder / CERTIFICATE, folder / KEY
        self._remedy = remedy
        self._loaded: list[bytes] = []
        self._complaint = ""

    async def loaded(self) -> None:
        while not self.reload():
            await asyncio.sleep(_RELOAD_SECONDS)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            self.reload()

    def reload(self) -> bool:
        """Reload, and return whether there is a certificate.

        A broken one never replaces a good one.
        """
        try:
            if (content := [path.read_bytes() for path in self._files]) != self._loaded:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*self._files, password="")
                self.context.load_cert_chain(*self._files)
                self._loaded = content
        except OSError as error:
            if self._complaint != str(error):
                folder, cause = self._files[0].parent, error.strerror
                logger.warning("no usable certificate in %s (%s); %s", folder, cause, self._remedy)
            self._complaint = str(error)
        return bool(self._loaded)
