"""`amqp-server serve`: the options, and what must be in place before the server can run."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import click
import platformdirs

from amqp_server.management.cli.configuration import ENV_PREFIX, ByteSize, config_option
from amqp_server.management.cli.empty_values import NonEmptyPath, refuse_empty
from amqp_server.management.text import printable
from amqp_server.server.settings import Settings, StartupError

_PORT = click.IntRange(0, 65535)
_PATH = NonEmptyPath()
_option = partial(click.option, callback=refuse_empty)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def set_up_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


@click.command(context_settings={"auto_envvar_prefix": ENV_PREFIX})
@config_option
@_option("--bind", metavar="HOST", help="Where to listen for AMQP.  [default: 127.0.0.1]")
@_option("--port", type=_PORT, metavar="PORT", help="For AMQP.  [default: 5672]")
@_option("--data-dir", type=_PATH, help="[default: your user data directory]")
@_option("--http-bind", metavar="HOST", help="The same for HTTP.  [default: 127.0.0.1]")
@_option("--http-port", type=_PORT, metavar="PORT", help="For the API.  [default: 15672]")
@_option("--tls-cert", type=_PATH, help="A PEM certificate chain; turns TLS on.")
@_option("--tls-key", type=_PATH, help="Its key, unless that is in the same file.")
@_option("--tls-ca", type=_PATH, help="The CA that signs client certificates.")
@_option("--tls-port", type=_PORT, metavar="PORT", help="For AMQPS.  [default: 5671]")
@_option("--https-port", type=_PORT, metavar="PORT", help="For HTTPS.  [default: 15671]")
@_option("--tls-require-client-cert", is_flag=True, help="Refuse TLS clients without one.")
@_option("--tls-only", is_flag=True, help="Don't listen on the plain ports.")
@_option("--heartbeat", type=_PORT, metavar="SECONDS", help="To offer.  [default: 60]")
@_option("--max-message-size", type=ByteSize(1, 1 << 29), help="[default: 128MiB]")
@_option("--memory-limit", type=ByteSize(1), help="Block publishers above it.  [default: 60%]")
@_option("--disk-free-limit", type=ByteSize(), help="And below this.  [default: 128MiB]")
@_option("--definitions", type=_PATH, help="A definitions export to import at each start.")
@_option("--default-user", help="The first user of a new data directory, instead of guest.")
@_option("--default-password", help="That user's password; better set in the environment.")
@_option("--etcd", metavar="URLS", help="Join the cluster in this etcd.")
@_option("--etcd-ca", type=_PATH, help="The CA of an https etcd.")
@_option("--etcd-cert", type=_PATH, help="A client certificate for etcd.")
@_option("--etcd-key", type=_PATH, help="Its key, unless that is in the same file.")
@_option("--node-name", help="This node's name in the cluster.")
@_option("--cluster-name", help="To tell clusters in one etcd apart.  [default: default]")
@_option("--cluster-bind", metavar="HOST", help="For other nodes.  [default: 127.0.0.1]")
@_option("--cluster-port", type=_PORT, metavar="PORT", help="For them.  [default: 25672]")
@_option("--cluster-advertise", metavar="HOST", help="Where they reach it, if not there.")
@_option("--cluster-secret", help="Shared by all nodes; better set in the environment.")
@_option("--cluster-secret-file", type=_PATH, help="A file that holds it.")
@_option("--cluster-tls", is_flag=True, help="Use --tls-cert and --tls-ca between nodes.")
@_option(
    "--cluster-lease",
    type=click.IntRange(2, 60),
    metavar="SECONDS",
    help="How long a silent node keeps its queues.  [default: 3]",
)
@_option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def serve(log_level: str, data_dir: Path | None, **options: Any) -> None:
    """Run the broker.

    Each option can also be set in the environment, such as AMQP_SERVER_PORT, or in a TOML file.
    A flag overrides the environment, which overrides the file.
    """
    from amqp_server.management.run_server import run_server  # not for --help

    set_up_logging(log_level)
    data_dir = (data_dir or platformdirs.user_data_path("amqp-server")).expanduser().absolute()
    settings = Settings(data_dir, **{key: val for key, val in options.items() if val is not None})
    try:
        if bool(settings.default_user) != bool(settings.default_password):
            raise StartupError("a first user needs both --default-user and --default-password")
        run_server(settings)
    except StartupError as error:
        raise click.ClickException(printable(str(error))) from None
