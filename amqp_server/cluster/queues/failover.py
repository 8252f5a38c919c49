"""Pass each operation on a queue to its leader, on this node or another, through changes of leader.

While no leader can be reached, operations are *parked* in order, until one can or the queue is
*down*. Consumers stay with the queue through all of that, and are subscribed to each new leader.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from amqp_server.broker.queues.backend import Backend
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.receipts import ACCEPTED, FAILED, FINAL, Receipt, when_safe
from amqp_server.cluster.links.peers import LOST
from amqp_server.cluster.queues.remote_queue import RemoteQueue
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import AmqpError, not_found
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.cluster.queues.leader_queue import LeaderQueue

Request = Callable[["LeaderQueue | RemoteQueue"], Future]


class Failover(Backend):
    def __init__(self, queue: Queue, seek_leader: Callable[[], None]) -> None:
        super().__init__(queue)
        self.leader: LeaderQueue | None = None  # while this node leads
        self.remote: RemoteQueue | None = None  # while another does, and this one has use for it
        self.trouble: str | None = None  # why the queue is down
        self.waited_ticks = 0
        self._seek_leader = seek_leader
        self._parked: list[Callable[[], None]] = []
        self._joining: dict[Consumer, Future] = {}  # consumers that the leader has yet to accept

    def _attached(self) -> RemoteQueue | None:
        return self.remote if self.remote is not None and self.remote.is_attached else None

    def is_moving(self) -> bool:
        """Whether this node is handing it over, and that has not taken too long."""
        return self.leader is not None and self.leader.machine.is_leaving and self.trouble is None

    def needs_leader(self) -> bool:
        return len(self._parked) + len(self.queue.consumers.all) > 0

    def unavailable(self) -> AmqpError:
        if self.queue.is_deleted:
            return not_found(f"no {self.queue.describe()}")
        return not_found(f"{self.queue.describe()} is down: {self.trouble}")

    # Changes of leader

    def on_leading(self) -> None:
        while self._joining:
            self._joining.popitem()[1].resolve()

    def on_attached(self, remote: RemoteQueue) -> None:
        remote.is_attached, self.trouble = True, None
        for consumer in self.queue.consumers.all:
            self._subscribe_at(remote, consumer)
        self.unpark()

    def detach(self, can_repeat: bool) -> None:
        """With `can_repeat`, the publishes with no receipt yet are known not to have arrived."""
        remote, self.remote = self.remote, None
        if remote is None:
            return
        retries: list[Callable[[], None]] = []
        for message, summary, past_limit, future in remote.close():
            if can_repeat:
                again = partial(self._publish_again, message, summary, past_limit)
                retries.append(partial(future.follow, again))
            else:
                future.resolve(FAILED)
        self._parked = retries + self._parked
        if remote.is_attached:
            self.on_leader_gone()

    def on_leader_gone(self) -> None:
        for consumer in list(self.queue.consumers.all):
            if consumer.arguments.values.get("x-cancel-on-ha-failover") is True:
                error = not_found(f"the leader of {self.queue.describe()} has changed")
                self._refuse(consumer, error)

    def go_down(self, trouble: str) -> None:
        self.trouble = trouble
        self.unpark()
        for consumer in list(self.queue.consumers.all):
            self._refuse(consumer, self.unavailable())

    def on_deleted(self) -> None:
        self.unpark()
        while self._joining:
            self._joining.popitem()[1].fail(self.unavailable())

    def _park(self, retry: Callable[[], Future]) -> Future:
        future = Future()
        self._parked.append(partial(future.follow, retry))
        self._seek_leader()
        return future

    def unpark(self) -> None:
        """There is a leader now, or it is known that there won't be."""
        self.waited_ticks = 0
        parked, self._parked = self._parked, []
        for retry in parked:
            retry()

    # Publishing

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        leader, remote = self.leader, self._attached()
        if leader is not None and not leader.machine.is_leaving and not self._parked:
            return leader.publish(message, summary, past_limit)
        if self.trouble is not None:
            return FINAL[FAILED]
        if remote is not None and not self._parked:
            return remote.publish(message, summary, past_limit)
        again = partial(self._publish_again, message, summary, past_limit)
        return Receipt(ACCEPTED, self._park(again))

    def _publish_again(self, message: Message, summary: Summary, past_limit: bool) -> Future:
        receipt = self.queue.publish(message, summary, past_limit)
        if receipt.pending is not None and receipt.outcome == ACCEPTED:
            return receipt.pending  # it must not wait for this node's disk
        return when_safe(receipt, self.queue.context.services.catalog)

    # Requests

    def ask(self, request: Request, is_deletion: bool = False) -> Future:
        """Make a request of the leader, and again of the next if that one is lost first."""
        if self.queue.is_deleted and is_deletion:
            return resolved(0)
        if self.queue.is_deleted or self.trouble is not None:
            raise self.unavailable()
        remote, retry = self._attached(), partial(self.ask, request, is_deletion)
        if self.leader is not None and not self._parked:
            return request(self.leader)
        if remote is None or self._parked:
            return self._park(retry)
        future, call = Future(), request(remote)
        again = partial(self._ask_again, remote, retry)
        call.when_ready(lambda: future.follow(again if call.error is LOST else lambda: call))
        return future

    def _ask_again(self, tried: RemoteQueue, retry: Callable[[], Future]) -> Future:
        """The next leader may be here already, and then nothing would unpark it."""
        return self._park(retry) if self.remote is tried else retry()

    def move_in(self, message: Message) -> Future:
        return self.ask(lambda leader: leader.move_in(message))

    def get(self) -> Future:
        return self.ask(lambda leader: leader.get())

    def redeclare(self) -> Future:
        return self.ask(lambda leader: leader.redeclare())

    def purge(self) -> Future:
        return self.ask(lambda leader: leader.purge())

    def delete(self, if_unused: bool, if_empty: bool) -> Future:
        return self.ask(lambda leader: leader.delete(if_unused, if_empty), is_deletion=True)

    def barrier(self) -> Future:
        backend = self.leader or self._attached()
        return all_of(self.queue.deletions()) if backend is None else backend.barrier()

    # Consumers

    def subscribe(self, consumer: Consumer) -> Future:
        if self.leader is not None:
            return self.leader.subscribe(consumer)
        future = self._joining[consumer] = Future()
        remote = self._attached()
        if remote is None:
            self._seek_leader()
        else:
            self._subscribe_at(remote, consumer)
        return future

    def _subscribe_at(self, remote: RemoteQueue, consumer: Consumer) -> None:
        call = remote.subscribe(consumer)
        call.when_ready(partial(self._on_subscribed, remote, consumer, call))

    def _on_subscribed(self, remote: RemoteQueue, consumer: Consumer, call: Future) -> None:
        if remote.is_closed or call.error is LOST:  # the next leader is asked
            return
        if call.error is not None:
            remote.unsubscribe(consumer)
            self._refuse(consumer, call.error)
            return
        remote.wake(consumer)
        if consumer in self._joining:
            self._joining.pop(consumer).resolve()

    def _refuse(self, consumer: Consumer, error: AmqpError) -> None:
        future = self._joining.pop(consumer, None)
        if consumer in self.queue.consumers.all:
            self.queue.consumers.remove(consumer)
            consumer.cancelled()
        if future is not None:
            future.fail(error)

    def unsubscribe(self, consumer: Consumer) -> None:
        backend = self.leader or self.remote
        if backend is not None:
            backend.unsubscribe(consumer)
        if consumer in self._joining:
            self._joining.pop(consumer).resolve()

    def wake(self, consumer: Consumer) -> None:
        if self.leader is not None:
            self.leader.wake(consumer)
        elif self.remote is not None:
            self.remote.wake(consumer)
