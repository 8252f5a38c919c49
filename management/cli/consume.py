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
from typing import Any

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.amqp import Link, port_option
from amqp_server.management.cli.connecting import Exit, Failure, with_api
from amqp_server.management.cli.output import Item, progress
from amqp_server.management.cli.printing import (
    Message,
    as_is,
    as_json_line,
    for_terminal,
    write_out,
)
from amqp_server.management.client import ApiClient

_PREFETCH = 200


class _Consumer:
    """Takes at most `count` messages. Delivery tags count from 1, so they serve as totals."""

    def __init__(self, link: Link, queue: str, arguments: Item, count: int | None) -> None:
        self._link, self._channel = link, link.channel
        self._arrived: list[Message] = []
        self._received = self.written = self._acked = 0
        prefetch = min(count or _PREFETCH, _PREFETCH)
        # An ack past this would bring a message that we don't want, and mark it as redelivered.
        self._ack_limit = count - prefetch if count else sys.maxsize
        # pika would reject, and so drop, a message whose headers it can't decode.
        self._channel.basic_reject = self._on_undecodable  # type: ignore[method-assign]
        self._channel.add_on_cancel_callback(self._on_cancel)
        link.call(self._channel.basic_qos, prefetch_count=prefetch)
        link.call(self._channel.basic_consume, queue, self._on_message, arguments=arguments)

    def print_next(self, render: Callable[[Message], bytes], idle_s: float | None) -> int:
        """Print what has arrived or arrives next. Returns how many: none if it stayed idle."""
        self._link.wait(lambda: self._arrived, idle_s)
        batch, self._arrived = self._arrived, []
        write_out(b"".join(render(message) + b"\n" for message in batch))
        self.written += len(batch)
        self._acknowledge(min(self.written, self._ack_limit))
        return len(batch)

    def close(self) -> None:
        if self._channel.is_open:
            for tag in self._channel.consumer_tags:
                self._channel.basic_cancel(tag)
            self._acknowledge(self.written)

    def _acknowledge(self, total: int) -> None:
        if total > self._acked and self._channel.is_open:
            self._acked = total
            self._channel.basic_ack(total, multiple=True)

    def _on_message(self, _channel: object, method: Any, properties: Any, body: bytes) -> None:
        # After a gap, the next ack would cover the message that we never saw.
        if method.delivery_tag == self._received + 1:
            self._received += 1
            self._arrived.append(Message(method, properties, body))

    def _on_cancel(self, _frame: object) -> None:
        self._link.fail(Failure("the queue was deleted", Exit.NOT_FOUND))

    def _on_undecodable(self, delivery_tag: int = 0, requeue: bool = True) -> None:
        self._link.fail(Failure("cannot decode the next message's headers; it stays in the queue"))


def _subscription(client_id: str | None, topic: str | None, exchange: str | None) -> Item:
    if client_id is None and (topic, exchange) != (None, None):
        raise click.UsageError("--topic and --exchange need --client-id.")
    terms = {"x-client-id": client_id, "x-topic": topic, "x-exchange": exchange}
    return {key: value for key, value in terms.items() if value is not None}


@click.command()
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
@port_option
@with_api
def consume(
    api: ApiClient,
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
    if sys.stdout is None:  # its descriptor may by now be a socket of ours
        raise Failure("stdout is closed")
    arguments = _subscription(**terms)
    render = as_json_line if as_json else for_terminal if sys.stdout.isatty() else as_is
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        closing(Link(api, vhost, amqp_port, "consume")) as link,
        closing(_Consumer(link, queue, arguments, count)) as consumer,
        progress(
            "Consuming", count, stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        ) as advance,
    ):
        while consumer.written != count and (printed := consumer.print_next(render, idle_s)):
            advance(printed)
    if count and consumer.written < count:
        raise Failure(f"only {consumer.written} of {count} messages came", Exit.TIMED_OUT)
