"""`amqp-server monitor`."""

import io
import sys
from pathlib import Path

import click

from amqp_server.management.cli.api import Api, Exit, Failure, ca_option, url_option
from amqp_server.management.cli.options import Seconds
from amqp_server.management.monitor.app import Monitor
from amqp_server.management.monitor.queries import fetch_vitals
from amqp_server.management.monitor.snapshot import snapshot
from amqp_server.management.monitor.terminal import Terminal

_TIMEOUT_S = 10


@click.command()
@click.argument("address", required=False, metavar="[URL]")
@click.option("--once", is_flag=True, help="Print the queues and subscriptions as text, and exit.")
@click.option(
    "--interval",
    type=Seconds(0.1, 3600),
    default=1,
    show_default=True,
    metavar="SECONDS",
    help="The time between readings.",
)
@url_option
@ca_option
def monitor(
    address: str | None, once: bool, interval: float, url: str, ca_file: Path | None
) -> None:
    """Watch a broker live, full screen.

    URL is short for --url URL. The default is guest on this machine. Press ? for the keys.
    """
    if not once and not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Failure("the monitor needs a terminal; use --once for plain text", Exit.USAGE)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    api = Api(address or url, ca_file, _TIMEOUT_S)
    with api.errors_explained():
        vitals = fetch_vitals(api)
        if once:
            click.echo("\n".join(snapshot(api, vitals)))
            return
    with Terminal() as terminal:
        Monitor(api, terminal, interval).run(vitals)
