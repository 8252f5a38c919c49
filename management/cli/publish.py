"""`amqp-server publish`: send messages, and report what the broker did with each."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import click
from pamqp.commands import Confirm, Connection

from amqp_server.client.blocking import BlockingClient
from amqp_server.client.confirm_window import ConfirmWindow
from amqp_server.client.events import ConfirmEvent, MethodEvent
from amqp_server.management.cli import options
from amqp_server.management.cli.amqp import CHANNEL, patient_client, port_option
from amqp_server.management.cli.api import Api, ApiCommand, Exit, Failure
from amqp_server.management.cli.output import Item, counted, print_json, progress, say
from amqp_server.wire.frames import ACK, RETURN, join_address
from amqp_server.wire.properties import Properties
from amqp_server.wire.tables import encode_fields

_READ_BYTES = 1 << 16


class _BatchSender:
    """Sends a batch at a time, and counts the broker's answers."""

    def __init__(self, client: BlockingClient, address: bytes, header: bytes) -> None:
        self._client = client
        self._address = address
        self._header = header
        self._window = ConfirmWindow()
        self._acked = self._returned = self._nacked = 0
        client.call(CHANNEL, Confirm.Select, False)

    @property
    def counts(self) -> dict[str, int]:
        return {
            # A returned message is acknowledged too, just afterwards.
            "published": max(0, self._acked - self._returned),
            "unroutable": self._returned,
            "rejected": self._nacked,
            "unconfirmed": self._window.unconfirmed(),
        }

    def send(self, bodies: list[bytes]) -> None:
        for body in bodies:
            self._client.connection.publish(CHANNEL, self._address, self._header, body)
        self._window.sent += len(bodies)
        while self._window.unconfirmed():
            event = self._client.receive()
            if isinstance(event, ConfirmEvent) and event.index == ACK:
                self._acked += self._window.confirm(event.tag, event.multiple)
            elif isinstance(event, ConfirmEvent):
                self._nacked += self._window.confirm(event.tag, event.multiple)
            elif event.index == RETURN:
                self._returned += 1
            elif isinstance(event, MethodEvent) and event.index == Connection.Blocked.index:
                say(f"Waiting: the broker is blocking publishers ({event.values[0]}).", err=True)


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


def _content_header(headers: Item, **fields: object) -> bytes:
    """Whole numbers take 32 bits where they fit, because Java consumers cast them to `Integer`."""
    properties = Properties.of(fields, 0)
    if headers:
        properties.set_header_fields(encode_fields(headers, int32=True))
    return properties.encode()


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


@click.command(cls=ApiCommand)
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
@port_option()
def publish(
    api: Api,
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
    fields["delivery_mode"] = 1 if transient else 2
    json.dumps(fields, ensure_ascii=False).encode()  # refuses text that isn't UTF-8
    with patient_client(api, vhost, amqp_port, "publish") as client:
        address = join_address(exchange.encode(), key.encode())
        publisher = _BatchSender(client, address, _content_header(**fields))
        try:
            with progress("Publishing", wanted=not sys.stdin.isatty()) as advance:
                for batch in batches:
                    publisher.send(batch)
                    advance(len(batch))
        finally:
            _report(publisher.counts, as_json)
    _check(publisher.counts, exchange, key)
