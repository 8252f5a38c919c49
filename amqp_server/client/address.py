"""A broker's address and login, and how to read them from a URL."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}


class BadAddress(ValueError):
    """The URL or the CA file can't be used. The message doesn't repeat the URL's password."""


@dataclass
class BrokerAddress:
    host: str
    port: int
    vhost: str
    user: str
    password: str = field(repr=False)
    tls: ssl.SSLContext | None = None


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """A client's context that trusts `ca_file`, or without one, the system's authorities."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise BadAddress(f"cannot use {ca_file} as a CA file: {error}") from None


def parse_url(url: str, ca_file: Path | None = None) -> BrokerAddress:
    """Read an amqp:// or amqps:// URL. Raises `BadAddress` for a bad URL or CA file."""
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        usable = parts.scheme in _DEFAULT_PORTS and not (parts.query or parts.fragment)
    except (ValueError, KeyError):
        usable = False
    if not (usable and parts.hostname) or "@" in parts.path:
        raise BadAddress(
            "the URL must be like amqp://USER:PASSWORD@HOST:5672/VHOST, or amqps://, "
            "with any / ? # in the password percent-encoded"
        )
    tls = tls_context(ca_file) if parts.scheme == "amqps" else None
    user, password = (parts.username, parts.password or "") if parts.username else ("guest",) * 2
    vhost = unquote(parts.path[1:]) or "/"
    return BrokerAddress(parts.hostname, port, vhost, unquote(user), unquote(password), tls)
