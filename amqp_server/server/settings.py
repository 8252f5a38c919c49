"""What can be set on a server. `docs/configuration.md` describes each."""

from dataclasses import dataclass, field
from pathlib import Path

from amqp_server.broker.broker import MAX_MESSAGE_BYTES
from amqp_server.broker.restore import LEFT_TO_IMPORT
from amqp_server.wire.errors import ExpectedError

DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671, "http": 15672, "https": 15671, "cluster": 25672}


class StartupError(ExpectedError):
    """The server can't start. The message is one line that says why."""


@dataclass(frozen=True)
class Settings:
    """A port of None is the default one, and 0 is any free one."""

    data_dir: Path
    bind: str = "127.0.0.1"
    port: int | None = None
    http_bind: str = "127.0.0.1"
    http_port: int | None = None
    tls_port: int | None = None
    https_port: int | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    tls_require_client_cert: bool = False
    tls_only: bool = False
    heartbeat: int = 60
    max_message_size: int = MAX_MESSAGE_BYTES
    memory_limit: int | None = None
    disk_free_limit: int | None = None
    definitions: Path | None = None
    keeps_disk_reserve: bool = True  # not an option; a test broker has nothing to save
    default_user: str | None = None
    default_password: str | None = field(default=None, repr=False)
    etcd: str | None = None  # with it, this is a node of a cluster
    etcd_ca: Path | None = None
    etcd_cert: Path | None = None
    etcd_key: Path | None = None
    node_name: str | None = None
    cluster_name: str = "default"
    cluster_bind: str = "127.0.0.1"
    cluster_port: int | None = None
    cluster_advertise: str | None = None
    cluster_secret: str | None = field(default=None, repr=False)
    cluster_secret_file: Path | None = None
    cluster_tls: bool = False
    cluster_lease: int = 3  # seconds

    def first_user(self) -> tuple[str, str] | None:
        """The name and password of a new broker's administrator, or None for guest."""
        if self.default_user is not None and self.default_password is not None:
            return self.default_user, self.default_password
        return None if self.definitions is None else LEFT_TO_IMPORT
