"""Publishes and settlements that take effect together, or not at all.

A commit applies them all within one turn, so they share a batch of the journal. Where other
nodes are involved, the settlements wait until the publishes are safe: a failure in between can
then repeat a message, but not lose one.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.routing import receipts
from amqp_server.broker.routing.destination import Destination
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import all_of
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel

MAX_TRANSACTION_BYTES: Final = 256 * 1024 * 1024  # or twice the largest message, if that is more
_PUBLISH_BYTES: Final = 256  # what it takes to remember one, besides the message
_DESTINATION_BYTES: Final = 64  # what its commit takes for each queue


class Transaction:
    def __init__(self, channel: Channel) -> None:
        self.publishes: list[tuple[Message, Summary, list[Destination], bool]] = []
        self.settlements: list[tuple[Delivery, int]] = []
        self._size_bytes = 0
        self._max_bytes = max(MAX_TRANSACTION_BYTES, 2 * channel.session.broker.max_message_bytes)
        self._channel = channel

    def publish(
        self, message: Message, summary: Summary, destinations: list[Destination], mandatory: bool
    ) -> None:
        size_bytes = message.memory_bytes + _PUBLISH_BYTES
        size_bytes += _DESTINATION_BYTES * len(destinations)
        self._size_bytes += size_bytes
        self._channel.connection.flow.add_unfinished(size_bytes)
        if self._size_bytes > self._max_bytes:
            raise precondition_failed(
                f"the transaction has grown past {self._max_bytes} bytes; commit more often"
            )
        self.publishes.append((message, summary, destinations, mandatory))

    def settle(self, deliveries: list[Delivery], how: int) -> None:
        for delivery in deliveries:
            self.settlements.append((delivery, how))

    def commit(self, then: Callable[[object], None]) -> None:
        """As in RabbitMQ, a queue that refuses a publish fails the commit, and the rest stands."""
        channel, vhost = self._channel, self._channel.session.vhost
        _check(receipts.FAILED if self._is_stale() else receipts.ACCEPTED)
        published = []
        for message, summary, destinations, mandatory in self.publishes:
            published.append(vhost.routing.publish(destinations, message, summary, True))
            if mandatory and not destinations and published[-1] is not receipts.NOT_SENT:
                channel.publishing.send_back(message)
        receipt = receipts.combined(published)
        if receipt.pending or any(each.queue.is_spread() for each, _ in self.settlements):
            safe = receipts.when_safe(receipt, vhost.catalog)
            channel.wait_for(safe, lambda final: self._settle(final, then))
        else:
            self._settle(receipt.outcome, then)

    def _is_stale(self) -> bool:
        """Whether a message that it settles has been made ready again by a change of leader."""
        return any(
            each.source.is_closed and not each.queue.is_deleted for each, _ in self.settlements
        )

    def _settle(self, outcome: int, then: Callable[[object], None]) -> None:
        channel = self._channel
        _check(receipts.FAILED if self._is_stale() else outcome & receipts.FAILED)
        for delivery, how in self.settlements:
            channel.deliveries.settle(delivery, how)
        self._reset()
        _check(outcome)
        synced = channel.session.broker.catalog.all_synced()
        safe = all_of([*channel.deliveries.barriers(), synced])
        channel.wait_for(safe, lambda final: then(_check(final)))

    def rollback(self) -> None:
        self._channel.deliveries.unacked.restore([delivery for delivery, _ in self.settlements])
        self._reset()

    def _reset(self) -> None:
        self.publishes = []
        self.settlements = []
        self._channel.connection.flow.unfinished_bytes -= self._size_bytes
        self._size_bytes = 0


def _check(outcome: int) -> object:
    if outcome & receipts.FAILED:
        raise precondition_failed("partial tx completion: a queue's node could not be reached")
    if outcome & receipts.REFUSED:
        raise precondition_failed("partial tx completion: a full queue refused a message")
    return outcome
