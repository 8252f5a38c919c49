"""A node's cluster settings, checked, with the files read and the port open."""

import hashlib
import ipaddress
import re
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from amqp_server.server.listeners import open_port
from amqp_server.server.settings import Settings, StartupError
from amqp_server.server.tls import server_context

MIN_SECRET_BYTES = 8
_SECRET_ROUNDS = 50_000
_NAME = re.compile(r"[\w@.-]{1,100}", re.ASCII)


@dataclass(frozen=True)
class ClusterOptions:
    name: str
    host: str  # where other nodes reach this one
    socket: socket.socket
    etcd_urls: list[str]
    etcd_prefix: str
    etcd_tls: ssl.SSLContext | bool
    accept_tls: ssl.SSLContext | None
    dial_tls: ssl.SSLContext | None
    lease_s: int
    secret: bytes = field(repr=False)

    def secret_digest(self, cluster_id: str) -> bytes:
        """Slow to make, since etcd holds it."""
        return hashlib.pbkdf2_hmac("sha256", self.secret, cluster_id.encode(), _SECRET_ROUNDS)


def _secret(settings: Settings) -> bytes:
    secret, path = settings.cluster_secret or "", settings.cluster_secret_file
    try:
        secret = secret if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the cluster secret from {path}: {error}") from None
    if len(secret.strip().encode()) < MIN_SECRET_BYTES:
        raise StartupError(
            f"a cluster needs a shared secret of at least {MIN_SECRET_BYTES} characters, in "
            "AMQP_SERVER_CLUSTER_SECRET or --cluster-secret-file"
        )
    return secret.strip().encode()


def _client_context(ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert is not None:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        files = ", ".join(str(path) for path in (ca, cert, key) if path)
        raise StartupError(f"cannot load {files}: {error}") from None
    return context


def _link_contexts(settings: Settings) -> tuple[ssl.SSLContext | None, ssl.SSLContext | None]:
    if not settings.cluster_tls:
        return None, None
    accepting = server_context(settings)
    if accepting is None or settings.tls_ca is None:
        raise StartupError("--cluster-tls needs --tls-cert, and --tls-ca to check other nodes with")
    accepting.verify_mode = ssl.CERT_NONE  # the secret says who dialled
    return accepting, _client_context(settings.tls_ca, None, None)


def read_options(settings: Settings) -> ClusterOptions:
    names = {"--node-name": settings.node_name, "--cluster-name": settings.cluster_name}
    for flag, name in names.items():
        if not _NAME.fullmatch(name or ""):
            raise StartupError(f"a cluster needs {flag}, of letters, digits and _ @ . -")
    urls = [url.strip() for url in (settings.etcd or "").split(",")]
    if not all(re.fullmatch(r"https?://[\w.:\[\]-]+/?", url) for url in urls):
        raise StartupError("--etcd takes URLs such as http://127.0.0.1:2379, with commas between")
    secret, (accept_tls, dial_tls) = _secret(settings), _link_contexts(settings)
    etcd_files = settings.etcd_ca, settings.etcd_cert, settings.etcd_key
    etcd_tls = any(url.startswith("https") for url in urls) and _client_context(*etcd_files)
    listener = open_port("cluster", settings.cluster_bind, settings.cluster_port, settings)
    is_wildcard = ipaddress.ip_address(listener.getsockname()[0]).is_unspecified
    if is_wildcard and settings.cluster_advertise is None:
        raise StartupError(
            "give --cluster-advertise: the address at which other nodes reach this one"
        )
    host = settings.cluster_advertise or settings.cluster_bind
    name, prefix = str(settings.node_name), f"/amqp-server/{settings.cluster_name}/"
    contexts = etcd_tls, accept_tls, dial_tls
    return ClusterOptions(
        name, host, listener, urls, prefix, *contexts, settings.cluster_lease, secret
    )
