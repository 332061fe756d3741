"""Where the keyring is kept: in a folder, or in a Secret that all replicas share."""

import asyncio
import logging
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.embedded.locks import claim_folder
from queueledger.embedded.process import write_private
from queueledger.kube.client import CLUSTER_ERRORS, ApiError, Cluster, Object, lost_race
from queueledger.kube.resources import NAMESPACES, SECRETS
from queueledger.settings import Settings
from queueledger.signing.keyring import FILES, Keyring
from queueledger.signing.keys import key_id
from queueledger.supervision import describe

logger = logging.getLogger(__name__)

SECRET = "queueledger-signing-key"
SECRET_VERBS = ("get", "create", "patch")

_WAIT_SECONDS = 20

type Change = Callable[[Keyring], Keyring]


class KeyStoreError(QueueledgerError):
    """The keyring cannot be read or written."""


class KeyStore(ABC):
    place: str
    """For messages."""

    async def load(self) -> Keyring:
        """It is empty until a key has been made."""
        async with self._reporting("read"):
            return await self._load()

    async def update(self, change: Change) -> Keyring:
        """Atomic between processes. `change` may be called again if another came first."""

        def change_with_key(keyring: Keyring) -> Keyring:
            changed = change(keyring)
            return changed if changed.private else changed.rotated()

        async with self._reporting("write"):
            return await self._update(change_with_key)

    async def load_or_create(self) -> Keyring:
        if not (keyring := await self.load()).private:
            keyring = await self.update(lambda unchanged: unchanged)
            made = key_id(keyring.current or b"")
            logger.info("closes are signed with the new key %s, in %s", made, self.place)
        return keyring

    @abstractmethod
    async def _load(self) -> Keyring: ...

    @abstractmethod
    async def _update(self, change: Change) -> Keyring: ...

    @asynccontextmanager
    async def _reporting(self, verb: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                yield
        except (*CLUSTER_ERRORS, QueueledgerError) as error:
            cause = f"cannot {verb} the signing key in {self.place}: {describe(error)}"
            raise KeyStoreError(cause) from error


class FolderKeyStore(KeyStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.place = f"the folder {folder}"

    async def _load(self) -> Keyring:
        files = {}
        for name in FILES:
            with suppress(FileNotFoundError):
                files[name] = (self._folder / name).read_bytes()
        return Keyring.from_files(files, self.place)

    async def _update(self, change: Change) -> Keyring:
        with await claim_folder(self._folder, _WAIT_SECONDS / 2):
            keyring = change(await self._load())
            for name, content in keyring.files().items():
                write_private(self._folder / name, content)
        return keyring


class SecretKeyStore(KeyStore):
    """The chart does not render the Secret, so no upgrade, sync or uninstall can replace it."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster, self._namespace = cluster, namespace
        self.place = f"the Secret {namespace}/{SECRET}"

    async def _load(self) -> Keyring:
        return self._keyring(await self._cluster.get(SECRETS, SECRET, self._namespace) or {})

    async def _update(self, change: Change) -> Keyring:
        while True:
            try:
                secret = await self._cluster.get(SECRETS, SECRET, self._namespace)
                secret = secret or await self._create()
                keyring = change(self._keyring(secret))
                patch = {
                    "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]},
                    "data": {k: b64encode(v).decode() for k, v in keyring.files().items()},
                }
                await self._cluster.patch(SECRETS, SECRET, patch, namespace=self._namespace)
                return keyring
            except ApiError as error:
                if not lost_race(error):
                    raise
                await asyncio.sleep(0.1)

    async def _create(self) -> Object:
        """An apply names the object, so RBAC can allow creating this one Secret and no other."""
        empty = {"metadata": {"namespace": self._namespace, "name": SECRET}}
        try:
            return await self._cluster.apply(SECRETS, empty, manager=SECRET)
        except ApiError as error:
            # `run` must work with only a kubeconfig, before any `install`.
            if error.status == HTTPStatus.NOT_FOUND:
                await self._cluster.create(NAMESPACES, {"metadata": {"name": self._namespace}})
            raise

    def _keyring(self, secret: Object) -> Keyring:
        files = {name: b64decode(text) for name, text in secret.get("data", {}).items()}
        return Keyring.from_files(files, self.place)


class FixedKeyStore(KeyStore):
    """An auditor's public keys, for the API over a replayed ledger."""

    place = "--key"

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring

    async def load_or_create(self) -> Keyring:
        return self._keyring

    async def _load(self) -> Keyring:
        return self._keyring

    async def _update(self, change: Change) -> Keyring:
        raise InputError("a replay signs nothing")


def key_folder(settings: Settings) -> Path | None:
    """None if the key is in the Secret: processes that share a database must share the key."""
    return settings.signing_key_dir or (
        None if settings.database_url else settings.data_dir / "signing"
    )


@asynccontextmanager
async def open_key_store(settings: Settings) -> AsyncIterator[KeyStore]:
    if folder := key_folder(settings):
        yield FolderKeyStore(folder)
        return
    # Its own connection, so that a refusal stops only closes and leaves the process ready.
    async with Cluster.chosen_by(settings) as cluster:
        yield SecretKeyStore(cluster, settings.namespace)


async def read_keyring(settings: Settings) -> Keyring | str:
    """The service's keyring or else why there is none, for a command that can go on without."""
    try:
        async with open_key_store(settings) as store:
            keyring = await store.load()
    except QueueledgerError as error:
        return str(error)
    return keyring if keyring.private else f"there is no signing key in {store.place}"
