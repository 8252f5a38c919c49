"""What a test can do to a running node. `amqp_server.testing.Broker` says what each promises."""

from itertools import islice

from amqp_server.broker.inspect.scan import read_if
from amqp_server.broker.queues.local import LocalQueue
from amqp_server.broker.routing.publisher import Publisher
from amqp_server.broker.routing.receipts import NOT_SENT, Receipt
from amqp_server.frontends.base import cancel_consumers
from amqp_server.management.test_controls.time_travel import MovableTime
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.browsing import ready_in_line
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.persistence.page import READY
from amqp_server.server.node import Node
from amqp_server.wire.errors import not_found
from amqp_server.wire.frames import exchange_of, routing_key_of
from amqp_server.wire.properties import Properties, Summary
from amqp_server.wire.tables import to_text

_CATCH_UP_TURNS = 64  # enough to empty a full socket, and an end if clients never pause


class NackingPublisher(Publisher):
    """Takes the place of `Publisher` on a test broker's channels."""

    nacks_left = 0

    def publish(
        self, message: Message, summary: Summary, mandatory: bool, is_awaited: bool
    ) -> Receipt:
        if is_awaited and NackingPublisher.nacks_left:
            NackingPublisher.nacks_left -= 1
            return NOT_SENT
        return super().publish(message, summary, mandatory, is_awaited)


class Controls:
    def __init__(self, node: Node, time: MovableTime) -> None:
        self._node = node
        self._broker = node.broker
        self._time = time
        self._broker.publisher_class, NackingPublisher.nacks_left = NackingPublisher, 0

    async def catch_up(self) -> None:
        """Handle what clients have sent so far, also what waits behind a sync."""
        loop = self._node.loop
        for _ in range(_CATCH_UP_TURNS):
            await self._node.change(lambda: None)
            if not loop.turn(0.0) and not loop.has_work() and self._node.storage.is_settled():
                return

    async def drop_connections(self) -> None:
        cancel_consumers(self._node.connections())
        for link in list(self._node.links.all):
            link.connection.abort("dropped by a test")
            link.close()

    async def abandon(self) -> None:
        """Leave the node no client to wait for, and no message to save, when it stops."""
        await self.drop_connections()
        for vhost in list(self._broker.vhosts.values()):
            self._broker.delete_vhost(vhost)

    async def set_alarm(self, reason: str | None) -> None:
        self._broker.alarms.set("test", reason)

    async def nack_next(self, count: int) -> None:
        NackingPublisher.nacks_left = count

    async def advance_clock(self, by_ms: int) -> None:
        await self._time.advance(self._node, by_ms)

    async def messages(
        self, vhost: str, name: str, offset: int, limit: int | None
    ) -> list[tuple[object, ...]]:
        if vhost not in self._broker.vhosts:
            raise not_found(f"no vhost '{vhost}'")
        queue = self._broker.vhosts[vhost].queue(name).local
        assert isinstance(queue, LocalQueue)
        ready = queue.backlog.ready
        line = list(islice(ready_in_line(queue.backlog, offset), ready if limit is None else limit))
        found = [(await self._read(queue.backlog, seq), again) for seq, again in line]
        return [_fields(message, again) for message, again in found if message is not None]

    async def _read(self, backlog: Backlog, seq: int) -> Message | None:
        """None if it has left while the disk was read."""
        while True:
            try:
                return read_if(backlog, seq, READY)
            except Unreadable:
                if not await self._node.wait_for(self._broker.stalls.readable(backlog)):
                    raise


def _fields(message: Message, redelivered: bool) -> tuple[object, ...]:
    """Those of `amqp_server.testing.Message`."""
    exchange, key = to_text(exchange_of(message.address)), to_text(routing_key_of(message.address))
    return message.body, exchange, key, redelivered, Properties(message.header).values()
