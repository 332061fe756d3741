"""Replicas that start together agree on one key, and nothing overwrites a key."""

import asyncio

import pytest

from queueledger.kube.resources import SECRETS
from queueledger.settings import Settings
from queueledger.signing.key_stores import (
    SECRET,
    FolderKeyStore,
    KeyStoreError,
    SecretKeyStore,
    key_folder,
)
from queueledger.signing.keyring import Keyring, Receipt
from queueledger.signing.keys import private_pem
from tests.support.objects import create_namespace, unique


@pytest.mark.parametrize("kind", ["folder", "secret"])
async def test_rivals_make_one_key_and_lose_no_receipt(kind, cluster, tmp_path):
    folder, namespace = FolderKeyStore(tmp_path / "keys"), unique("absent")
    store = folder if kind == "folder" else SecretKeyStore(cluster, namespace)
    made = await asyncio.gather(*(store.load_or_create() for _ in range(4)))
    receipts = tuple(Receipt(number, f"2026-0{number}", "hash") for number in range(1, 5))
    await asyncio.gather(
        *(store.update(lambda ring, own=own: ring.with_receipts([own])) for own in receipts)
    )
    keyring = await store.load()
    assert {each.public for each in made} == {(keyring.current,)}
    assert keyring.receipts == receipts


async def test_an_administrators_own_key_is_used(cluster):
    own, namespace = Keyring().rotated(), await create_namespace(cluster, unique("own"))
    data = {"private.pem": private_pem(own.private).decode()}
    await cluster.create(
        SECRETS, {"metadata": {"namespace": namespace, "name": SECRET}, "stringData": data}
    )
    assert (await SecretKeyStore(cluster, namespace).load_or_create()).public == own.public


async def test_a_key_is_private_and_a_damaged_one_is_left_alone(tmp_path):
    store, path = FolderKeyStore(tmp_path), tmp_path / "private.pem"
    await store.load_or_create()
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("half a key")
    for attempt in (store.load_or_create(), store.update(Keyring.rotated)):
        with pytest.raises(KeyStoreError, match=r"private\.pem .* is not an unencrypted Ed25519"):
            await attempt
    assert path.read_text() == "half a key"


def test_processes_that_share_a_database_share_the_key(tmp_path):
    assert key_folder(Settings(data_dir=tmp_path)) == tmp_path / "signing"
    assert key_folder(Settings(database_url="postgresql://db")) is None
    assert (
        key_folder(Settings(database_url="postgresql://db", signing_key_dir=tmp_path)) == tmp_path
    )
