"""The queue interface: what can be done with a queue's messages, wherever they are.

`LocalQueue` implements it for messages on this node, and the cluster's `RemoteQueue` for those on
another. What may have to wait for a disk or a node returns a `Future`. A client's mistake is raised
as a `ChannelError`, or is that future's error.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from mypy_extensions import mypyc_attr

from amqp_server.broker.routing.receipts import ACCEPTED, FINAL, Receipt
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.wire.errors import not_found
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.broker.queues.consumers import Consumer
    from amqp_server.broker.queues.queue import Queue

# How a delivery is settled.
ACKNOWLEDGE: Final = 0
RETURN: Final = 1  # requeued by a nack or a recover
FAIL: Final = 2  # requeued by a reject, or by the end of its channel
DISCARD: Final = 3  # rejected for good, so it is dead-lettered
UNSENT: Final = 4  # it never reached its consumer, so it goes back unflagged
RELEASE: Final = 5  # its node is stopping, which doesn't count as a return


@mypyc_attr(acyclic=True)
class Delivery:
    """A message that is out of its queue until it is settled."""

    def __init__(self, source: Backend, seq: int, message: Message, redelivered: bool) -> None:
        self.source = source
        self.queue = source.queue
        self.seq = seq
        self.body_bytes = len(message.body)
        self.due_ms = message.due_ms
        self.redelivered = redelivered
        self.time_ms = source.queue.scheduler.now_ms
        self.consumer: Consumer | None = None
        self.deadline_ms = NEVER  # for its acknowledgement
        self.tag = 0  # its number on the channel that holds it
        self._message: Message | None = message

    def hand_over(self) -> Message:
        """The message, once. From then on only the queue holds it, and may page it out."""
        message, self._message = self._message, None
        assert message is not None
        return message

    def settle(self, how: int) -> None:
        """After a change of leader this does nothing: the message has been made ready again."""
        if not self.source.is_closed:
            self.source.settle(self, how)


class Backend:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.is_closed = False  # its queue has been deleted, or has another leader

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        """See `Destination.publish`."""
        raise NotImplementedError

    def move_in(self, message: Message) -> Future:
        """Take a message from another queue, dropping none for it. Gives the final outcome."""
        raise NotImplementedError

    def subscribe(self, consumer: Consumer) -> Future:
        """Begin to serve a consumer that has just joined the queue."""
        raise NotImplementedError

    def unsubscribe(self, consumer: Consumer) -> None:
        raise NotImplementedError

    def wake(self, consumer: Consumer) -> None:
        """This consumer may have room again."""
        raise NotImplementedError

    def get(self) -> Future:
        """Gives a delivery or None, and how many messages are left.

        None with some left means: ask again. So no message is taken for a client that has gone
        while it had to wait.
        """
        raise NotImplementedError

    def settle(self, delivery: Delivery, how: int) -> None:
        """Called by `Delivery.settle`, on the backend that the delivery came from."""
        raise NotImplementedError

    def moves_on(self, delivery: Delivery, how: int) -> bool:
        """Whether settling it so passes its message on from here, as a dead letter or a retry."""
        return False

    def fetch(self, delivery: Delivery) -> Future | None:
        """For one that moves on: None if it can do so now, or else when to ask again."""
        return None

    def redeclare(self) -> Future:
        """Count as a use of the queue. Gives how many ready messages and consumers it has."""
        raise NotImplementedError

    def purge(self) -> Future:
        """Gives how many messages went."""
        raise NotImplementedError

    def delete(self, if_unused: bool, if_empty: bool) -> Future:
        """Gives how many messages went with the queue."""
        raise NotImplementedError

    def barrier(self) -> Future:
        """Ready once other nodes know of all that was done to the queue so far."""
        raise NotImplementedError


class Deleted(Backend):
    """What a deleted queue has for a backend. It has no `queue`, so the two form no cycle."""

    def __init__(self, subject: str) -> None:
        self.is_closed = True
        self._subject = subject

    def _missing(self) -> Future:
        raise not_found(f"no {self._subject}")

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        return FINAL[ACCEPTED]

    def move_in(self, message: Message) -> Future:
        return self._missing()

    def wake(self, consumer: Consumer) -> None:
        pass

    def get(self) -> Future:
        return self._missing()

    def redeclare(self) -> Future:
        return resolved((0, 0))

    def purge(self) -> Future:
        return resolved(0)

    def delete(self, if_unused: bool, if_empty: bool) -> Future:
        return resolved(0)

    def barrier(self) -> Future:
        return resolved()


class Figures:
    """How many messages a queue has in each state, and the size of their bodies."""

    def __init__(self) -> None:
        self.ready = self.ready_bytes = 0
        self.unacked = self.unacked_bytes = 0
        self.persistent_bytes = 0
        self.delayed = 0
        self.damaged = 0
        self.dead_letters = 0  # that have yet to reach their next queue
        self.received = self.acknowledged = 0  # since it was declared
        self.read_error: str | None = None  # why some can't be read now


class LocalBackend(Backend):
    """A backend whose messages are on this node."""

    def figures(self) -> Figures:
        raise NotImplementedError

    def make_room(self, message: Message) -> bool:
        """See `Destination.make_room`."""
        raise NotImplementedError

    def is_mirrored(self) -> bool:
        return False

    def flush_dead_letters(self, is_patient: bool = True) -> Future:
        """See `Outbox.flush`."""
        return resolved()

    def on_requeued(self) -> None:
        """See `Queue.requeued`."""
        raise NotImplementedError

    def on_settings_changed(self) -> None:
        raise NotImplementedError

    def save(self) -> None:
        """Store what it takes to open it again."""
        raise NotImplementedError

    def drop_messages(self) -> None:
        """Its queue has been deleted."""
        raise NotImplementedError
