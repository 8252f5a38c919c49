"""Declare the queues and the exchange of one run, and encode the messages for them.

Every name starts with `perf.` and a random part, so a run touches nothing that was there before.
"""

import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pamqp.commands import Basic, Exchange, Queue
from pamqp.header import ContentHeader

from amqp_server.client.blocking import BlockingClient
from amqp_server.management.perf.traffic import STAMP_BYTES
from amqp_server.management.perf.workload import Workload
from amqp_server.wire.frames import BODY, HEADER, METHOD, OVERHEAD, PAYLOAD_AT
from amqp_server.wire.methods import encode_method
from amqp_server.wire.output import Output
from amqp_server.wire.tables import Table

_OWN_ID = "<the message id>"  # as wide as the number that takes its place


class Route(NamedTuple):
    """A binding, and the key and headers of a message that takes it."""

    binding_key: str
    binding_arguments: dict[str, object]
    key: str
    headers: dict[str, Any]


def _route(exchange_type: str, number: int, queue: str) -> Route:
    if exchange_type == "topic":
        pattern = f"shop.t{number}.{'*.created' if number % 2 else '#'}"
        return Route(pattern, {}, f"shop.t{number}.{_OWN_ID}.created", {})
    if exchange_type == "headers":
        headers = {"kind": "order", "shop": f"s{number}"}
        return Route("", {"x-match": "all", **headers}, "", headers)
    if exchange_type == "x-consistent-hash":
        return Route("1", {}, _OWN_ID, {})
    key = queue if exchange_type == "default" else f"key{number}"
    return Route(key, {}, key, {})


def _joined(output: Output) -> bytes:
    parts: list[bytes | memoryview] = []
    while buffers := output.peek():
        parts += buffers
        output.consume(sum(map(len, buffers)))
    return b"".join(parts)


class Topology:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        prefix = f"perf.{secrets.token_hex(6)}"
        self.queues = [f"{prefix}.{number}" for number in range(workload.queues)]
        # Where messages go first: the same queues, or ones in which they expire.
        self._entries = [f"{q}.ttl" if workload.dead_letter_ms else q for q in self.queues]
        is_default = workload.exchange_type == "default"
        self.exchange = "" if is_default and not workload.delay_ms else prefix
        count = max(workload.bindings, workload.queues)
        entries = [self._entries[number % workload.queues] for number in range(count)]
        self._routes = [(q, _route(workload.exchange_type, n, q)) for n, q in enumerate(entries)]
        self._made_queues: list[str] = []
        self._made_exchange = False

    def declare(self, client: BlockingClient) -> None:
        workload = self._workload
        ranks = {"x-max-priority": workload.priorities} if workload.priorities else {}
        for queue, entry in zip(self.queues, self._entries, strict=True):
            self._declare_queue(client, queue, {**ranks, **workload.queue_arguments})
            if entry != queue:
                onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
                expiry = {"x-message-ttl": workload.dead_letter_ms}
                self._declare_queue(client, entry, {**expiry, **onward})
        if self.exchange:
            self._declare_exchange(client)
            for queue, route in self._routes:
                key, arguments = route.binding_key, Table.of(route.binding_arguments)
                client.call(1, Queue.Bind, queue, self.exchange, key, False, arguments)

    def _declare_queue(
        self, client: BlockingClient, name: str, arguments: dict[str, object]
    ) -> None:
        table = Table.of(arguments)
        self._made_queues.append(name)
        client.call(1, Queue.Declare, name, False, True, False, False, False, table)

    def _declare_exchange(self, client: BlockingClient) -> None:
        kind = self._workload.exchange_type.replace("default", "direct")
        arguments = Table()
        if self._workload.delay_ms:
            kind, arguments = "x-delayed-message", Table.of({"x-delayed-type": kind})
        self._made_exchange = True
        flags = False, True, False, False, False  # durable
        client.call(1, Exchange.Declare, self.exchange, kind, *flags, arguments)

    def exists(self) -> bool:
        return bool(self._made_queues)

    def delete(self, client: BlockingClient) -> None:
        if self._made_exchange:
            client.call(1, Exchange.Delete, self.exchange, False, False)
        for name in self._made_queues:
            client.call(1, Queue.Delete, name, False, False, False)

    def frames(self, channel: int, frame_max: int) -> tuple[list[list[bytes]], bytes]:
        """A `Producer`'s heads, one for each route and priority, and its tail."""
        output, body = Output(), b"." * self._workload.size_bytes
        room = frame_max - OVERHEAD
        for at in range(0, len(body), room):
            output.frame(BODY, channel, body[at : at + room])
        body_frames = _joined(output)
        heads = []
        for key, header in self._envelopes():
            publish = encode_method(Basic.Publish, self.exchange, key, False, False)
            output.frame(METHOD, channel, publish)
            output.frame(HEADER, channel, header)
            output.raw(body_frames[:PAYLOAD_AT])
            heads.append(_joined(output).split(_OWN_ID.encode()))
        return heads, body_frames[PAYLOAD_AT + STAMP_BYTES :]

    def _envelopes(self) -> Iterator[tuple[str, bytes]]:
        workload = self._workload
        delay = {"x-delay": workload.delay_ms} if workload.delay_ms else {}
        for priority in range(workload.priorities + 1):
            for _, route in self._routes:
                headers = route.headers | delay
                properties = Basic.Properties(delivery_mode=2 if workload.persistent else 1)
                properties.priority = priority or None
                if workload.properties:
                    headers |= {"task": "reports.render", "trace": f"trace-{_OWN_ID}", "retries": 0}
                    properties.content_type = "application/json"
                    properties.message_id = f"0b5e7c2a-91d4-4f3e-{_OWN_ID}"
                    properties.correlation_id = properties.message_id
                    properties.timestamp = datetime.now(UTC)
                properties.headers = headers or None
                yield route.key, ContentHeader(0, workload.size_bytes, properties).marshal()
