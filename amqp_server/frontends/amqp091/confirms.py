"""Decide when a publisher may be told that its message is safe.

A confirm waits until every queue that the message reached has it safe, and for the confirms of
all that the channel published before. They therefore come in bursts, one frame for many.
Publishes that wait for other nodes are followed without confirms too, to bound their size.
"""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.routing.receipts import Receipt, Receipts
from amqp_server.frontends.base import ClientChannel
from amqp_server.persistence.message import Message
from amqp_server.wire.frames import ACK, NACK


class Confirms(Receipts):
    def __init__(self, channel: ClientChannel) -> None:
        super().__init__(channel.session.broker.catalog)
        self.is_on = False
        self._connection = channel.connection
        self._number = channel.number
        self._counters = channel.counters
        self._vhost_counters = channel.session.vhost.counters
        self._last_tag = 0

    def turn_on(self) -> None:
        if not self.is_on:
            self.is_on = True
            self._last_tag = -self.unreported()  # those came too early to have a number

    def unconfirmed(self) -> int:
        return self.unreported() if self.is_on else 0

    def note(self, receipt: Receipt, message: Message) -> None:
        size_bytes = 0 if receipt.pending is None else message.memory_bytes
        self._connection.flow.pending_bytes += size_bytes
        self.add(receipt, size_bytes)

    def report(self, verdict: int, count: int, size_bytes: int) -> None:
        connection = self._connection
        connection.flow.pending_bytes -= size_bytes
        connection.touch()
        self._last_tag += count
        count = min(count, self._last_tag)
        if self.is_on and count > 0:
            connection.output.confirm(
                self._number, NACK if verdict else ACK, self._last_tag, count > 1
            )
            self._counters.confirm += count
            self._vhost_counters.confirm += count

    def close(self) -> None:
        self._connection.flow.pending_bytes -= self.stop()
