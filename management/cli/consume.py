"""`amqp-server consume`: print messages as they arrive, and lose none.

A message is acknowledged only once it is written, and if stdout is a pipe, once the program at
the other end has read it. However the command ends, the rest go back to the queue.
"""

import os
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import closing

import click
from pamqp.commands import Basic

from amqp_server.client.blocking import BlockingClient
from amqp_server.client.events import ClientEvent, MessageEvent
from amqp_server.management.cli import options
from amqp_server.management.cli.amqp import CHANNEL, patient_client, port_option
from amqp_server.management.cli.api import Api, ApiCommand, Exit, Failure
from amqp_server.management.cli.consume_output import as_json_line, for_terminal, write_out
from amqp_server.management.cli.output import Item, progress
from amqp_server.wire.errors import AmqpError
from amqp_server.wire.properties import Properties
from amqp_server.wire.tables import MAX_DEPTH, Table, skip_field

_PREFETCH = 200
_MAX_HEADER_DEPTH = 32
_TAG = "consume"


class _QueuePrinter:
    """Takes at most `count` messages. Delivery tags count from 1, so they serve as totals."""

    def __init__(
        self, client: BlockingClient, queue: str, arguments: Item, count: int | None
    ) -> None:
        self._client = client
        self._failure: Failure | None = None  # raised once the messages before it are printed
        self.written = self._acked = 0
        prefetch = min(count or _PREFETCH, _PREFETCH)
        # An ack past this would bring a message that we don't want, and mark it as redelivered.
        self._ack_limit = count - prefetch if count else sys.maxsize
        client.call(CHANNEL, Basic.Qos, 0, prefetch, False)
        flags = False, False, False, False
        client.call(CHANNEL, Basic.Consume, queue, _TAG, *flags, Table.of(arguments))

    def print_next(self, render: Callable[[MessageEvent], bytes], idle_s: float | None) -> int:
        """Print the messages that have arrived, or wait for one. Returns how many, or 0 if idle."""
        lines: list[bytes] = []
        while not self._failure and (event := self._client.poll(0 if lines else idle_s)):
            self._failure = _obstacle(event)
            if isinstance(event, MessageEvent) and not self._failure:
                lines.append(render(event) + b"\n")
        if self._failure and not lines:
            raise self._failure
        write_out(b"".join(lines))
        self.written += len(lines)
        self._acknowledge(min(self.written, self._ack_limit))
        return len(lines)

    def close(self) -> None:
        self._client.connection.send(CHANNEL, Basic.Cancel, _TAG, True)
        self._acknowledge(self.written)

    def _acknowledge(self, total: int) -> None:
        if total > self._acked:
            self._acked = total
            self._client.send(CHANNEL, Basic.Ack, total, True)


def _obstacle(event: ClientEvent) -> Failure | None:
    """Why the command can't go on past this event, if it can't."""
    if event.index == Basic.Cancel.index:
        return Failure("the queue was deleted", Exit.NOT_FOUND)
    if isinstance(event, MessageEvent):
        try:
            for field in Properties(event.header()).header_fields().values():
                skip_field(field, 0, len(field), MAX_DEPTH - _MAX_HEADER_DEPTH)
        except AmqpError:
            return Failure("cannot decode the next message's headers; it stays in the queue")
    return None


def _subscription(client_id: str | None, topic: str | None, exchange: str | None) -> Item:
    if client_id is None and (topic, exchange) != (None, None):
        raise click.UsageError("--topic and --exchange need --client-id.")
    terms = {"x-client-id": client_id, "x-topic": topic, "x-exchange": exchange}
    return {key: value for key, value in terms.items() if value is not None}


@click.command(cls=ApiCommand)
@click.argument("queue", type=options.NAME)
@options.vhost_option
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after this many messages.")
@click.option(
    "--idle",
    "idle_s",
    type=options.Seconds(0, 1e6, min_open=True),
    metavar="SECONDS",
    help="Stop once no message has come for this long.",
)
@click.option("--client-id", help="Open or resume this client's durable subscription QUEUE.")
@click.option("--topic", help="What it subscribes to, such as 'orders.#'.")
@click.option("-e", "--exchange", help="And where.  [default: amq.topic]")
@click.option("--json", "as_json", is_flag=True, help="A JSON object a line, with the properties.")
@port_option()
def consume(
    api: Api,
    queue: str,
    vhost: str,
    count: int | None,
    idle_s: float | None,
    as_json: bool,
    amqp_port: int | None,
    **terms: str | None,
) -> None:
    """Take messages from QUEUE and print each on a line, until interrupted.

    \b
    amqp-server consume orders --count 10
    amqp-server consume audit --client-id billing-1 --topic 'orders.#'
    """
    if sys.stdout is None:  # descriptor 1 may have been reused for one of our sockets
        raise Failure("stdout is closed")
    arguments = _subscription(**terms)
    render = as_json_line if as_json else for_terminal if sys.stdout.isatty() else MessageEvent.body
    is_to_file = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        patient_client(api, vhost, amqp_port, "consume") as client,
        closing(_QueuePrinter(client, queue, arguments, count)) as consumer,
        progress("Consuming", count, wanted=is_to_file) as advance,
    ):
        while consumer.written != count and (printed := consumer.print_next(render, idle_s)):
            advance(printed)
    if count and consumer.written < count:
        raise Failure(f"only {consumer.written} of {count} messages came", Exit.TIMED_OUT)
