"""Ed25519 keys. A public key is its 32 bytes, and on disk every key is PEM."""

import re
from collections.abc import Iterable
from hashlib import sha256

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from queueledger.domain.errors import InputError

_PEM = serialization.Encoding.PEM
_PUBLIC_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")


def key_id(public: bytes) -> str:
    """Short enough to read aloud, and too long for a forger to make a key that has it."""
    return sha256(public).hexdigest()[:32]


def public_of(private: Ed25519PrivateKey) -> bytes:
    return private.public_key().public_bytes_raw()


def is_signed_by(public: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except InvalidSignature, ValueError:
        return False
    return True


def private_pem(private: Ed25519PrivateKey) -> bytes:
    pkcs8 = serialization.PrivateFormat.PKCS8
    return private.private_bytes(_PEM, pkcs8, serialization.NoEncryption())


def public_pem(keys: Iterable[bytes]) -> bytes:
    spki = serialization.PublicFormat.SubjectPublicKeyInfo
    return b"".join(Ed25519PublicKey.from_public_bytes(k).public_bytes(_PEM, spki) for k in keys)


def parse_private(pem: bytes, name: str) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(pem, None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{name} is not an unencrypted Ed25519 private key in PEM")
    return key


def parse_public(pem: bytes, name: str) -> list[bytes]:
    """Every public key in a PEM bundle, which must have at least one."""
    try:
        keys = list(map(serialization.load_pem_public_key, _PUBLIC_BLOCK.findall(pem)))
    except ValueError, UnsupportedAlgorithm:
        keys = []
    found = [key.public_bytes_raw() for key in keys if isinstance(key, Ed25519PublicKey)]
    if not found or len(found) < len(keys):
        raise InputError(
            f"{name} does not hold Ed25519 public keys in PEM; "
            "`queueledger audit keys -o pem` prints them"
        )
    return found
