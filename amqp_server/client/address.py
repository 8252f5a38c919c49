"""Where a broker is and how to log in to it, and the URLs that say so."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}


@dataclass
class BrokerAddress:
    host: str
    port: int
    vhost: str
    user: str
    password: str = field(repr=False)
    tls: ssl.SSLContext | None = None


def parse_url(url: str, ca_file: Path | None = None) -> BrokerAddress:
    """Raises ValueError for a bad URL or CA file. The error never shows the password."""
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        usable = parts.scheme in _DEFAULT_PORTS and not (parts.query or parts.fragment)
    except (ValueError, KeyError):
        usable = False
    if not (usable and parts.hostname) or "@" in parts.path:
        raise ValueError(
            "the URL must be like amqp://USER:PASSWORD@HOST:5672/VHOST, or amqps://, "
            "with any / ? # in the password percent-encoded"
        )
    try:
        tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "amqps" else None
    except OSError as error:
        raise ValueError(f"cannot use {ca_file} as a CA file: {error}") from None
    user, password = (parts.username, parts.password or "") if parts.username else ("guest",) * 2
    vhost = unquote(parts.path[1:]) or "/"
    return BrokerAddress(parts.hostname, port, vhost, unquote(user), unquote(password), tls)
