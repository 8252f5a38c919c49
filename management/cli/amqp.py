"""One AMQP channel for `publish` and `consume`, to the broker whose HTTP API we were given.

pika's event loop runs only inside `Link.wait`, so that commands read from top to bottom and can
still have many confirms in flight. Heartbeats are off, since a command may wait on its pipe for
any length of time; TCP keepalives notice a vanished peer instead.
"""

import ipaddress
import re
from collections.abc import Callable
from typing import Any

import click
import pika
from pika.exceptions import (
    AMQPError,
    ChannelClosedByBroker,
    ChannelClosedByClient,
    ConnectionClosedByBroker,
    ProbableAccessDeniedError,
    ProbableAuthenticationError,
)

from amqp_server.management.cli.connecting import Exit, Failure
from amqp_server.management.cli.options import fetch_overview
from amqp_server.management.cli.output import say
from amqp_server.management.client import ApiClient, is_loopback

_EXITS = {320: Exit.UNREACHABLE, 403: Exit.DENIED, 404: Exit.NOT_FOUND, 530: Exit.DENIED}
_CLOSE_TIMEOUT_S = 30

port_option = click.option(
    "--amqp-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Use this AMQP port of the URL's host, instead of asking the API for it.",
)


def find_listener(api: ApiClient) -> tuple[str, int]:
    """Where to connect. Who asked for HTTPS gets AMQP over TLS, or nothing."""
    overview = fetch_overview(api)
    protocol = "amqp/ssl" if api.tls else "amqp"
    for listener in overview.get("listeners", []):
        if (listener["protocol"], listener["node"]) == (protocol, overview["node"]):
            address = listener["ip_address"]
            is_specific = not ipaddress.ip_address(address).is_unspecified
            use_address = is_specific and is_loopback(api.host) and not api.tls
            return address if use_address else api.host, listener["port"]
    problem = f"{api.url} shows user '{api.user}' no {protocol} listener; give --amqp-port"
    raise Failure(problem, Exit.UNREACHABLE)


class Link:
    """A connection with one open channel. Whatever closes either becomes a `Failure`."""

    def __init__(self, api: ApiClient, vhost: str, port: int | None, name: str) -> None:
        host, port = (api.host, port) if port else find_listener(api)
        self._address = f"{host}:{port}"
        self._who = f"user '{api.user}'"
        self._failure: Failure | None = None
        parameters = pika.ConnectionParameters(
            host,
            port,
            vhost,
            pika.PlainCredentials(api.user, api.password),
            heartbeat=0,
            ssl_options=pika.SSLOptions(api.tls, host) if api.tls else None,
            client_properties={"connection_name": f"amqp-server {name}"},
            tcp_options={"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6},
        )
        self._connection = pika.SelectConnection(
            parameters, on_open_error_callback=self._on_close, on_close_callback=self._on_close
        )
        self._loop = self._connection.ioloop
        self._loop.activate_poller()
        self.wait(lambda: self._connection.is_open)
        self._connection.add_on_connection_blocked_callback(self._on_blocked)
        self.channel = self._connection.channel()
        self.channel.add_on_close_callback(self._on_close)
        self.wait(lambda: self.channel.is_open)

    def fail(self, failure: Failure) -> None:
        """Make `wait` raise this, unless something else went wrong first."""
        self._failure = self._failure or failure

    def wait(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Exchange frames until `condition` holds. Returns False if the time ran out."""
        expired: list[bool] = []
        timer = timeout_s and self._loop.call_later(timeout_s, lambda: expired.append(True))
        while not (condition() or expired):
            if self._failure:
                raise self._failure
            self._loop.poll()
            self._loop.process_timeouts()
        if timer:
            self._loop.remove_timeout(timer)
        return bool(condition())

    def send(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Call a method of the channel. Its frames go out during the next `wait`."""
        try:
            method(*arguments, **keywords)
        except AMQPError as error:
            raise self._failure or Failure(
                f"AMQP cannot carry that: {error!r}", Exit.USAGE
            ) from None

    def call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Call a method of the channel, and wait for the broker's answer."""
        answers: list[object] = []
        self.send(method, *arguments, **keywords, callback=answers.append)
        self.wait(lambda: answers)

    def close(self) -> None:
        """Return once the broker has read all that we sent."""
        if self._connection.is_open:
            self._failure = None
            self._connection.close()
            self.wait(lambda: self._connection.is_closed, _CLOSE_TIMEOUT_S)

    def _on_blocked(self, _connection: object, frame: Any) -> None:
        say(f"Waiting: the broker is blocking publishers ({frame.method.reason}).", err=True)

    def _on_close(self, _source: object, error: BaseException) -> None:
        if not isinstance(error, ChannelClosedByClient):
            self.fail(self._explain(error))

    def _explain(self, error: BaseException) -> Failure:
        if isinstance(error, ProbableAuthenticationError):
            return Failure(f"{self._address} refused the login of {self._who}", Exit.DENIED)
        if isinstance(error, ProbableAccessDeniedError):
            # pika keeps the broker's own words only inside its message.
            words = re.search(r"NOT_ALLOWED - (.*)['\"]", str(error).partition(" (host=")[0])
            refusal = f"{self._address} refused {self._who}: {words[1] if words else error}"
            return Failure(refusal, Exit.DENIED)
        if isinstance(error, ChannelClosedByBroker | ConnectionClosedByBroker):
            return Failure(error.reply_text, _EXITS.get(error.reply_code, Exit.FAILED))
        return Failure(f"no AMQP connection to {self._address}: {_cause(error)}", Exit.UNREACHABLE)


def _cause(error: BaseException) -> str:
    """pika wraps the socket's error in several of its own."""
    inner = getattr(error, "exceptions", None) or [getattr(error, "exception", None), *error.args]
    causes = [cause for cause in inner if isinstance(cause, BaseException)]
    return _cause(causes[-1]) if causes else str(error) or type(error).__name__
