"""Connect a command to the AMQP port of a broker whose HTTP API we were given."""

import ipaddress
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import click

from amqp_server.client.address import BrokerAddress
from amqp_server.client.blocking import BlockingClient
from amqp_server.client.errors import ClosedByBroker, ConnectionLost, ProtocolViolation
from amqp_server.management.cli.api import Api, Exit, Failure
from amqp_server.management.client import ApiClient, is_loopback
from amqp_server.wire.errors import AmqpError

CHANNEL = 1  # a command needs only one

_EXITS = {320: Exit.UNREACHABLE, 403: Exit.DENIED, 404: Exit.NOT_FOUND, 530: Exit.DENIED}
_LOGIN_TIMEOUT_S = 15

port_option = partial(
    click.option,
    "--amqp-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Use this AMQP port of the URL's host, instead of asking the API for it.",
)


def find_listener(api: Api) -> tuple[str, int]:
    """The host and port for AMQP. If the API's URL is https, only a TLS listener will do."""
    overview = api.overview()
    protocol = "amqp/ssl" if api.tls else "amqp"
    for listener in overview.get("listeners", []):
        if (listener["protocol"], listener["node"]) == (protocol, overview["node"]):
            address = listener["ip_address"]
            is_specific = not ipaddress.ip_address(address).is_unspecified
            use_address = is_specific and is_loopback(api.host) and not api.tls
            return address if use_address else api.host, listener["port"]
    problem = f"{api.url} shows user '{api.user}' no {protocol} listener; give --amqp-port"
    raise Failure(problem, Exit.UNREACHABLE)


def unreachable(host: str, port: int, error: Exception) -> Failure:
    return Failure(f"no AMQP connection to {host}:{port}: {error}", Exit.UNREACHABLE)


@contextmanager
def connected(
    api: ApiClient, listener: tuple[str, int], vhost: str, command: str, timeout_s: float
) -> Iterator[BlockingClient]:
    """A client with the API's login. `ClosedByBroker` is left for the caller to explain."""
    address = BrokerAddress(*listener, vhost, api.user, api.password, api.tls)
    try:
        with closing(BlockingClient(address, f"amqp-server {command}", timeout_s)) as client:
            yield client
    except (ConnectionLost, ProtocolViolation) as error:
        raise unreachable(*listener, error) from None
    except AmqpError as error:
        raise Failure(f"AMQP cannot carry that: {error.detail}", Exit.USAGE) from None


@contextmanager
def patient_client(
    api: Api, vhost: str, port: int | None, command: str
) -> Iterator[BlockingClient]:
    """A client with no timeout after the login, for `publish` and `consume`."""
    host, port = (api.host, port) if port else find_listener(api)
    try:
        with connected(api, (host, port), vhost, command, _LOGIN_TIMEOUT_S) as client:
            client.timeout_s = None
            yield client
    except ClosedByBroker as error:
        text, who = error.text, f"user '{api.user}'"
        if (error.channel, error.code) == (0, 403):
            text = f"{host}:{port} refused the login of {who}"
        elif (error.channel, error.code) == (0, 530):
            text = f"{host}:{port} refused {who}: {text.removeprefix('NOT_ALLOWED - ')}"
        raise Failure(text, _EXITS.get(error.code, Exit.FAILED)) from None
