"""`amqp-server publish`: send messages, and report what the broker did with each."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, BinaryIO

import click
import pika

from amqp_server.management.cli import options
from amqp_server.management.cli.amqp import Link, port_option
from amqp_server.management.cli.connecting import Exit, Failure, with_api
from amqp_server.management.cli.output import counted, print_json, progress, say
from amqp_server.management.client import ApiClient

_READ_BYTES = 1 << 16


class _Publisher:
    """Sends a batch at a time, and counts the broker's answers."""

    def __init__(self, link: Link, exchange: str, key: str, properties: Any) -> None:
        self._link = link
        self._target = (exchange, key)
        self._properties = properties
        self._waiting: set[int] = set()
        self._sent = self._acked = self._returned = self._nacked = 0
        link.channel.add_on_return_callback(self._on_return)
        link.call(link.channel.confirm_delivery, self._on_confirm)

    @property
    def counts(self) -> dict[str, int]:
        return {
            # A returned message is acknowledged too, just afterwards.
            "published": max(0, self._acked - self._returned),
            "unroutable": self._returned,
            "rejected": self._nacked,
            "unconfirmed": len(self._waiting),
        }

    def send(self, bodies: list[bytes]) -> None:
        publish = self._link.channel.basic_publish
        for body in bodies:
            self._link.send(publish, *self._target, body, self._properties, mandatory=True)
            self._sent += 1
            self._waiting.add(self._sent)
        self._link.wait(lambda: not self._waiting)

    def _on_return(self, *_message: object) -> None:
        self._returned += 1

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        tags = [tag for tag in self._waiting if tag <= last] if frame.method.multiple else [last]
        self._waiting.difference_update(tags)
        if isinstance(frame.method, pika.spec.Basic.Ack):
            self._acked += len(tags)
        else:
            self._nacked += len(tags)


def _lines_as_they_come() -> Iterator[list[bytes]]:
    """The whole lines of each read of stdin: many from a file, and one at a time from `tail -f`."""
    unfinished = bytearray()
    while chunk := os.read(sys.stdin.fileno(), _READ_BYTES):
        unfinished += chunk
        if b"\n" in chunk:
            *lines, unfinished = unfinished.split(b"\n")
            yield [bytes(line.removesuffix(b"\r")) for line in lines]
    if unfinished:
        yield [bytes(unfinished)]


def _batches(bodies: tuple[str, ...], file: BinaryIO | None) -> Iterable[list[bytes]]:
    if file and bodies:
        raise click.UsageError("Give BODY or --file, not both.")
    if file:
        return [[file.read()]]
    return [list(map(os.fsencode, bodies))] if bodies else _lines_as_they_come()


def _report(counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        print_json(counts)
    elif counts["published"] or not any(counts.values()):
        say(f"Published {counted(counts['published'], 'message')}.")


def _check(counts: dict[str, int], exchange: str, key: str) -> None:
    if counts["rejected"]:
        raise Failure(f"the broker rejected {counted(counts['rejected'], 'message')}")
    if counts["unroutable"]:
        route = f"exchange '{exchange}' routes '{key}' nowhere" if exchange else f"no queue '{key}'"
        lost = counted(counts["unroutable"], "message")
        raise Failure(f"{lost} reached no queue: {route}", Exit.UNROUTABLE)


@click.command()
@click.argument("key")
@click.argument("bodies", nargs=-1, metavar="[BODY]...")
@click.option("-e", "--exchange", default="", help="Without one, KEY is the name of a queue.")
@options.vhost_option
@click.option("-f", "--file", type=click.File("rb"), help="Send this file, or -, as one message.")
@options.pairs_option("-H", "--header", "headers", help="A header; may be repeated.")
@click.option("--transient", is_flag=True, help="The messages need not survive a restart.")
@click.option("--content-type")
@click.option("--correlation-id")
@click.option("--message-id")
@click.option("--reply-to")
@click.option("--priority", type=click.IntRange(0, 255))
@click.option("--expiration", metavar="MILLISECONDS")
@options.json_option
@port_option
@with_api
def publish(
    api: ApiClient,
    key: str,
    bodies: tuple[str, ...],
    exchange: str,
    vhost: str,
    file: BinaryIO | None,
    transient: bool,
    as_json: bool,
    amqp_port: int | None,
    **fields: Any,
) -> None:
    """Send each BODY, or else each line of stdin, and wait for the broker to confirm them.

    \b
    amqp-server publish orders 'order 17'
    amqp-server publish -e amq.topic orders.new < orders.jsonl
    """
    batches = _batches(bodies, file)
    fields["headers"] = fields["headers"] or None
    properties = pika.BasicProperties(delivery_mode=1 if transient else 2, **fields)
    with closing(Link(api, vhost, amqp_port, "publish")) as link:
        publisher = _Publisher(link, exchange, key, properties)
        try:
            with progress("Publishing", wanted=not sys.stdin.isatty()) as advance:
                for batch in batches:
                    publisher.send(batch)
                    advance(len(batch))
        finally:
            _report(publisher.counts, as_json)
    _check(publisher.counts, exchange, key)
