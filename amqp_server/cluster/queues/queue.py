"""A queue as every node has it. One node *leads* it, and there it is an ordinary queue.

Elsewhere it passes each operation on to the leader. While no leader can be reached, operations
are *parked* in order, until one can or the queue is *down*. Bindings and consumers stay as they
are through all of that. Each change of leader begins a new term, and settling a delivery from an
earlier one does nothing, because its message has been made ready again.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from amqp_server.broker.policies import Policy
from amqp_server.broker.queues.consumers import Consumer, Consumers, Delivery
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.retries import Retries
from amqp_server.broker.routing.destination import ACCEPTED, FAILED, PENDING
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.broker.vhost import VirtualHost
from amqp_server.cluster.links.peers import LOST
from amqp_server.cluster.placement import CopyRule, Placement, copy_rule
from amqp_server.frontends.amqp091.consumer import ChannelConsumer
from amqp_server.frontends.amqp091.deliveries import ACKNOWLEDGE, DISCARD, FAIL, RETURN
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import AmqpError, not_found
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.cluster.queues.leader_queue import LeaderQueue
    from amqp_server.cluster.queues.remote_queue import RemoteQueue
    from amqp_server.cluster.queues.roles import Roles


class ClusterConsumers(Consumers):
    def __init__(self, queue: ClusterQueue) -> None:
        super().__init__(queue)
        self.is_election_held = False
        self._owner = queue

    def hold_election(self) -> None:
        """Have no single active consumer for now, because the last one may be on its way back."""
        self.is_election_held, self._outranked = True, False
        if self._sole is not None:
            self._deactivate(self._sole)

    def resume_election(self, last_active: Consumer | None) -> None:
        self.is_election_held = False
        if last_active is not None and last_active in self.all:
            self._sole = last_active
            self._activate(last_active)
        self._elect()

    def single_active(self) -> Consumer | None:
        return self._sole

    def _elect(self) -> None:
        if not self.is_election_held:
            super()._elect()

    def wake(self, consumer: Consumer) -> None:
        super().wake(consumer)
        if self._owner.remote is not None:
            self._owner.remote.wake(consumer)


class ClusterQueue(Queue):
    def __init__(
        self,
        roles: Roles,
        vhost: VirtualHost,
        name: str,
        queue_type: str,
        durable: bool,
        auto_delete: bool,
        arguments: Table,
        id: str,
        home: Placement,
    ) -> None:
        store = vhost.store
        self.no_backlog = Backlog(0, durable, store.journal.records, store.pager)
        super().__init__(vhost, name, queue_type, auto_delete, arguments, self.no_backlog)
        self.id = id  # a queue that is declared again has another
        self.home = home  # its first placement
        self.placement = home
        self.is_new = False  # just declared here, and to be placed once its policy is known
        self.leading: LeaderQueue | None = None
        self.remote: RemoteQueue | None = None
        self.trouble: str | None = None  # why it is down
        self.waited_ticks = 0
        self.joining: dict[Consumer, Future] = {}  # consumers that the leader has yet to accept
        self.cluster_consumers = ClusterConsumers(self)
        self.consumers = self.cluster_consumers
        # Of this node's consumers. A new leader makes it the single active one again.
        self.last_served: Consumer | None = None
        self.last_served_ms = 0
        self._roles = roles
        self._parked: list[Callable[[], None]] = []

    def rule(self) -> CopyRule:
        if self.owner is not None:
            return CopyRule()
        policy = {} if self.policy is None else self.policy.definition
        return copy_rule(self.type, self.arguments.values, policy)

    def make_waiting_room(self, backlog: Backlog) -> WaitingRoom:
        return Retries(self, backlog)

    def apply_policy(self, policy: Policy | None) -> None:
        super().apply_policy(policy)
        if self.is_new:
            self.is_new = False
            self._roles.place_new(self)
        self._roles.review_soon(self)

    def save(self) -> None:
        if self.leading is not None:
            self.leading.save()
        owner = self.owner
        definition = {
            "id": self.id,
            "home": self.home,
            "type": self.type,
            "durable": self.durable,
            "auto_delete": self.auto_delete,
            "arguments": self.arguments.encoded,
            "creator": self.creator,
            "terms": self.terms,
            "owner": None if owner is None else [owner.client, owner.user.name],
        }
        self.vhost.catalog.define(self.storage_key(), definition)

    def is_down(self) -> bool:
        return self.trouble is not None

    def is_moving(self) -> bool:
        """Whether this node is handing it over, and that has not taken too long."""
        return self.leading is not None and self.leading.machine.is_leaving and not self.is_down()

    def is_spread(self) -> bool:
        return self.leading is None or self.leading.is_recording

    def unavailable(self) -> AmqpError:
        if self.is_deleted:
            return not_found(f"no {self.describe()}")
        return not_found(f"{self.describe()} is down: {self.trouble}")

    # Waiting for a leader

    def has_consumers_here(self) -> bool:
        return len(self.consumers.all) > 0

    def note_single_active(self) -> None:
        """This node is ceasing to lead, and may have the consumer that must stay active."""
        consumers = self.cluster_consumers
        active = consumers.single_active()
        if isinstance(active, ChannelConsumer):
            self.last_served, self.last_served_ms = active, self.scheduler.now_ms
        if consumers.is_election_held:
            consumers.resume_election(None)

    def needs_leader(self) -> bool:
        return len(self._parked) + len(self.consumers.all) > 0

    def _park(self, retry: Callable[[], Future]) -> Future:
        future = Future()
        self._parked.append(partial(future.follow, retry))
        self._roles.review_soon(self)
        return future

    def repark(self, publishes: list[tuple[Message, Summary, bool, Future]]) -> None:
        """These never reached the old leader, and came before all that is parked."""
        retries: list[Callable[[], None]] = [
            partial(future.follow, partial(self._publish_again, message, summary, insists))
            for message, summary, insists, future in publishes
        ]
        self._parked = retries + self._parked

    def unpark(self) -> None:
        """There is a leader now, or it is known that there won't be."""
        self.waited_ticks = 0
        parked, self._parked = self._parked, []
        for retry in parked:
            retry()

    def go_down(self, trouble: str) -> None:
        self.trouble = trouble
        self.unpark()
        for consumer in list(self.consumers.all):
            self.refuse(consumer, self.unavailable())

    def refuse(self, consumer: Consumer, error: AmqpError) -> None:
        future = self.joining.pop(consumer, None)
        if consumer in self.consumers.all:
            self.consumers.remove(consumer)
            consumer.cancelled()
        if future is not None:
            future.fail(error)

    def begin_term(self) -> None:
        self.term += 1
        for consumer in list(self.consumers.all):
            if consumer.arguments.values.get("x-cancel-on-ha-failover") is True:
                self.refuse(consumer, not_found(f"the leader of {self.describe()} has changed"))

    # Publishing

    def publish(self, message: Message, summary: Summary) -> int:
        return self._publish(message, summary, False)

    def insist(self, message: Message, summary: Summary) -> int:
        return self._publish(message, summary, True)

    def _publish(self, message: Message, summary: Summary, insists: bool) -> int:
        leading, remote = self.leading, self.remote
        if self.is_deleted:
            is_back = self.id in self._roles.queues
            return FAILED if is_back else self.vhost.catalog.unless_undone(ACCEPTED)
        if leading is not None and not leading.machine.is_leaving and not self._parked:
            if leading.is_recording and not leading.can_commit:
                return FAILED
            if insists and self.settings.overflow == "reject-publish":
                outcome = self.accept(message, summary)
            else:
                outcome = super().publish(message, summary)
            if not leading.is_recording:
                return outcome
            self.vhost.catalog.pending.append(leading.safe())
            return outcome | PENDING
        if self.trouble is not None:
            return FAILED
        if remote is not None and remote.is_attached and not self._parked:
            future = remote.publish(message, summary, insists)
        else:
            future = self._park(partial(self._publish_again, message, summary, insists))
        self.vhost.catalog.pending.append(future)
        return PENDING

    def _publish_again(self, message: Message, summary: Summary, insists: bool) -> Future:
        catalog = self.vhost.catalog
        others, catalog.pending = catalog.pending, []
        outcome = self._publish(message, summary, insists)
        is_elsewhere = outcome == PENDING  # so it must not wait for this node's disk
        future = catalog.take_pending() if is_elsewhere else catalog.safe(outcome)
        catalog.pending = others
        return future

    def would_refuse(self, message: Message) -> bool:
        return self.leading is not None and super().would_refuse(message)

    # What a client waits for

    def ask(self, name: str, arguments: list[Any]) -> Future:
        """Have the leader do one of the things in `answer_here`."""
        remote = self.remote
        if self.is_deleted and name == "remove":
            return resolved(0)
        if self.is_deleted or self.trouble is not None:
            raise self.unavailable()
        if self._parked or (self.leading is None and (remote is None or not remote.is_attached)):
            return self._park(partial(self.ask, name, arguments))
        if remote is None:
            return self.answer_here(name, arguments)
        future, call = Future(), remote.request(name, arguments)
        again = partial(self._ask_again, remote, name, arguments)
        call.when_ready(lambda: future.follow(again if call.error is LOST else lambda: call))
        return future

    def _ask_again(self, tried: RemoteQueue, name: str, arguments: list[Any]) -> Future:
        """The next leader may be here already, and then nothing would unpark it."""
        if self.remote is tried:
            return self._park(partial(self.ask, name, arguments))
        return self.ask(name, arguments)

    def answer_here(self, name: str, arguments: list[Any]) -> Future:
        if name == "status":
            return super().status()
        if name == "pull":
            return super().pull()
        if name == "adopt":
            address, header, body, notes = arguments
            return super().adopt(Message(address, header, body, self.scheduler.now_ms, notes))
        if name == "empty":
            count = self.purge()
            return self.barrier().then(lambda outcome: self._purged(outcome, count))
        return self.barrier().then(lambda _: self._remove(arguments[0], arguments[1]))

    def _purged(self, outcome: int, count: int) -> Future:
        if outcome:
            raise not_found(f"the purge of {self.describe()} has not reached all its copies")
        return resolved(count)

    def _remove(self, if_unused: bool, if_empty: bool) -> Future:
        return super().remove(if_unused, if_empty)

    def delete(self, if_unused: bool, if_empty: bool) -> int:
        if (if_unused or if_empty) and self.leading is None and not self.is_deleted:
            raise not_found(f"{self.describe()} can't be checked: it is down, or has just moved")
        return super().delete(if_unused, if_empty)

    def status(self) -> Future:
        return self.ask("status", [])

    def pull(self) -> Future:
        return self.ask("pull", [])

    def adopt(self, message: Message) -> Future:
        return self.ask("adopt", [message.address, message.header, message.body, message.notes])

    def empty(self) -> Future:
        return self.ask("empty", [])

    def remove(self, if_unused: bool, if_empty: bool) -> Future:
        return self.ask("remove", [if_unused, if_empty])

    def barrier(self) -> Future:
        if self.remote is not None and self.remote.is_attached:
            return self.remote.barrier()
        parts = [] if self.retirement is None else [self.retirement]
        return all_of(parts if self.leading is None else [*parts, self.leading.safe()])

    def retire(self) -> None:
        if self.leading is not None and not self.leading.absent.nodes:
            super().retire()

    # Consuming

    def subscribe(self, consumer: Consumer) -> Future:
        if self.trouble is not None and self.leading is None:  # a stuck leader still delivers
            raise self.unavailable()
        future = super().subscribe(consumer)
        if self.leading is not None:
            self.leading.note_consumer()
            return future
        future = self.joining[consumer] = Future()
        if self.remote is not None and self.remote.is_attached:
            self.remote.subscribe(consumer)
        else:
            self._roles.review_soon(self)
        return future

    def unsubscribe(self, consumer: Consumer) -> None:
        if self.remote is not None:
            self.remote.unsubscribe(consumer)
        if consumer is self.last_served:
            self.last_served, self.last_served_ms = None, 0
        super().unsubscribe(consumer)
        if consumer in self.joining:
            self.joining.pop(consumer).resolve()

    def _is_mine(self, delivery: Delivery, how: int) -> bool:
        """Whether to settle it here. If it is for the leader elsewhere, it is sent there."""
        if delivery.term == self.term and self.remote is not None:
            self.remote.settle(delivery.seq, how)
        return delivery.term == self.term and self.leading is not None

    def ack(self, delivery: Delivery) -> None:
        if self._is_mine(delivery, ACKNOWLEDGE):
            super().ack(delivery)

    def reject(self, delivery: Delivery) -> None:
        if self._is_mine(delivery, DISCARD):
            super().reject(delivery)

    def requeue(self, delivery: Delivery, failed: bool = False) -> None:
        if self._is_mine(delivery, FAIL if failed else RETURN):
            super().requeue(delivery, failed)

    def drop_messages(self) -> None:
        """The copy goes only once the deletion is in the log."""
        self._roles.on_deleted(self)
        self.unpark()
        while self.joining:
            self.joining.popitem()[1].fail(self.unavailable())
