"""Password hashes: scrypt for those made here, and RabbitMQ's salted digests for imported ones.

A hash is base64 of the salt followed by the digest. scrypt takes tens of milliseconds on
purpose, so `hash_password` and `PasswordHash.matches` belong in a thread.
"""

import base64
import hashlib
import hmac
import secrets
from dataclasses import dataclass

from amqp_server.wire.errors import precondition_failed

SCRYPT = "amqp_server_password_hashing_scrypt"
SHA256 = "rabbit_password_hashing_sha256"
_RABBITMQ_DIGESTS = {
    SHA256: "sha256",
    "rabbit_password_hashing_sha512": "sha512",
    "rabbit_password_hashing_md5": "md5",
}


def _salt_bytes(algorithm: str) -> int:
    return 16 if algorithm == SCRYPT else 4


def _encode(algorithm: str, salt: bytes, password: bytes) -> str:
    if algorithm == SCRYPT:
        digest = hashlib.scrypt(password, salt=salt, n=1 << 13, r=8, p=10, dklen=32)
    else:
        digest = hashlib.new(_RABBITMQ_DIGESTS[algorithm], salt + password).digest()
    return base64.b64encode(salt + digest).decode()


@dataclass(frozen=True)
class PasswordHash:
    """An empty `encoded` matches no password: its user logs in with a certificate only."""

    encoded: str = ""
    algorithm: str = SHA256

    def __post_init__(self) -> None:
        if self.algorithm != SCRYPT and self.algorithm not in _RABBITMQ_DIGESTS:
            raise precondition_failed(f"unknown password hashing algorithm '{self.algorithm}'")
        try:
            base64.b64decode(self.encoded, validate=True)
        except ValueError:
            raise precondition_failed("the password hash is not base64") from None

    def __repr__(self) -> str:
        return f"<{self.algorithm} hash>"

    def matches(self, password: bytes) -> bool:
        salt = base64.b64decode(self.encoded)[: _salt_bytes(self.algorithm)]
        return hmac.compare_digest(_encode(self.algorithm, salt, password), self.encoded)


def hash_password(password: bytes, algorithm: str = SCRYPT) -> PasswordHash:
    salt = secrets.token_bytes(_salt_bytes(algorithm))
    return PasswordHash(_encode(algorithm, salt, password), algorithm)
